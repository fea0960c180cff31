"""CPU time of this process and all that it has started."""

import contextlib

import psutil


def cpu_seconds():
    """A process that ended counts through its parent, once that has waited for it."""
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
