"""A reader for each syntax of tool calls. Each accepts and refuses what vLLM's parser for it does.

A reader takes a reply without its reasoning, and the request's tools. It returns the words beside the calls,
and the calls. `tests/engines/live_parsers.py` compares each with vLLM's.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from harness_gym.messages import Tool
from harness_gym.wire.argument_types import field, schema_of, typed

Read: TypeAlias = tuple[str, Sequence[tuple[str, str | Mapping[str, Any]]]]

_JSON = json.JSONDecoder()


def hermes(text: str, tools: Sequence[Tool]) -> Read:
    calls = _json_calls(re.findall(r"<tool_call>(.*?)(?:</tool_call>|\Z)", text, re.DOTALL))
    words = text.partition("<tool_call>")[0] if calls else text
    return words, [(name, _spelled(arguments)) for name, arguments in calls]


def granite4(text: str, tools: Sequence[Tool]) -> Read:
    """As `hermes`, but arguments may be a string of JSON, a call must be closed, and all words are kept."""
    parts = re.split(r"(</?tool_call>)", text)
    calls = _json_calls(parts[2::4])
    is_paired = parts[1::2] == ["<tool_call>", "</tool_call>"] * len(calls)
    if not is_paired or any(arguments is None for _, arguments in calls):
        return text, []
    return "".join(parts[::4]), [(name, a if isinstance(a, str) else _spelled(a)) for name, a in calls]


def _json_calls(bodies: Sequence[str]) -> list[tuple[str, Any]]:
    """If one call is malformed, none counts."""
    calls = []
    for body in bodies:
        try:
            match json.loads(body):
                case {"name": str(name), "arguments": arguments}:
                    calls.append((name, arguments))
                case _:
                    return []
        except ValueError:
            return []
    return calls


def _walk(
    text: str, moves: Mapping[str, Mapping[str, str]], *others: str
) -> tuple[str, str, list[list[str]]]:
    """Go from state to state at each mark. Returns all words, those before any call, and the calls.

    Text counts in the states "words", "name" and "body". A call is its name and its body. `others` are marks
    that move nothing, but hide the marks inside them. A state with a "+" also keeps the mark that led to it.
    """
    marks = sorted({*others, *(mark for state in moves.values() for mark in state)}, key=len, reverse=True)
    words: list[str] = []
    calls: list[tuple[list[str], list[str]]] = []
    state, first = "words", None
    for part in re.split(f"({'|'.join(map(re.escape, marks))})", text):
        if move := moves.get(state, {}).get(part):
            state, part = move.removesuffix("+"), part * move.endswith("+")
            first = len(words) if first is None and state != "words" else first
            calls += [([], [])] * (state == "name")
        if state == "words":
            words.append(part)
        elif state in ("name", "body"):
            calls[-1][state == "body"].append(part)
    return "".join(words), "".join(words[:first]), [["".join(parts) for parts in call] for call in calls]


def _named(
    walked: tuple[str, str, list[list[str]]],
    tools: Sequence[Tool],
    arguments: Callable[[str, str], Mapping[str, Any]],
    only_known: bool = False,
) -> Read:
    """A call without a name is dropped. So are the words after a call."""
    words, before, found = walked
    known = {tool["function"]["name"] for tool in tools if only_known}
    named = [(name.strip(), body) for name, body in found if name.strip()]
    calls = [
        (n, typed(n, _spelled(arguments(n, body)), tools)) for n, body in named if n in known or not known
    ]
    return before if calls else words, calls


_XML_OPENERS = {"<tool_call>": "before", "<function=": "name"}
_XML = {
    "words": _XML_OPENERS,
    "before": {"<function=": "name", "</tool_call>": "words"},
    "name": {**_XML_OPENERS, ">": "body", "</function>": "after", "</tool_call>": "words"},
    "body": {"<function=": "name", "</function>": "after"},
    "after": {**_XML_OPENERS, "</tool_call>": "words"},
}
_XML_START = r"<\s*parameter\s*="
_XML_PARAMETER = re.compile(
    rf"{_XML_START}\s*([^>]*)>(.*?)(?:<\s*/\s*parameter\s*>|(?={_XML_START}))", re.DOTALL
)


def qwen_xml(text: str, tools: Sequence[Tool]) -> Read:
    def arguments(name: str, body: str) -> dict[str, str]:
        return {
            key: value.removeprefix("\n").removesuffix("\n") for key, value in _XML_PARAMETER.findall(body)
        }

    return _named(_walk(text, _XML, "</parameter>", "<think>", "</think>"), tools, arguments)


_GLM = {
    "words": {"<tool_call>": "name"},
    "name": {"<arg_key>": "body+", "</tool_call>": "words"},
    "body": {"</tool_call>": "words"},
}
_GLM_PAIR = re.compile(r"(?>.*?<arg_key>(.*?)</arg_key>\s*<arg_value>)(.*?)</arg_value>", re.DOTALL)


def glm(text: str, tools: Sequence[Tool]) -> Read:
    """A call to a tool that the request lacks is dropped."""

    def arguments(name: str, body: str) -> dict[str, str]:
        return {pair[1].strip(): pair[2] for pair in iter(_GLM_PAIR.scanner(body).match, None)}  # type: ignore[attr-defined]

    return _named(_walk(text, _GLM), tools, arguments, only_known=True)


_GEMMA = {
    "words": {"<|tool_call>": "before", "<tool_call|>": "words"},
    "before": {"call:": "name", ":": "name", "<tool_call|>": "words"},
    "name": {"{": "body", "(": "body", "<tool_call|>": "words"},
    "body": {"<tool_call|>": "words"},
}
_QUOTE = '<|"|>'
_GEMMA_STRING = re.compile(r'<\|"\|>(.*?)(<\|"\|>|\Z)', re.DOTALL)
_GEMMA_GAP, _GEMMA_SPACE = re.compile(r"[ ,\n\t]*"), re.compile(r"[ \n\t]*")
_GEMMA_BARE = {False: re.compile(r"[^,\]]*"), True: re.compile(r"[^,\]}]*")}


def gemma(text: str, tools: Sequence[Tool]) -> Read:
    def arguments(name: str, body: str) -> dict[str, Any]:
        body = body.strip()
        is_closed = body.endswith("}") or (body.endswith(")") and body.count(")") > body.count("("))
        return dict(_gemma_items(body[:-1] if is_closed else body, keyed=True, is_cut=False))

    return _named(_walk(text, _GEMMA), tools, arguments)


def _gemma_items(text: str, keyed: bool, is_cut: bool) -> Iterator[tuple[str, Any]]:
    """The inside of an object or a list. A bare value, such as 7, stays text until a schema types it."""
    at, key = 0, ""
    while (at := _end(_GEMMA_GAP, text, at)) < len(text):
        if keyed:
            if (colon := text.find(":", at)) < 0:
                return
            key, at = text[at:colon].strip(), _end(_GEMMA_SPACE, text, colon + 1)
            if key.startswith(_QUOTE) and key.endswith(_QUOTE):
                key = key[len(_QUOTE) : -len(_QUOTE)]
        if at == len(text):
            yield from [(key, "")] * (not is_cut)
        elif string := _GEMMA_STRING.match(text, at):
            at = string.end()
            value = string[1]
            if keyed and is_cut and not string[2]:
                value = re.sub(r'<(\|("\|?)?)?\Z', "", value)
            yield key, value
        elif text[at] in "{[":
            end = _closer(text, at, _GEMMA_STRING)
            items = _gemma_items(text[at + 1 : end], text[at] == "{", end is None)
            yield key, dict(items) if text[at] == "{" else [item for _, item in items]
            at = len(text) if end is None else end + 1
        else:
            start, at = at, _end(_GEMMA_BARE[keyed], text, at)
            bare = text[start:at].strip()
            if at == start or (is_cut and (at == len(text) or bare.endswith("."))):
                return
            yield key, bare


_MISTRAL = {
    "words": {"[TOOL_CALLS]": "name"},
    "name": {"[ARGS]": "body", "{": "body+"},
    "body": {"[TOOL_CALLS]": "name"},
}


def mistral(text: str, tools: Sequence[Tool]) -> Read:
    """Malformed arguments are passed on, for the harness to refuse."""
    words, _, found = _walk(text, _MISTRAL)
    calls = []
    for name, body in ((name.strip(), body.strip()) for name, body in found if name or body):
        with contextlib.suppress(ValueError):
            body = body[: _JSON.raw_decode(body)[1]]
        calls.append((name, typed(name, body or "{}", tools)))
    return words, calls


_PYTHON_TAG = "<|python_tag|>"
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.?)*+"?', re.DOTALL)
_JSON_GAP = re.compile(r"[ \t\r\n]*")


def llama_json(text: str, tools: Sequence[Tool]) -> Read:
    """Objects with semicolons between them, which are the whole reply or follow a tag."""
    if text.startswith(("{", _PYTHON_TAG)) and not _is_only_calls(text.removeprefix(_PYTHON_TAG)):
        return text, []
    words: list[str] = []
    calls: list[tuple[str, str]] = []
    rest = _PYTHON_TAG + text if text.startswith("{") else text
    while rest:
        said, _, rest = rest.partition(_PYTHON_TAG)
        words += [said] * (not calls)
        while (rest := rest.lstrip(" \t\r\n")).startswith("{"):
            end = _closer(rest, 0, _JSON_STRING) or len(rest)
            calls += _llama_call(rest[: end + 1], tools)
            rest = rest[end + 1 :].lstrip(" \t\r\n")
            if not rest.startswith(";"):
                break
            rest = rest[1:]
        if rest.startswith(_PYTHON_TAG):  # Where a call should be, it is only text.
            words += [_PYTHON_TAG] * (not calls)
            rest = rest.removeprefix(_PYTHON_TAG)
    return "".join(words), calls


def _is_only_calls(text: str) -> bool:
    while text := text.lstrip():
        try:
            value, end = _JSON.raw_decode(text)
        except ValueError:
            return False
        if not (isinstance(value, dict) and "name" in value and value.keys() & {"arguments", "parameters"}):
            return False
        if (text := text[end:].lstrip())[:1] not in ("", ";"):
            return False
        if not (text := text[1:].lstrip()):
            return True
    return False


def _llama_call(text: str, tools: Sequence[Tool]) -> list[tuple[str, str]]:
    """The first "name" counts, even one among the arguments."""
    named = re.search(r'"name"\s*:\s*"([^"]*)"', text)
    if not (name := named[1].strip() if named else ""):
        return []
    depth, key, starts = 0, "", dict[str, int]()
    for token in re.finditer(rf"{_JSON_STRING.pattern}|[][{{}}:]", text, re.DOTALL):
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth == 1 and token[0][0] == '"':
            key = token[0]
        elif depth == 1 and token[0] == ":":
            starts.setdefault(key, _end(_JSON_GAP, text, token.end()))
    start = starts.get('"arguments"', starts.get('"parameters"', len(text)))
    if start == len(text):
        return [(name, "{}")]
    if text[start] == "{":
        return [
            (name, typed(name, text[start : (_closer(text, start, _JSON_STRING) or len(text)) + 1], tools))
        ]
    try:
        whole = json.loads(text)
        value = whole.get("arguments", whole.get("parameters"))
    except ValueError:
        value = text.strip()
    return [(name, typed(name, value if isinstance(value, str) else _spelled(value), tools))]


CALLS_BEGIN, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL_BEGIN, CALL_END, SEPARATOR = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"


def deepseek_v3(text: str, tools: Sequence[Tool]) -> Read:
    found = re.findall(rf"{CALL_BEGIN}(?>(.*){SEPARATOR})(.*+)\n```json\n((?s:.*?))\n```{CALL_END}", text)
    if CALLS_BEGIN not in text or {kind for kind, _, _ in found} != {"function"}:
        return text, []
    after = text.rpartition(CALLS_END)[2] if CALLS_END in text else ""
    return text.partition(CALLS_BEGIN)[0] + after, [(name, arguments) for _, name, arguments in found]


def deepseek_v31(text: str, tools: Sequence[Tool]) -> Read:
    calls = re.findall(rf"{CALL_BEGIN}(?>(.*?){SEPARATOR})((?s:.*?)){CALL_END}", text) * (CALLS_BEGIN in text)
    return text.partition(CALLS_BEGIN)[0], calls


class Dsml:
    """DeepSeek's markup, whose versions name the tags differently. The first of `blocks` is the right one."""

    def __init__(self, space: str, *blocks: str) -> None:
        tag = f"｜DSML｜{space}"
        self.blocks, invoke = tuple(f"<{tag}{block}>" for block in blocks), f'<{tag}invoke name="'
        self.opens = (*self.blocks, invoke)
        openers = dict.fromkeys(self.blocks, "before") | {invoke: "name"}
        self._moves = {
            "words": openers,
            "before": {invoke: "name"},
            "name": {'">': "body"},
            "body": {f"</{tag}invoke>": "before", f"</{tag}{blocks[0]}>": "before"},
        }
        start = rf"<{tag}parameter\s+name="
        head = rf'{start}"([^"]+)"(?:\s+string="([^"]*)")?\s*>'
        self._parameter = re.compile(rf"{head}(.*?)(?:</{tag}parameter>|(?={start}))", re.DOTALL)

    def __call__(self, text: str, tools: Sequence[Tool]) -> Read:
        def arguments(name: str, body: str) -> Mapping[str, Any]:
            found = self._parameter.findall(body)
            given = {key: value if is_text == "true" else _loaded(value) for key, is_text, value in found}
            return _unwrapped(given, field(schema_of(name, tools), "properties"))

        return _named(_walk(text, self._moves), tools, arguments)


def _unwrapped(arguments: dict[str, Any], properties: object) -> Mapping[str, Any]:
    """These models sometimes put all arguments inside one."""
    if isinstance(properties, Mapping) and properties and list(arguments) in (["arguments"], ["input"]):
        [(wrapper, inner)] = arguments.items()
        inner = _loaded(inner) if isinstance(inner, str) else inner
        if wrapper not in properties and isinstance(inner, dict) and inner.keys() <= properties.keys():
            return inner
    return arguments


def _closer(text: str, start: int, string: re.Pattern[str]) -> int | None:
    """Where the bracket at `start` is closed, outside any string."""
    opener, closer, depth = text[start], {"{": "}", "[": "]"}[text[start]], 0
    for token in re.compile(rf"{string.pattern}|[][{{}}]", re.DOTALL).finditer(text, start):
        if not (depth := depth + (token[0] == opener) - (token[0] == closer)):
            return token.start()
    return None


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _loaded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _spelled(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
