"""A running sandbox, whatever started it, and what a back end must offer."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from harness_gym import background
from harness_gym.sandbox import guest
from harness_gym.sandbox.link import Link, Listener, SandboxLostError
from harness_gym.sandbox.runtimes import Runtime

HOME = "/home/agent"
MAX_OUTPUT_BYTES = 1 << 20
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class Result:
    """How a command ended. The code is 124 after a timeout, and 128 + N after signal N."""

    returncode: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Stat:
    mode: int
    size: int
    mtime: float


class Sandbox(ABC):
    """Failed file operations raise `OSError`. Once the guest is gone, all raise `SandboxLostError`."""

    def __init__(self, link: Link, workdir: str) -> None:
        self._link, self.workdir = link, workdir

    @abstractmethod
    def place_tests(self, files: Mapping[str, str | bytes]) -> None:
        """Make files appear under /tests, where nothing in the sandbox can write."""

    @abstractmethod
    async def close(self) -> None:
        """Return once nothing in the sandbox is running."""

    async def while_alive(self, work: Awaitable[None]) -> None:
        """Wait for `work`, but cancel it as soon as the sandbox is lost."""
        working, lost = asyncio.ensure_future(work), asyncio.ensure_future(self._link.closed.wait())
        try:
            await asyncio.wait([working, lost], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await background.cancel(working, lost)
        if self._link.closed.is_set():
            raise SandboxLostError("The sandbox is gone.")
        working.result()

    async def stream(
        self,
        argv: Sequence[str],
        on_output: Listener,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        stdin: bytes = b"",
        max_output: int | None = MAX_OUTPUT_BYTES,
    ) -> int:
        """Run a command and return its exit code. `on_output` gets 1 or 2, and the bytes written there.

        Cancelling kills the command and its descendants, but not daemons that have left its session.
        """
        request = {"op": "run", "argv": list(argv), "env": dict(env or {}), "cwd": cwd or self.workdir}
        result, _ = await self._link.request(
            {**request, "max_output": max_output or sys.maxsize}, stdin, on_data=on_output
        )
        return int(result["code"])

    async def run(
        self, argv: Sequence[str], *, timeout: float | None = None, env: Mapping[str, str] | None = None
    ) -> Result:
        output = {guest.DATA: bytearray(), guest.STDERR: bytearray()}
        try:
            async with asyncio.timeout(timeout):
                code = await self.stream(argv, lambda fd, data: output[fd].extend(data), env=env)
        except TimeoutError:
            code = 124
        return Result(code, *(data.decode(errors="replace") for data in output.values()))

    async def read(self, path: str) -> bytes:
        return (await self._ask({"op": "read", "path": path}))[1]

    async def write(self, path: str, content: str | bytes) -> None:
        """Write a file, and make the folders above it."""
        data = content.encode(errors="replace") if isinstance(content, str) else content
        await self._ask({"op": "write", "path": path}, data)

    async def stat(self, path: str) -> Stat:
        return Stat(**(await self._ask({"op": "stat", "path": path}))[0])

    async def ping(self) -> None:
        """Return once the guest has done all that it was asked before."""
        await self.stat("/")

    async def serve(self, server: Callable[[], asyncio.Protocol], max_connections: int = 32) -> int:
        """Hand connections to a free loopback port in the sandbox to `server`, and return the port."""
        port: int = (await self._ask({"op": "listen", "max_connections": max_connections}))[0]["port"]
        self._link.servers[port] = server
        return port

    async def exchange(self, port: int, data: bytes) -> bytes:
        """Send to a loopback port in the sandbox, and return all that comes back until it hangs up."""
        answer = bytearray()
        request = {"op": "connect", "port": port}
        await self._link.request(request, send=data, on_data=lambda _, chunk: answer.extend(chunk))
        return bytes(answer)

    async def _ask(self, fields: dict[str, Any], body: bytes = b"") -> tuple[dict[str, Any], bytes]:
        try:
            return await asyncio.wait_for(self._link.request(fields, body), _ANSWER_SECONDS)
        except TimeoutError:
            self._link.abort()
            raise SandboxLostError(f"The sandbox did not answer in {_ANSWER_SECONDS} s.") from None


class Backend(Protocol):
    """Frozen settings that can start sandboxes."""

    def prepare(self, runtimes: Sequence[Runtime]) -> None:
        """Install all that `start` needs. It may take minutes the first time."""

    async def start(
        self, *, workdir: str = "/workspace", network: bool = False, runtimes: Sequence[Runtime] = ()
    ) -> Sandbox: ...
