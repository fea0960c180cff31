import os
import random
import signal
import subprocess
import sys

import pytest

from harness_gym.errors import SetupError
from harness_gym.sandbox.guest import frames
from harness_gym.sandbox.runtimes import BUBBLEWRAP, Runtime, cache_dir
from tests.support import cli, python

INSTALL = "from harness_gym.sandbox.runtimes import BUBBLEWRAP; BUBBLEWRAP.ensure()"


@pytest.fixture
def cache(tmp_path, monkeypatch, sandboxes):
    """An empty cache that reuses the real one's downloads."""
    (cache_dir() / "downloads").mkdir(exist_ok=True)
    (tmp_path / "downloads").symlink_to(cache_dir() / "downloads")
    monkeypatch.setenv("HARNESS_GYM_CACHE", str(tmp_path))
    monkeypatch.delenv(BUBBLEWRAP.variable, raising=False)
    return tmp_path


def version_of(folder):
    return subprocess.run([folder / "bin/bwrap", "--version"], capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_install_starts_afresh(cache, number, capsys):
    process = python(INSTALL, start_new_session=True)
    assert "Installing bubblewrap" in process.stderr.readline()
    os.killpg(process.pid, number)
    process.communicate()
    assert BUBBLEWRAP.find() is None
    assert version_of(BUBBLEWRAP.ensure()) == f"bubblewrap {BUBBLEWRAP.version}"
    assert "did not finish" in capsys.readouterr().err


def test_installs_at_once_happen_once(cache):
    said = [process.communicate()[1] for process in [python(INSTALL) for _ in range(3)]]
    assert sum("Installed bubblewrap" in text for text in said) == 1
    assert not any("Traceback" in text for text in said)


def test_an_install_does_not_depend_on_how_python_shuts_down(cache, monkeypatch):
    (cache / "sitecustomize.py").write_text("import atexit, os; atexit.register(os.abort)")
    monkeypatch.setenv("PYTHONPATH", str(cache))
    assert version_of(BUBBLEWRAP.ensure()) == f"bubblewrap {BUBBLEWRAP.version}"


def test_a_failed_install_names_the_cause_and_the_way_out(cache):
    with pytest.raises(SetupError, match=r"(?s)Could not install bubblewrap 0.0.0.*HARNESS_GYM_BUBBLEWRAP"):
        Runtime("bubblewrap", "0.0.0", "bin/bwrap").ensure()


def test_a_cache_that_cannot_be_written_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HARNESS_GYM_CACHE", str(tmp_path / "file"))
    with pytest.raises(SetupError, match="Set HARNESS_GYM_CACHE"):
        BUBBLEWRAP.ensure()


def test_a_program_that_the_user_names_wins(sandboxes, tmp_path, monkeypatch):
    own = BUBBLEWRAP.ensure()
    monkeypatch.setenv("HARNESS_GYM_CACHE", str(tmp_path))
    monkeypatch.setenv("HARNESS_GYM_BUBBLEWRAP", str(own / "bin/bwrap"))
    assert BUBBLEWRAP.ensure() == own.resolve()
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("HARNESS_GYM_BUBBLEWRAP", sys.executable)
    with pytest.raises(SetupError, match="HARNESS_GYM_BUBBLEWRAP is"):
        BUBBLEWRAP.ensure()


def test_clean_can_remove_the_programs(cache):
    BUBBLEWRAP.ensure()
    assert cli("clean", "--runtimes").returncode == 0
    assert not (cache / "runtimes").exists()


@pytest.mark.parametrize("seed", range(20))
def test_frames_survive_any_cutting_of_the_stream(seed):
    rng = random.Random(seed)
    sent = [(rng.randrange(6), rng.randrange(2**32), rng.randbytes(rng.randrange(40))) for _ in range(30)]
    stream = b"".join(frames.HEADER.pack(kind, channel, len(data)) + data for kind, channel, data in sent)
    buffer, taken = bytearray(), []
    while stream:
        cut = rng.randrange(1, 60)
        buffer += stream[:cut]
        stream = stream[cut:]
        taken += frames.take_frames(buffer)
    assert (taken, buffer) == (sent, b"")
