import os
import socket
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import harness_gym as hg
from harness_gym import background
from harness_gym.errors import UsageError
from harness_gym.sandbox import SandboxLostError, layout, scratch
from harness_gym.sandbox import sandbox as sandbox_module
from harness_gym.sandbox.runtimes import BUBBLEWRAP
from tests.support import cli, descendants, eventually, python

pytestmark = pytest.mark.usefixtures("sandboxes")


@contextmanager
def started(settings=None, **options):
    sandbox = background.run((settings or hg.LocalSandbox()).start(**options))
    try:
        yield sandbox
    finally:
        background.run(sandbox.close())


def sh(sandbox, command, **options):
    return background.run(sandbox.run(["bash", "-c", command], **options))


def as_a_user(*options):
    """A prefix under which a command sees itself as an ordinary user."""
    bwrap = BUBBLEWRAP.ensure() / BUBBLEWRAP.program
    return [bwrap, "--unshare-user", "--uid", "1000", "--gid", "1000", *options, "--dev-bind", "/", "/"]


def test_it_sees_nothing_of_the_user(monkeypatch, tmp_path):
    monkeypatch.setenv("MY_SECRET", "swordfish")
    (tmp_path / "secret").touch()
    with started() as sandbox:
        assert "swordfish" not in sh(sandbox, "env; cat /proc/*/environ").stdout
        for path in Path.home(), Path.cwd(), tmp_path, "/etc/shadow", "/usr/local", "/sys", "/run":
            assert sh(sandbox, f"ls -A {path}").stdout == ""
        assert sh(sandbox, "hostname || uname -n").stdout == "sandbox\n"


def test_a_working_directory_below_usr_is_hidden(monkeypatch):
    monkeypatch.chdir("/usr/share")
    with started() as sandbox:
        assert sh(sandbox, "ls -A /usr/share").stdout == ""


def test_it_has_no_privilege():
    with started() as sandbox:
        assert "CapEff:\t0000000000000000" in sh(sandbox, "cat /proc/self/status").stdout
        assert sh(sandbox, "id -u").stdout != "0\n"
        # Each sets the mode that the file has anyway.
        for command in "chmod 666 /dev/null", "chmod 444 /proc/cpuinfo", "touch /usr/bin/env", "mkdir /new":
            assert sh(sandbox, command).returncode, command
        assert (
            "Error"
            in sh(sandbox, "python3 -c 'import os; os.unshare(os.CLONE_NEWUSER)'").stderr.splitlines()[-1][
                :16
            ]
        )


