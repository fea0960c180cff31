"""Observations and actions, in the OpenAI chat shape whatever protocol the harness speaks."""

import json
import re
import reprlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict, get_args

import numpy as np
from numpy.typing import NDArray

from harness_gym.errors import UsageError

_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1000


class FunctionCall(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class Message(TypedDict):
    role: str
    content: str | list[dict[str, Any]] | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class Observation(TypedDict):
    """What the harness asked the model."""

    messages: list[Message]
    tools: list[Tool]
    screenshot: NotRequired[NDArray[np.uint8]]


FinishReason: TypeAlias = Literal["stop", "length", "context_overflow"]
CallKind: TypeAlias = Literal["main", "compaction", "subagent", "auxiliary", "outside"]


@dataclass(frozen=True)
class Usage:
    """How many tokens a model call took. Harnesses use this to decide when to compact their history."""

    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, eq=False)
class Tokens:
    """The token ids of one model call, as a local policy records them for training.

    Args:
        prompt: The ids that the model was given.
        sampled: The ids that it sampled.
        logprobs: The log-probability of each sampled id, at `temperature`.
        temperature: The temperature at which it sampled.
        version: The policy's `version` when it began to sample them, if that is known.
    """

    prompt: NDArray[np.int32]
    sampled: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    temperature: float = 1.0
    version: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokens) and all(
            np.array_equal(value, vars(other)[name]) for name, value in vars(self).items()
        )


@dataclass(frozen=True)
class Reply:
    """An action that has an assistant message, and what the model's server knows about it.

    Args:
        message: The assistant message, in the OpenAI chat shape.
        finish_reason: "stop" for a whole reply, and "length" for one that was cut off. "context_overflow"
            means that the prompt left no room for a reply. The harness is then told so, and compacts its
            history or ends the episode as `context_limit`.
        usage: The counts of tokens, if the policy knows them.
        tokens: The token ids, if a local policy sampled the reply.
        model: The name of the policy that gave it. `RecordEpisodes` reads it.
    """

    message: Message
    finish_reason: FinishReason = "stop"
    usage: Usage | None = None
    tokens: Tokens | None = None
    model: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Deferred:
    """A step of a solution that becomes a message when it is played, from what is on the screen by then."""

    step: object
    make: Callable[[], Message] = field(repr=False)


Action: TypeAlias = str | Mapping[str, Any] | Reply | Deferred
Policy: TypeAlias = Callable[[Observation], Action]


def call(name: str, /, **arguments: Any) -> Message:
    """Make an action that calls one tool. It is an assistant message in the OpenAI chat shape.

    Examples:
        >>> call("exec", command="ls")["tool_calls"][0]["function"]
        {'name': 'exec', 'arguments': '{"command": "ls"}'}
    """
    return {"role": "assistant", "content": None, "tool_calls": [tool_call(name, arguments)]}


def tool_call(name: str, arguments: str | Mapping[str, Any], id: str | None = None) -> ToolCall:
    """One entry of `tool_calls`. A string of arguments is kept as it is, valid JSON or not."""
    text = arguments if isinstance(arguments, str) else json.dumps(dict(arguments), ensure_ascii=False)
    # Only letters and digits, since OpenClaw strips the rest.
    id = id or f"call{secrets.token_hex(4)}"
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def text_of(message: Message) -> str:
    """The text of a message, whether its content is a string, a list of parts or None."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""


def common_length(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    """How many token ids two sequences share at their start."""
    size = min(len(a), len(b))
    differences = np.flatnonzero(a[:size] != b[:size])
    return int(differences[0]) if len(differences) else size


def estimate_tokens(value: object) -> int:
    """About how many tokens messages or tools take, for when no tokenizer is at hand."""
    text = json.dumps(value, ensure_ascii=False)
    text, images = re.subn(r"data:image/[^\"]*", "", text)
    return len(text) // _CHARACTERS_PER_TOKEN + images * _TOKENS_PER_IMAGE


def to_reply(action: object) -> Reply:
    """Any action as a `Reply` that shares nothing changeable with it."""
    if isinstance(action, Deferred):
        return Reply(action.make())
    try:
        if not isinstance(action, Reply):
            return Reply(_assistant_message(action))
        if action.finish_reason not in get_args(FinishReason):
            raise TypeError(f"its finish_reason is not one of {get_args(FinishReason)}")
        if not isinstance(action.usage, Usage | None) or not isinstance(action.tokens, Tokens | None):
            raise TypeError("its usage is not an hg.Usage, or its tokens are not an hg.Tokens")
        if action.usage and not all(isinstance(n, int | np.integer) for n in vars(action.usage).values()):
            raise TypeError("its usage does not count tokens in whole numbers")
        return replace(action, message=_assistant_message(action.message))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{reprlib.repr(action)} is not an action: {error}. "
            "Pass a str, hg.call(name, **arguments), an OpenAI assistant message or an hg.Reply."
        ) from None


def _assistant_message(action: object) -> Message:
    if isinstance(action, str):
        return {"role": "assistant", "content": action}
    fields = action.model_dump() if hasattr(action, "model_dump") else action
    if not isinstance(fields, Mapping):
        raise TypeError(f"it is of type {type(action).__name__}")
    if fields.get("role", "assistant") != "assistant":
        raise TypeError("its role is not 'assistant'")
    if "content" not in fields and "tool_calls" not in fields:
        raise TypeError("it has neither 'content' nor 'tool_calls'")
    message: Message = {"role": "assistant", "content": _content(fields.get("content"))}
    reasoning = fields.get("reasoning_content") or fields.get("reasoning")
    if reasoning and isinstance(reasoning, str):
        message["reasoning_content"] = reasoning
    calls = fields.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        raise TypeError("'tool_calls' is not a list")
    if calls:
        message["tool_calls"] = [_tool_call(entry) for entry in calls]
    return message


def _content(content: object) -> str | None:
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        return "\n".join(part["text"] for part in content)
    raise TypeError("'content' is not text")


def _tool_call(entry: object) -> ToolCall:
    match entry:
        case {"function": {"name": str(name), **function}, **rest} if isinstance(rest.get("id"), str | None):
            arguments = function.get("arguments", "{}")
            if not isinstance(arguments, str | Mapping):
                raise TypeError(f"the arguments of {name!r} are neither a JSON string nor a dict")
            return tool_call(name, arguments, rest.get("id"))  # type: ignore[arg-type]
    raise TypeError("a tool call must look like {'id': str, 'function': {'name': str, 'arguments': str}}")
