"""What this machine has and lacks."""

import shutil
from collections.abc import Iterator

from harness_gym import background
from harness_gym.diagnosis.finding import Finding
from harness_gym.envs.harnesses.openclaw import OpenClaw
from harness_gym.errors import HarnessGymError, missing_from_extra
from harness_gym.sandbox import LocalSandbox
from harness_gym.sandbox.runtimes import cache_dir
from harness_gym.sandbox.scratch import memory_cgroups

_TOOLS = "bash awk cat cp cut diff find grep gzip ls mv sed sort tar uniq wc xargs python3"
_INSTALL_GB = 2


def check_machine() -> Iterator[Finding]:
    yield from _sandbox()
    yield from _harnesses()
    for extra, purpose in {"train": "local models and training", "api": "models behind an API"}.items():
        if missing_from_extra(extra):
            yield Finding(
                "note", f"For {purpose}, run this in your clone of harness-gym: pip install '.[{extra}]'"
            )
        else:
            yield Finding("ok", f"The '{extra}' extra is installed, for {purpose}.")


def _sandbox() -> Iterator[Finding]:
    try:
        LocalSandbox().prepare([])
        missing = background.run(_missing_tools())
    except HarnessGymError as error:
        yield Finding("FAIL", str(error))
        return
    if missing:
        yield Finding(
            "FAIL", f"Sandboxes borrow /usr, which lacks {missing}. Install them with your package manager."
        )
    else:
        yield Finding("ok", "A sandbox starts, and has bash, the Unix tools and Python.")
    if memory_cgroups():
        yield Finding("ok", "Memory is capped for each sandbox as a whole.")
    else:
        way_out = "systemd-run --user --scope COMMAND"
        yield Finding(
            "note", f"Memory is capped only for each process, as we may not make cgroups. Try: {way_out}"
        )


async def _missing_tools() -> str:
    sandbox = await LocalSandbox().start()
    try:
        result = await sandbox.run(
            ["/bin/sh", "-c", f"for t in {_TOOLS}; do command -v $t >&2 || echo $t; done"]
        )
    finally:
        await sandbox.close()
    return "sh" if result.returncode else ", ".join(result.stdout.split())


def _harnesses() -> Iterator[Finding]:
    try:
        installed = all(runtime.find() for runtime in OpenClaw.runtimes)
    except HarnessGymError as error:
        yield Finding("FAIL", str(error))
        return
    if installed:
        yield Finding("ok", "OpenClaw is installed.")
    elif cache_dir().is_dir() and shutil.disk_usage(cache_dir()).free < _INSTALL_GB << 30:
        yield Finding(
            "FAIL", f"OpenClaw needs {_INSTALL_GB} GB in {cache_dir()}. Make room, or set HARNESS_GYM_CACHE."
        )
    else:
        yield Finding(
            "note", "OpenClaw installs itself on first use. To do that now: harness-gym install openclaw"
        )
