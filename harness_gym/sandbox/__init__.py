"""Sandboxes: the only place where a policy's output runs."""

from harness_gym.errors import unknown
from harness_gym.sandbox.link import SandboxLostError
from harness_gym.sandbox.local import LocalSandbox
from harness_gym.sandbox.sandbox import HOME, Backend, Result, Sandbox

__all__ = ["HOME", "Backend", "LocalSandbox", "Result", "Sandbox", "SandboxLostError", "to_backend"]


def to_backend(sandbox: str | LocalSandbox) -> Backend:
    if isinstance(sandbox, LocalSandbox):
        return sandbox
    if sandbox in ("auto", "local"):
        return LocalSandbox()
    raise unknown("sandbox", sandbox, ["auto", "local"])
