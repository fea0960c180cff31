"""Install conda-forge packages. This is a process of its own, so that Ctrl-C can always end it."""

import asyncio
import json
import os
import struct
import sys
from pathlib import Path

import rattler

_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


async def install(
    specs: list[str], constraints: list[str], prefix: str, mount: str, downloads: str, machine: str
) -> None:
    """`machine` is empty for this one, and otherwise names the processor of a Linux."""
    gateway = rattler.Gateway(cache_dir=Path(downloads, "index"))
    platform = rattler.Platform(_PLATFORMS[machine]) if machine else rattler.Platform.current()
    system = _oldest_linux() if machine else [each.into_generic() for each in rattler.VirtualPackage.detect()]
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        constraints=constraints,
        gateway=gateway,
        platforms=[platform, "noarch"],
        virtual_packages=system,
    )
    await rattler.install(
        records,
        prefix,
        cache_dir=Path(downloads, "conda"),
        alternative_target_prefix=mount,
        platform=platform,
        show_progress=False,
    )
    revive_bytecode(Path(prefix))


def _oldest_linux() -> list[rattler.GenericVirtualPackage]:
    return [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}.items()
    ]


def revive_bytecode(prefix: Path) -> None:
    """Give sources the times that their bytecode records.

    Packaging changes them, and on a read-only mount Python would then compile every import, every time.
    """
    for compiled in prefix.glob("lib/python*/**/__pycache__/*.pyc"):
        source = compiled.parent.with_name(f"{compiled.name.partition('.')[0]}.py")
        with compiled.open("rb") as file:
            _, by_hash, mtime = struct.unpack("<4sII", file.read(12))
        if not by_hash and source.exists():
            os.utime(source, (mtime, mtime))


if __name__ == "__main__":
    try:
        asyncio.run(install(*json.loads(sys.argv[1])))
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    # Not sys.exit: a thread of rattler's may still be in Python, and crashes if Python shuts down under it.
    os._exit(0)
