"""A model behind any OpenAI-compatible endpoint."""

import base64
import io
import json
import os
import random
import re
import time
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

import openai
from PIL import Image

from harness_gym import background
from harness_gym.console import plain, say_once
from harness_gym.errors import InfraError, UsageError
from harness_gym.messages import Message, Observation, Reply, text_of, to_reply
from harness_gym.policy.api.faults import Fault, NoReplyError, json_or_text
from harness_gym.policy.api.history import History
from harness_gym.policy.api.protocols import LIMITS, Dialect
from harness_gym.policy.chat.images import image_size, image_urls, with_images_from_user
from harness_gym.policy.chat.turns import CONTEXT_OVERFLOW, well_formed, with_json_arguments, without_images
from harness_gym.policy.server_checks import checked_key, scheme_and_host
from harness_gym.wire.codec import Json, image_part, text_part

_PAUSES = 0.5, 1.0, 2.0, 4.0
_LONGEST_PAUSE = 120
_CONNECT_SECONDS = 10
_FIRST_CONTACT_SECONDS = 20
_SLOW_SECONDS = 60
_REPLY_SECONDS = 3600
_OURS = {"model", "messages", "input", "tools", "stream"}

_jitter = random.Random()


class ApiPolicy:
    """A fault of the run is a `UsageError`, one of an episode an `InfraError`, and the model's a reply."""

    def __init__(
        self,
        model: str,
        base_url: str,
        api_key: str | None,
        temperature: float | None,
        max_tokens: int | None,
        images: bool = True,
        extra_body: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        scheme, host = scheme_and_host(base_url, "base_url")
        at_openai = (scheme, host) == ("https", "api.openai.com")
        if at_openai and not (api_key := api_key or os.environ.get("OPENAI_API_KEY")):
            raise UsageError("OpenAI needs a key. Set OPENAI_API_KEY, or pass api_key.")
        self.name = model
        self.base_url = base_url
        self.temperature = temperature
        self.max_tokens = max_tokens
        self.extra_body = {} if extra_body is None else _checked_body(extra_body)
        self._timeout = timeout or _REPLY_SECONDS
        self._host = host
        self._key = checked_key(api_key)
        self._images = images
        self._dialect = Dialect(responses=at_openai)
        self._history = History()
        self._has_answered = False
        self._client = openai.OpenAI(
            base_url=base_url,
            api_key=self._key or "none",
            # Otherwise one in OPENAI_CUSTOM_HEADERS would replace the key, at any server.
            default_headers={"Authorization": f"Bearer {self._key or 'none'}"},
            # It would retry every 500, and that is how some servers report the model's broken call.
            max_retries=0,
            # This only hangs up, once we have stopped waiting.
            timeout=openai.Timeout(self._timeout + 1, connect=_CONNECT_SECONDS),
        )
        if not at_openai:
            # The client has read these from the environment, and they too are meant for OpenAI alone.
            self._client.organization = self._client.project = None
        sampling = {"temperature": temperature, "max_tokens": max_tokens}
        self._options = {
            name: value for name, value in sampling.items() if value is not None
        } | self.extra_body

    def __call__(self, observation: Observation) -> Reply:
        messages, tools = observation["messages"], observation["tools"]
        # A server would fetch any URL that the policy wrote, and refuse an image that it had damaged.
        shown = with_images_from_user(messages, image_size) if self._images else map(without_images, messages)
        offered = {tool["function"]["name"] for tool in tools}
        asked: Observation = {"messages": [_acceptable(m, offered) for m in shown], "tools": tools}
        try:
            reply = self._ask_within_window(asked)
        except NoReplyError as error:
            reply = self._settle(error, asked)
        return replace(reply, model=self.name)

    def __repr__(self) -> str:
        return f"<ApiPolicy {self.name!r} at {self._host}>"

    def _ask_within_window(self, asked: Observation) -> Reply:
        """Servers refuse a prompt that leaves less room than max_tokens. The reply then gets what is left."""
        limit = next((self._options[name] for name in LIMITS if self._options.get(name)), None)
        try:
            return self._ask(asked, self._options)
        except NoReplyError as error:
            if error.fault is not Fault.FULL_CONTEXT or not limit:
                raise
            if error.window and limit >= error.window:
                raise UsageError(
                    f"max_tokens is {limit}, and the model takes {error.window} tokens in all. Lower it, or "
                    f"leave it out. {self._said(error.words)}"
                ) from None
        return self._ask(asked, {name: value for name, value in self._options.items() if name not in LIMITS})

    def _settle(self, error: NoReplyError, asked: Observation) -> Reply:
        said = self._said(error.words or str(error.status))
        match error.fault:
            case Fault.BROKEN_CALL:  # As from a local model, a call that does not parse is text.
                return to_reply(error.written)
            case Fault.FULL_CONTEXT:
                return to_reply(CONTEXT_OVERFLOW)
            case Fault.FILTER:
                raise InfraError(f"The provider's content filter stopped this episode. {said}") from None
            case Fault.PASSING:
                raise InfraError(
                    f"The model's server still fails after {len(_PAUSES)} retries. {said}"
                ) from None
            case Fault.UNEXPLAINED if not self._refuses_all_like(asked):
                raise InfraError(f"The server takes other requests, and refused this one. {said}") from None
        raise UsageError(f"{self._advice(error)} {said}") from None

    def _refuses_all_like(self, asked: Observation) -> bool:
        """A request with nothing of the episode in it tells a wrong setting from one task's trouble."""
        try:
            self._ask(_harmless_like(asked), self._options)
        except NoReplyError as error:
            return error.fault in (Fault.UNEXPLAINED, Fault.RUN)
        return False

    def _advice(self, error: NoReplyError) -> str:
        if error.status == 402 or error.says("insufficient_quota"):
            return "The key's account has no credit left. Add some, and run this again."
        if error.status in (401, 403) or error.says("api.key"):
            how = "Pass the right one as api_key, or to a command as HARNESS_GYM_API_KEY."
            return f"The server refused the key. {how}"
        if error.status == 404:
            return f"The server has no model {self.name!r}, or base_url is wrong: most end in /v1."
        if self._images and error.says("image|multi-?modal"):
            return "The server refused the request. If its model reads only text, pass images=False."
        settings = ", ".join(["the model's name", *(f"the field {name}" for name in self._options)])
        return f"The server refuses even the simplest request. Check how it was started, and {settings}."

    def _ask(self, asked: Observation, options: Json, instead: Dialect | None = None) -> Reply:
        """A dialect that a refusal suggests is kept once it has worked."""
        dialect = instead or self._dialect
        try:
            reply = self._ask_patiently(dialect, dialect.request(asked, options, self._history))
        except NoReplyError as error:
            if (suggested := dialect.after(error)) == dialect:
                raise
            try:
                return self._ask(asked, options, suggested)
            except NoReplyError as again:  # A gateway may pass on the advice, and lack the route.
                raise error if again.status == 404 else again from None
        self._dialect = instead or self._dialect
        return reply

    def _ask_patiently(self, dialect: Dialect, request: Json) -> Reply:
        body, pauses, started = well_formed({"model": self.name, **request}), iter(_PAUSES), time.monotonic()
        while True:
            pause, wanted = next(pauses, None), 0.0
            try:
                return self._read(dialect, self._post(dialect.path, body))
            except openai.APIStatusError as error:
                self._has_answered, wanted = True, _wanted_pause(error.response.headers)
                failure = NoReplyError(error.status_code, json_or_text(error.response.text))
            except openai.APIConnectionError as error:
                cause = str(error.__cause__ or error)
                is_late = pause is None or time.monotonic() - started > _FIRST_CONTACT_SECONDS
                if is_late and not self._has_answered:
                    raise UsageError(
                        f"The model's server at {self._host} does not answer: {self._quoted(cause)}. "
                        "Start it, or correct base_url."
                    ) from None
                if pause is None:
                    raise InfraError(
                        f"The model's server at {self._host} no longer answers: {self._quoted(cause)}"
                    ) from None
                failure = NoReplyError(503, cause, Fault.PASSING)
            except NoReplyError as error:
                failure = error
            if pause is None or failure.fault is not Fault.PASSING:
                raise failure
            time.sleep(wanted or pause * _jitter.uniform(0.75, 1))

    def _post(self, path: str, body: Json) -> str:
        """The client's own timeout is for each read, and some servers send blanks while the model thinks."""
        answer = background.in_thread(lambda: self._client.post(path, body=body, cast_to=str))
        wait([answer], min(_SLOW_SECONDS, self._timeout))
        if not answer.done() and self._timeout > _SLOW_SECONDS:
            say_once(
                f"A reply from {self._host} has taken {_SLOW_SECONDS} s so far. "
                f"Each may take {self._timeout:g} s; `timeout` changes that."
            )
            wait([answer], self._timeout - _SLOW_SECONDS)
        if not answer.done():
            raise InfraError(
                f"{self._host} gave no reply in {self._timeout:g} s. Raise timeout, or lower max_tokens."
            )
        text = answer.result()
        self._has_answered = True
        return text

    def _read(self, dialect: Dialect, text: str) -> Reply:
        try:
            return dialect.reply(json.loads(text), self._history)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            kind = "response" if dialect.responses else "chat completion"
            raise InfraError(
                f"{self._host} sent something that is not a {kind}: {self._quoted(text)}"
            ) from None

    def _said(self, words: str) -> str:
        return f"{self._host} said: {self._quoted(words)}"

    def _quoted(self, words: str) -> str:
        """Some servers repeat the key that they refuse."""
        hidden = re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", "[the key]", words) if self._key else words
        return plain(hidden[:500])


def _checked_body(extra_body: Mapping[str, Any]) -> Json:
    try:
        body: Json = json.loads(json.dumps({**extra_body}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(f"extra_body must be a dict that JSON can hold: {error}.") from None
    if taken := sorted(_OURS & body.keys()):
        raise UsageError(f"extra_body cannot set {', '.join(taken)}, which the policy sets. Leave it out.")
    if wrong := [name for name in LIMITS if not isinstance(body.get(name), int | None)]:
        raise UsageError(f"{wrong[0]} in extra_body must be a whole number.")
    return body


def _acceptable(message: Message, offered: set[str]) -> Message:
    """Servers refuse a history with the model's own mistakes in it, which would give it another try."""
    message = with_json_arguments(message)
    for call in message.get("tool_calls", []):
        if (name := call["function"]["name"]) not in offered:
            call["function"]["name"] = re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64] or "_"
    if message["role"] == "assistant" and not message.get("tool_calls") and not text_of(message).strip():
        return {**message, "content": "[no reply]"}
    return message


def _harmless_like(asked: Observation) -> Observation:
    """With a tool and an image only if `asked` has them, since a server may take neither."""
    message: Message = {"role": "user", "content": "Say OK."}
    if image_urls(asked["messages"]):
        Image.new("RGB", (64, 64)).save(png := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        message["content"] = [text_part(text_of(message)), image_part(url)]
    harmless: Observation = {"messages": [message], "tools": []}
    if asked["tools"]:
        parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
        harmless["tools"] = [
            {
                "type": "function",
                "function": {"name": "say", "description": "Say it.", "parameters": parameters},
            }
        ]
    return harmless


def _wanted_pause(headers: Mapping[str, str]) -> float:
    for name, unit in ("retry-after-ms", 0.001), ("retry-after", 1.0):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) * unit) > 0:
                return min(seconds, _LONGEST_PAUSE)
    return 0.0
