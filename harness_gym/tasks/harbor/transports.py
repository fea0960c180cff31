"""The ways from the MCP client on this machine to a server as the agent's container reaches it."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import anyio
import httpx2
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from harness_gym import background
from harness_gym.sandbox import Sandbox, SandboxLostError
from harness_gym.tasks.harbor.config import Server

_MAX_UNASKED_BYTES = 64 << 20


def transport_to(server: Server, sandbox: Sandbox) -> Any:
    return _over_stdio(server, sandbox) if server.transport == "stdio" else _over_http(server, sandbox)


@asynccontextmanager
async def _over_http(server: Server, sandbox: Sandbox) -> AsyncIterator[Any]:
    """The client's only way out is a socket that leads into the sandbox, whatever URL it is sent to."""
    url = httpx2.URL(server.url)
    port = url.port or (443 if url.scheme == "https" else 80)
    with tempfile.TemporaryDirectory(prefix="harness-gym-") as folder:
        path, loop = f"{folder}/mcp", asyncio.get_running_loop()

        def client(*_: object, **__: object) -> httpx2.AsyncClient:
            way = httpx2.AsyncHTTPTransport(uds=path, verify=url.scheme == "https")
            # Unpacked, a small answer could fill this machine's memory.
            headers = {**server.headers, "Accept-Encoding": "identity"}
            return httpx2.AsyncClient(transport=way, headers=headers, timeout=None, trust_env=False)

        listener = await loop.create_unix_server(lambda: _Near(sandbox, url.host, port), path)
        try:
            if server.transport == "sse":
                async with sse_client(server.url, httpx_client_factory=client) as streams:
                    yield streams
            else:
                async with (
                    client() as http,
                    streamable_http_client(server.url, http_client=http, terminate_on_close=False) as streams,
                ):
                    yield streams
        finally:
            listener.close()


@asynccontextmanager
async def _over_stdio(server: Server, sandbox: Sandbox) -> AsyncIterator[Any]:
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, to_send = anyio.create_memory_object_stream[SessionMessage]()
    lines = asyncio.StreamReader(_MAX_UNASKED_BYTES)
    process = _Far(lines)
    sandbox.spawn([server.command, *server.args], process)

    async def receive() -> None:
        with deliver:
            async for line in lines:
                await asyncio.sleep(0)
                with suppress(ValueError):  # Servers print other things too.
                    await deliver.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line)))

    async def send() -> None:
        async for each in to_send:
            process.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    working = asyncio.create_task(receive()), asyncio.create_task(send())
    try:
        with incoming, outgoing, to_send:
            yield incoming, outgoing
    finally:
        process.transport.close()
        await background.cancel(*working)


class _Far(asyncio.Protocol):
    """The end in the sandbox. The agent may have replaced the server, so a flood ends the connection."""

    def __init__(self, reader: "asyncio.StreamReader | _Near") -> None:
        self._reader, self._unasked = reader, 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def write(self, data: bytes) -> None:
        self._unasked = 0
        self.transport.write(data)

    def data_received(self, data: bytes) -> None:
        self._unasked += len(data)
        if self._unasked > _MAX_UNASKED_BYTES:
            self.transport.close()
            self._reader.feed_eof()
        else:
            self._reader.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reader.feed_eof()


class _Near(asyncio.Protocol):
    """The end that the HTTP client has connected to."""

    def __init__(self, sandbox: Sandbox, host: str, port: int) -> None:
        self._sandbox, self._address = sandbox, (host, port)
        self._far: _Far | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, far = cast(asyncio.Transport, transport), _Far(self)
        try:
            self._sandbox.connect_to(*self._address, far)
            self._far = far
        except SandboxLostError:
            transport.close()

    def data_received(self, data: bytes) -> None:
        if self._far:
            self._far.write(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._far:
            self._far.transport.close()

    def feed_data(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def feed_eof(self) -> None:
        self._transport.close()