@pytest.mark.parametrize("network", [False, True])
def test_only_a_task_with_network_reaches_a_server_of_ours(network):
    with socket.create_server(("127.0.0.1", 0)) as server, started(network=network) as sandbox:
        result = sh(sandbox, f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
        assert (result.returncode == 0) == network


def test_commands_report_output_and_codes():
    with started() as sandbox:
        result = sh(sandbox, "python3 -c 'print(6 * 7)'; printf '\\xff' >&2; exit 3")
        assert (result.returncode, result.stdout, result.stderr) == (3, "42\n", "\ufffd")
        assert sh(sandbox, "kill -9 $$").returncode == 137
        assert background.run(sandbox.run(["no-such-program"])).returncode == 127
        assert sh(sandbox, "yes | head -1").stderr == ""


def test_python_starts_from_bytecode():
    with started() as sandbox:
        assert "bytecode is stale" not in sh(sandbox, "python3 -v -c 'import json, tarfile'").stderr


def test_capped_output_keeps_its_head_and_tail():
    with started() as sandbox:
        output = sh(sandbox, "echo first; yes | head -c 30000000; echo last").stdout
    assert output.startswith("first\n")
    assert output.endswith("last\n")
    assert "bytes of output dropped" in output
    assert len(output) < 1.1 * sandbox_module.MAX_OUTPUT_BYTES


def test_a_timeout_kills_the_commands_tree_but_not_earlier_services():
    with started() as sandbox:
        assert sh(sandbox, "tail -f /dev/null & echo started").stdout == "started\n"
        assert sh(sandbox, "(sleep 99 &); setsid -w sleep 99 & sleep 99", timeout=1).returncode == 124
        eventually(lambda: "sleep" not in sh(sandbox, "cat /proc/[0-9]*/comm").stdout)
        assert "tail" in sh(sandbox, "cat /proc/[0-9]*/comm").stdout


def test_files_of_any_bytes_go_in_and_out():
    data = os.urandom(5 << 20)
    with started() as sandbox:
        background.run(sandbox.write("/workspace/a/ü b/c", data))
        assert background.run(sandbox.read("/workspace/a/ü b/c")) == data
        with pytest.raises(FileNotFoundError, match="/workspace/none"):
            background.run(sandbox.read("/workspace/none"))
        with pytest.raises(OSError, match="null"):
            background.run(sandbox.read("/workspace/\0"))
        with pytest.raises(OSError):
            background.run(sandbox.write("/workspace/" + "a/" * 1200 + "f", ""))
        assert sh(sandbox, "true").returncode == 0


def test_tests_cannot_be_placed_outside_their_folder():
    with started() as sandbox, pytest.raises(UsageError, match="relative to /tests"):
        background.run(sandbox.with_tests({"../outside": ""}))


def test_a_guest_that_stops_answering_is_lost(monkeypatch):
    before = descendants()
    with started() as sandbox:
        [guest] = [process for process in descendants() - before if process.name().startswith("python")]
        guest.suspend()
        monkeypatch.setattr(sandbox_module, "_ANSWER_SECONDS", 0.2)
        with pytest.raises(SandboxLostError):
            background.run(sandbox.ping())
    assert not descendants() - before


def test_closing_leaves_nothing():
    with started():
        pass
    before = descendants(), psutil.Process().num_fds()
    for _ in range(5):
        with started() as sandbox:
            sh(sandbox, "setsid sleep 1000 &")
        assert not sandbox._scratch.folder.exists()
        assert not (sandbox._scratch.cgroup and sandbox._scratch.cgroup.exists())
    assert not descendants() - before[0]
    assert psutil.Process().num_fds() <= before[1]


def test_without_cgroups_each_process_is_capped(monkeypatch):
    monkeypatch.setattr(scratch, "memory_cgroups", lambda: None)
    with started(hg.LocalSandbox(memory_mb=128)) as sandbox:
        assert "MemoryError" in sh(sandbox, "python3 -c 'b\"x\" * 10**9'").stderr


def test_clean_sweeps_up_after_a_killed_run_only():
    host = python(
        """
        import time, harness_gym as hg
        from harness_gym import background
        print(background.run(hg.LocalSandbox().start())._scratch.folder, flush=True)
        time.sleep(1000)
        """
    )
    folder = Path(host.stdout.readline().strip())
    assert cli("clean").returncode == 0
    assert folder.exists()
    host.kill()
    host.communicate()
    eventually(lambda: cli("clean").returncode == 0 and not folder.parent.exists())


def test_an_ordinary_user_gets_a_sandbox():
    result = cli("run", "--env", "ReAct", "--solution", prefix=as_a_user())
    assert "success=True" in result.stdout, result.stderr


def test_forbidden_user_namespaces_are_explained():
    for command in ["run", "--env", "ReAct", "--solution"], ["doctor"]:
        result = cli(*command, prefix=as_a_user("--disable-userns"))
        assert result.returncode == 1
        assert "sysctl kernel.apparmor_restrict_unprivileged_userns=0" in result.stdout + result.stderr
        assert "Traceback" not in result.stderr


@pytest.mark.parametrize("workdir", ["/usr/src/app", "/opt", "/tests", "/proc/x"])
def test_a_workdir_that_would_hide_the_system_is_refused(workdir):
    with pytest.raises(UsageError, match="clashes"):
        layout.check_workdir(workdir)


@pytest.mark.parametrize("workdir", ["/tmp", "/home/agent/a/b", "/srv/a/b/", "/home", "/opt/app"])
def test_other_workdirs_are_writable(workdir):
    with started(workdir=workdir) as sandbox:
        assert sh(sandbox, "touch a ~/b /tmp/c && pwd").stdout == workdir.rstrip("/") + "\n"


def test_bad_settings_are_refused():
    with pytest.raises(UsageError, match="memory_mb must be a whole number"):
        hg.LocalSandbox(memory_mb="4g")
