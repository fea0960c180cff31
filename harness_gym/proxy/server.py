"""An HTTP server whose port is inside a sandbox. The host opens no port of its own."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

from aiohttp import web

from harness_gym.proxy.endpoint import error_response
from harness_gym.sandbox import Sandbox
from harness_gym.wire.request import MAX_REQUEST_BYTES, BadRequestError

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

# A policy can send anything to the port, and aiohttp would print a traceback for each bad request.
_log = logging.getLogger("harness_gym.proxy")
_log.addHandler(logging.NullHandler())
_log.propagate = False


@asynccontextmanager
async def serve(
    sandbox: Sandbox, routes: Iterable[web.RouteDef], *, key: str, max_connections: int = 32
) -> AsyncIterator[int]:
    """Yield the port. Callers must bear `key`, as a sandbox with network shares the host's loopback."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.headers.get("Authorization") != f"Bearer {key}":
            return error_response(401, "The API key is wrong.")
        try:
            return await handler(request)
        except BadRequestError as error:
            return error_response(400, str(error))
        except web.HTTPClientError as error:
            return error_response(error.status, error.text or error.reason)

    app = web.Application(middlewares=[guard], client_max_size=MAX_REQUEST_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        logger=_log,
        auto_decompress=False,
        shutdown_timeout=0.01,
    )
    await runner.setup()
    try:
        assert runner.server
        yield await sandbox.serve(runner.server, max_connections)
    finally:
        await runner.cleanup()
