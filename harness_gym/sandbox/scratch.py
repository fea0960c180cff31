"""What local sandboxes need on the host, a folder and a memory cgroup each, and sweeping up after a crash."""

import atexit
import fcntl
import functools
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness_gym.sandbox.runtimes import cache_dir

_numbers = itertools.count()


class Scratch:
    """One sandbox's `folder`, and its `cgroup` where the system lets us make one."""

    def __init__(self, memory: int) -> None:
        owner = _folder_of_process(os.getpid(), cache_dir())
        self.folder = owner / str(next(_numbers))
        self.folder.mkdir()
        self.folder.chmod(0o755)
        self.cgroup: Path | None = None
        if parent := memory_cgroups():
            self.cgroup = parent / f"harness-gym-{owner.name}-{self.folder.name}"
            self.cgroup.mkdir()
            limits = {"memory.limit_in_bytes": memory, "memory.memsw.limit_in_bytes": memory}
            for name, value in (limits | {"memory.max": memory, "memory.swap.max": 0}).items():
                if (self.cgroup / name).exists():
                    (self.cgroup / name).write_text(str(value))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.cgroup:
            with suppress(OSError):
                self.cgroup.rmdir()


@functools.cache
def memory_cgroups() -> Path | None:
    """Where we may make cgroups that cap memory."""
    with suppress(OSError):
        for parent in _cgroup_candidates():
            probe = parent / f"harness-gym-probe-{secrets.token_hex(4)}"
            with suppress(OSError):
                probe.mkdir()
                caps = any((probe / name).exists() for name in ("memory.limit_in_bytes", "memory.max"))
                probe.rmdir()
                if caps and os.access(parent / "cgroup.procs", os.W_OK):
                    return parent
    return None


def _cgroup_candidates() -> Iterator[Path]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if "memory" in controllers.split(","):
            yield Path(f"/sys/fs/cgroup/memory{own}")
        elif not controllers and Path("/sys/fs/cgroup/cgroup.controllers").exists():
            # In version 2 a group that holds processes, as ours does, cannot cap groups below it.
            yield Path(f"/sys/fs/cgroup{Path(own).parent}")


def sweep() -> int:
    """Remove what processes that have died left behind, and return how many there were."""
    swept = 0
    for folder in (cache_dir() / "scratch").glob("[!.]*"):
        with suppress(OSError), (folder / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(folder)
            swept += 1
    return swept


def live_processes() -> int:
    """How many processes have started sandboxes and still run. Call `sweep` first."""
    return len(list((cache_dir() / "scratch").glob("[!.]*")))


@functools.cache
def _folder_of_process(pid: int, cache: Path) -> Path:
    """A folder that stays locked for as long as this process lives."""
    sweep()
    unlocked = cache / "scratch" / f".{secrets.token_hex(6)}"
    unlocked.mkdir(parents=True, mode=0o700)
    fcntl.flock(os.open(unlocked / "lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    folder = unlocked.rename(unlocked.with_name(unlocked.name[1:]))
    atexit.register(lambda: _remove(folder) if os.getpid() == pid else None)
    return folder


def _remove(folder: Path) -> None:
    parent = memory_cgroups()
    # A cgroup that still holds a process cannot go yet. The folder then stays too, for a later sweep.
    with suppress(OSError):
        for cgroup in parent.glob(f"harness-gym-{folder.name}-*") if parent else ():
            cgroup.rmdir()
        shutil.rmtree(folder)
