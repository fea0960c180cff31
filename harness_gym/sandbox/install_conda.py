"""Install one conda-forge package. This is a process of its own, so that Ctrl-C can always end it."""

import asyncio
import os
import struct
import sys
from pathlib import Path

import rattler


async def install(spec: str, prefix: str, mount: str, downloads: str) -> None:
    gateway = rattler.Gateway(cache_dir=Path(downloads, "index"))
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], gateway=gateway, virtual_packages=machine)
    await rattler.install(
        records,
        prefix,
        cache_dir=Path(downloads, "conda"),
        alternative_target_prefix=mount,
        show_progress=False,
    )
    revive_bytecode(Path(prefix))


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
        asyncio.run(install(*sys.argv[1:]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
