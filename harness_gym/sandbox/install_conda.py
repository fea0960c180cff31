"""Install one conda-forge package. This is a process of its own, so that Ctrl-C can always end it."""

import asyncio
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


if __name__ == "__main__":
    try:
        asyncio.run(install(*sys.argv[1:]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
