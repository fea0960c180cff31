"""Removes a process's containers, networks and volumes once it has ended, however it ended.

It runs as a process of its own. A guest ends by itself, but a service does not.
"""

import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

OWNER = "harness-gym.owner"


def remove_all(api: Any, label: str) -> None:
    """`label` is NAME=VALUE."""
    from docker.errors import APIError

    wanted = {"label": label}
    for container in api.containers(all=True, filters=wanted):
        with suppress(APIError):  # It may be on its way out already.
            api.remove_container(container["Id"], force=True, v=True)
    for _ in range(50):
        if not api.containers(all=True, filters=wanted):
            break
        time.sleep(0.1)
    for network in api.networks(filters=wanted):
        with suppress(APIError):
            api.remove_network(network["Id"])
    for volume in api.volumes(filters=wanted)["Volumes"] or ():
        with suppress(APIError):
            api.remove_volume(volume["Name"])


def sweep(api: Any) -> int:
    """Clean up after this machine's processes that died with their reapers, and return how many they were."""
    ours = {"label": OWNER}
    found = [*api.containers(all=True, filters=ours), *api.networks(filters=ours)]
    owners = {each["Labels"][OWNER] for each in [*found, *(api.volumes(filters=ours)["Volumes"] or ())]}
    dead = [owner for owner in owners if _is_dead(owner)]
    for owner in dead:
        remove_all(api, f"{OWNER}={owner}")
    return len(dead)


def this_machine() -> str:
    """Within which a process id means one process."""
    try:
        return f"{socket.gethostname()}:{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return socket.gethostname()


def _is_dead(owner: str) -> bool:
    host, pid, _ = owner.split("/")
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError) and host == this_machine()
    return False


def main(parent: int, owner: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    import docker

    for _ in range(2):  # The engine may still be making what it was last asked for.
        remove_all(docker.from_env().api, f"{OWNER}={owner}")
        time.sleep(2)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
