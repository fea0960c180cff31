"""The model endpoint of one episode."""

import asyncio
import hashlib
import secrets
from collections.abc import Callable

from aiohttp import web

from harness_gym.messages import Reply
from harness_gym.wire import chat_completions
from harness_gym.wire.request import Request

Ask = Callable[[Request], asyncio.Future[Reply]]
"""Makes a model call a step of the env."""


class Endpoint:
    """Each request is a step, unless its client says that it is a retry of an equal one."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._replies: dict[bytes, asyncio.Future[Reply]] = {}

    async def chat_completions(self, http: web.Request) -> web.Response:
        body = await http.read()
        request = chat_completions.decode_request(body)
        digest = hashlib.sha256(body).digest()
        is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
        if not (is_retry and digest in self._replies):
            self._replies[digest] = self._ask(request)
        # Not even the headers are sent before the reply: harnesses wait longest that way.
        reply = await asyncio.shield(self._replies[digest])
        content_type, encoded = chat_completions.encode_reply(reply, request)
        return web.Response(body=encoded, content_type=content_type)


def error_response(status: int, message: str) -> web.Response:
    return web.Response(
        status=status, body=chat_completions.encode_error(message), content_type="application/json"
    )


def new_key() -> str:
    return secrets.token_hex(16)
