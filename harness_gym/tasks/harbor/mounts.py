"""Compose's `volumes`. Nothing of this machine is mounted: the task's own files are copied in."""

import posixpath
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from harness_gym.errors import UsageError
from harness_gym.tasks.harbor.compose_file import Mount, Service
from harness_gym.tasks.harbor.folder import Folder

LOGS = "harness-gym-logs-"
"""Stands where a task names one of its runner's log folders. It is followed by the folder's name."""

_HIDDEN = {"tests", "solution", "steps", "run-tests.sh", "solution.sh", "solution.yaml"}


class Mounts(NamedTuple):
    volumes: dict[str, str]
    copies: dict[str, Path]


def mounts_of(folder: Folder, home: str, agents: str, services: Mapping[str, Service]) -> dict[str, Mounts]:
    found = {name: Mounts({}, {}) for name in services}
    bound: list[tuple[str, Path, Mount]] = []
    for name, service in services.items():
        for mount in service.volumes:
            if mount.source.startswith(LOGS):
                if name != agents:
                    _share_logs(mount, found[name], found[agents])
            elif not mount.is_bind:
                if mount.read_only and name == agents:
                    raise UsageError(f"the read-only volume {mount.source} is not supported")
                found[name].volumes[mount.target] = _volume(mount.source or f"{name}:{mount.target}")
            elif (source := _source(folder, home, mount)).exists():
                found[name].copies.update(_copies(folder, source, mount.target, name == agents))
                bound.append((name, source, mount))
            else:  # Compose would make an empty folder.
                found[name].volumes[mount.target] = _volume(f"./{source.relative_to(folder.root)}")
    for name, source, mount in bound:
        if not mount.read_only and (source.is_dir() or name == agents):
            for other, path, _ in bound:
                if other != name and (path.is_relative_to(source) or source.is_relative_to(path)):
                    raise UsageError(f"a bind that {name} can write and {other} shares is not supported")
    return found


def _share_logs(mount: Mount, service: Mounts, agent: Mounts) -> None:
    """Terminal-Bench 1 lists its log folders for every service, which need not share them."""
    kind = mount.source.removeprefix(LOGS)
    if kind == "verifier":
        raise UsageError("a service that mounts the verifier's logs is not supported")
    service.volumes[mount.target] = _volume(mount.source)
    if kind in ("agent", "artifacts"):
        agent.volumes[f"/logs/{kind}"] = _volume(mount.source)


def _source(folder: Folder, home: str, mount: Mount) -> Path:
    if mount.source.startswith("~"):
        raise UsageError(f"the bind {mount.source} leads out of the task's folder")
    return folder.inside(posixpath.join(home, mount.source))


def _copies(folder: Folder, source: Path, target: str, for_agent: bool) -> dict[str, Path]:
    if source != folder.root or not for_agent:
        return {target: source}
    names = sorted(path.name for path in source.iterdir() if path.name not in _HIDDEN)
    return {posixpath.join(target, name): folder.inside(name) for name in names}


def _volume(name: str) -> str:
    """Whatever the task calls it, this is a name that an engine takes."""
    return f"{zlib.crc32(ascii(name).encode()):08x}"
