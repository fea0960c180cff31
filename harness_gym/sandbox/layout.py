"""What a sandbox looks like from inside, on every back end, if its task has no image."""

from collections.abc import Sequence
from pathlib import Path

from harness_gym.errors import UsageError
from harness_gym.sandbox.base import HOME
from harness_gym.sandbox.network.rules import NAMESERVER
from harness_gym.sandbox.runtimes import MOUNTS, NODE, PYTHON, Runtime
from harness_gym.sandbox.runtimes.packages import PACKAGES

UID = 1000
TESTS = "/tests"

SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"]


def check_workdir(workdir: str) -> None:
    for taken in *SYSTEM, "/etc", "/dev", "/proc", TESTS, MOUNTS, PACKAGES:
        if Path(workdir).is_relative_to(taken) or Path(taken).is_relative_to(workdir):
            raise UsageError(
                f"The workdir {workdir} clashes with the sandbox's {taken}. Use /workspace or /app."
            )


def writable(workdir: str) -> list[str]:
    """Outer folders first."""
    return sorted({"/tmp", "/dev/shm", HOME, str(Path(workdir))})


def etc_files(uid: int) -> dict[str, str]:
    return {
        "/etc/passwd": f"root:x:0:0::/:/bin/false\nagent:x:{uid}:{uid}::{HOME}:/bin/bash\n",
        "/etc/group": f"root:x:0:\nagent:x:{uid}:\n",
        "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
        "/etc/resolv.conf": f"nameserver {NAMESERVER}\n",
    }


def variables(runtimes: Sequence[Runtime], *more_folders: str) -> dict[str, str]:
    folders = [f"{runtime.mount}/bin" for runtime in runtimes if runtime in (NODE, PYTHON)]
    path = ":".join([*folders, "/usr/bin", "/bin", "/usr/sbin", "/sbin", *more_folders])
    return {
        "PATH": path,
        "HOME": HOME,
        "USER": "agent",
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "TZ": "UTC",
        "PYTHONHASHSEED": "0",  # Or else the order of a set would differ in a replay.
    }
