"""The tools that a model was offered."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from harness_gym.episodes.display.markup import count, fold, text
from harness_gym.messages import Tool


def offered(tools: Sequence[Tool], style: str) -> str:
    return fold(count(len(tools), "tool"), "".join(_tool(tool["function"]) for tool in tools), style)


def _tool(function: Mapping[str, Any]) -> str:
    lines = [text(function.get("description") or "(no description)")]
    match function.get("parameters"):
        case {"properties": dict(properties), **rest} if properties:
            required = listed if isinstance(listed := rest.pop("required", []), list) else []
            lines += ["", *(_parameter(name, each, name in required) for name, each in properties.items())]
            lines += [f"<i>{_json(rest)}</i>"] if rest.keys() - {"type", "additionalProperties"} else []
        case schema if schema:
            lines += ["", f"<i>{_json(schema)}</i>"]
    body = "\n".join(lines)
    return f'<div class="use"><div class="name">{text(function["name"])}</div><pre>{body}</pre></div>'


def _parameter(name: str, schema: Any, is_required: bool) -> str:
    rest = dict(schema) if isinstance(schema, dict) else {}
    kind, description = rest.pop("type", "any"), rest.pop("description", "")
    line = f"<b>{text(name)}</b> <i>{text(kind)}{', required' * is_required}</i> {text(description)}"
    return f"{line}\n  <i>{_json(rest)}</i>" if rest else line


def _json(value: object) -> str:
    return text(json.dumps(value, ensure_ascii=False, default=str))
