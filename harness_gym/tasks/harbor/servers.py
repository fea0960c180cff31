"""A task's MCP servers. Their tools become the task's own, so every harness offers them."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from mcp import Client, types

from harness_gym import background
from harness_gym.console import plain
from harness_gym.errors import InfraError
from harness_gym.messages import Tool
from harness_gym.sandbox import Sandbox
from harness_gym.tasks.harbor.config import Server
from harness_gym.tasks.harbor.transports import transport_to
from harness_gym.tasks.toolbox import MAX_NAME, Toolbox, ToolResult
from harness_gym.transcript import shorten

START_SECONDS = 60
_RETRY_SECONDS = 0.3
_MAX_PAGES = 100
_MAX_RESULT_CHARACTERS = 1 << 20


@asynccontextmanager
async def offer_tools(server: Server, sandbox: Sandbox, toolbox: Toolbox) -> AsyncIterator[None]:
    connection = _Connection(server, sandbox)
    try:
        for tool in await connection.first_open():
            name = _free_name(f"{server.name}_{tool.name}", toolbox)
            function = {"name": name, "description": tool.description or "", "parameters": tool.input_schema}
            offered: Tool = {"type": "function", "function": function}  # type: ignore[typeddict-item]
            toolbox.add(offered, partial(connection.call_from_thread, tool.name))
        yield
    finally:
        await connection.close()


class _Connection:
    """The client lives in an asyncio task of its own, since it cancels its task when a server fails."""

    def __init__(self, server: Server, sandbox: Sandbox) -> None:
        self._server, self._sandbox = server, sandbox
        self._holding: asyncio.Task[None] | None = None
        self._closed = False

    async def first_open(self) -> list[types.Tool]:
        """A server that the container's entrypoint starts may need a moment."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                return await self._open()
            except Exception as error:
                if time.monotonic() > deadline or self._server.transport == "stdio":
                    problem = f"The MCP server {self._server.name!r} did not answer: {_cause(error)}"
                    raise InfraError(plain(problem)) from None
            await asyncio.sleep(_RETRY_SECONDS)

    def call_from_thread(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        """The agent could have broken the server, so a failure is only the tool's error."""
        try:
            result = background.run(self._call(name, arguments))
        except Exception as error:
            return ToolResult(f"The MCP server failed: {_cause(error)}", is_error=True)
        text = "\n".join(map(_as_text, result.content)) or json.dumps(result.structured_content or "Done.")
        return ToolResult(shorten(text, _MAX_RESULT_CHARACTERS), bool(result.is_error))

    async def close(self) -> None:
        self._closed = True
        if self._holding:
            await background.cancel(self._holding)

    async def _call(self, name: str, arguments: Mapping[str, Any]) -> types.CallToolResult:
        assert self._holding
        if self._holding.done() and not self._closed:
            await self._open()
        calling = asyncio.ensure_future(self._client.call_tool(name, dict(arguments)))
        await asyncio.wait([calling, self._holding], return_when=asyncio.FIRST_COMPLETED)
        if not calling.done():
            await background.cancel(calling)
            raise ConnectionError("the connection was lost")
        return calling.result()

    async def _open(self) -> list[types.Tool]:
        listed: asyncio.Future[list[types.Tool]] = asyncio.get_running_loop().create_future()
        self._holding = holding = asyncio.create_task(self._hold(listed))
        holding.add_done_callback(lambda task: task.cancelled() or task.exception())
        either: list[asyncio.Future[Any]] = [listed, holding]
        await asyncio.wait(either, timeout=START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if listed.done():
            return listed.result()
        await background.cancel(holding)
        raise (not holding.cancelled() and holding.exception()) or TimeoutError(f"not in {START_SECONDS} s")

    async def _hold(self, listed: asyncio.Future[list[types.Tool]]) -> None:
        async with Client(transport_to(self._server, self._sandbox)) as self._client:
            tools, cursor = [], None
            for _ in range(_MAX_PAGES):
                page = await self._client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    break
            listed.set_result(tools)
            await asyncio.Event().wait()


def _free_name(wanted: str, toolbox: Toolbox) -> str:
    taken = {tool["function"]["name"] for tool in toolbox.tools}
    name = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")
    name = name if name[:1].isalpha() else f"mcp_{name}"
    numbered = (f"{name[: MAX_NAME - 6]}_{number}" for number in range(2, len(taken) + 3))
    return (
        name if len(name) <= MAX_NAME and name not in taken else next(n for n in numbered if n not in taken)
    )


def _as_text(part: types.ContentBlock) -> str:
    if isinstance(part, types.TextContent):
        return part.text
    if isinstance(part, types.EmbeddedResource) and isinstance(part.resource, types.TextResourceContents):
        return part.resource.text
    return str(part.uri) if isinstance(part, types.ResourceLink) else f"[{part.type} left out]"


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return shorten(str(error), 1000) or type(error).__name__
