"""One whole trial of a Harbor task with its solution: `harness-gym run` against `harbor run`, on one engine.

Both are timed as commands, from start to exit, after a run that warms the engine. The task has a prebuilt
image and trivial tests, so what is timed is the two programs' own cost. It needs HARNESS_GYM_TEST_DOCKER
(see .ci/docker), and on PATH `harbor` and `docker` with its compose plugin.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5
FILES = {
    "task.toml": 'version = "1.0"\n[environment]\ndocker_image = "harness-gym-test"\n',
    "instruction.md": "Write hello to /tmp/hello.txt.\n",
    "environment/Dockerfile": "FROM harness-gym-test\n",
    "solution/solve.sh": "#!/bin/bash\necho hello > /tmp/hello.txt\n",
    "tests/test.sh": "#!/bin/bash\ngrep -c hello /tmp/hello.txt > /logs/verifier/reward.txt\n",
}


def timed(*command):
    env = os.environ | {"DOCKER_HOST": os.environ["HARNESS_GYM_TEST_DOCKER"], "HARBOR_TELEMETRY": "0"}
    started = time.perf_counter()
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return time.perf_counter() - started, result.stdout


def ours(task):
    program = Path(sys.executable).with_name("harness-gym")
    seconds, said = timed(program, "run", "--env", "Terminal-v0", "--tasks", task, "--solution")
    assert "success=True" in said, said
    return seconds


def harbor(task):
    with tempfile.TemporaryDirectory() as jobs:
        seconds, said = timed("harbor", "run", "--path", task, "--agent", "oracle", "-o", jobs, "-y", "-q")
        assert [file.read_text() for file in Path(jobs).rglob("reward.txt")] == ["1\n"], said
    return seconds


if not shutil.which("harbor") or "HARNESS_GYM_TEST_DOCKER" not in os.environ:
    print("Skipped: the Harbor benchmark needs `harbor` on PATH, and HARNESS_GYM_TEST_DOCKER.")
    sys.exit()
with tempfile.TemporaryDirectory() as folder:
    task = Path(folder, "hello")
    for name, text in FILES.items():
        (task / name).parent.mkdir(parents=True, exist_ok=True)
        (task / name).write_text(text)
    rounds = [(ours(task), harbor(task)) for _ in range(ROUNDS + 1)][1:]
mine, theirs = map(statistics.median, zip(*rounds, strict=True))
print(f"Medians of {ROUNDS}: harness-gym {mine:.2f} s, harbor {theirs:.2f} s, {theirs / mine:.1f}x")
