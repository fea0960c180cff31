"""Whether something fits. On a CPU this must be known beforehand: the kernel kills without a word."""

import ctypes
import os
from pathlib import Path

import psutil
import torch

from harness_gym.errors import SetupError

_CGROUPS = Path("/sys/fs/cgroup")
# The files of a container's limit and usage, and the part of the usage that is only a cache: v2, then v1.
_LIMITS = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)

_MAY_GROW_BYTES = 512 << 20
_least_resident = 0


def give_back() -> None:
    """Return freed memory to the system, if this process has grown enough since the last time.

    glibc keeps freed tensors in the arena of the thread that made them, where other threads cannot use them.
    With a new thread for each spell of sampling, a run would come to hold a whole cache in every arena.
    """
    global _least_resident
    process = psutil.Process()
    _least_resident = min(_least_resident, resident := process.memory_info().rss)
    if resident > _least_resident + _MAY_GROW_BYTES and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
        _least_resident = process.memory_info().rss


def free_bytes(device: torch.device) -> int:
    """What this process may still take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = int(psutil.virtual_memory().available)
    for limit, usage, statistics, cache in _LIMITS:
        try:
            counts = dict(line.split() for line in (_CGROUPS / statistics).read_text().splitlines())
            used = int((_CGROUPS / usage).read_text()) - int(counts[cache])
            free = min(free, int((_CGROUPS / limit).read_text()) - used)
        except (OSError, KeyError, ValueError):  # There is no limit of this kind.
            continue
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def require(needed: float, device: torch.device, what: str, advice: str) -> None:
    if needed > (free := free_bytes(device)):
        raise SetupError(
            f"{what} does not fit in memory: it needs about {needed / 1e9:,.1f} GB on {device}, "
            f"where {free / 1e9:,.1f} GB are free. {advice}"
        )
