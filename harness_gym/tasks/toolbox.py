"""A task's own tools: typed functions that run on the host, over state that is fresh for each episode."""

import functools
import inspect
import re
import threading
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from harness_gym.errors import InfraError, UsageError
from harness_gym.messages import Tool
from harness_gym.transcript import shorten

ToolFunction = Callable[..., Any]
Hook = Callable[[str], None]
"""Called with a tool's name just before it runs. What it raises becomes the tool's error."""

# Short enough for a harness's prefix to fit within the 64 characters that providers allow.
MAX_NAME = 50
_NAME = re.compile(rf"[A-Za-z][A-Za-z0-9_]{{0,{MAX_NAME - 1}}}")


class ToolResult(NamedTuple):
    text: str
    is_error: bool = False


Runner = Callable[[Mapping[str, Any]], ToolResult]


@dataclass(frozen=True)
class Signature:
    tool: Tool
    arguments: type[pydantic.BaseModel]
    takes_state: bool


class Toolbox:
    """One episode's tools. They run one at a time."""

    def __init__(self, functions: Sequence[ToolFunction], state: object, hooks: Sequence[Hook] = ()) -> None:
        self._runners: dict[str, Runner] = {}
        self._state, self._hooks = state, hooks
        self._running, self._closed = threading.Lock(), False
        self.tools: list[Tool] = []
        for function in functions:
            self.tools.append(signature(function).tool)
            self._runners[function.__name__] = functools.partial(self._run_function, function)

    def add(self, tool: Tool, run: Runner) -> None:
        """Offer a tool that checks its own arguments."""
        name = tool["function"]["name"]
        self.tools.append(tool)
        self._runners[name] = lambda arguments: self._guarded(name, lambda: run(arguments))

    def call(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        """Whatever goes wrong is a result for the policy to read, except an `InfraError`."""
        with self._running:
            if self._closed or name not in self._runners:
                return ToolResult(f"There is no tool {name!r}.", is_error=True)
            return self._runners[name](arguments)

    def close(self) -> None:
        """Refuse calls from now on."""
        self._closed = True

    def final_state(self) -> Any:
        """The state, once a call that is under way has returned."""
        with self._running:
            return self._state

    def _run_function(self, function: ToolFunction, arguments: Mapping[str, Any]) -> ToolResult:
        try:
            parsed = signature(function).arguments.model_validate(arguments)
        except pydantic.ValidationError as invalid:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in invalid.errors())
            return ToolResult(f"Invalid arguments. {shorten('; '.join(problems), 1000)}", is_error=True)
        keywords = {
            field.alias or key: getattr(parsed, key) for key, field in type(parsed).model_fields.items()
        }
        state = [self._state] * signature(function).takes_state
        return self._guarded(function.__name__, lambda: ToolResult(_as_text(function(*state, **keywords))))

    def _guarded(self, name: str, run: Callable[[], ToolResult]) -> ToolResult:
        try:
            for hook in self._hooks:
                hook(name)
            return run()
        except InfraError:
            raise
        except Exception as error:
            return ToolResult(f"{type(error).__name__}: {error}", is_error=True)


@functools.lru_cache(maxsize=4096)
def signature(function: ToolFunction) -> Signature:
    """A first parameter named `self` or `state` gets the episode's state. The others are the tool's."""
    name = getattr(function, "__name__", "")
    if not _NAME.fullmatch(name) or inspect.iscoroutinefunction(function):
        raise UsageError(
            f"{function!r} must be made with a plain `def`, and named with up to 50 letters, digits and _"
        )
    parameters = list(inspect.signature(function).parameters.values())
    takes_state = bool(parameters) and parameters[0].name in ("self", "state")
    if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters[takes_state:]):
        raise UsageError(f"the parameters of {name} must each have a name, without *args or **kwargs")
    try:
        types = typing.get_type_hints(function, include_extras=True)
        # By alias, since pydantic keeps some names, such as `json` and `copy`, for itself.
        fields: dict[str, Any] = {
            f"field_{p.name}": (
                types.get(p.name, Any),
                pydantic.Field(... if p.default is p.empty else p.default, alias=p.name),
            )
            for p in parameters[takes_state:]
        }
        arguments = pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)
        schema = arguments.model_json_schema(schema_generator=_WithoutTitles)
    except (NameError, pydantic.PydanticUserError) as error:
        raise UsageError(f"the parameters of {name} must be of types that JSON can carry ({error})") from None
    del schema["title"]
    description = inspect.getdoc(function) or ""
    tool: Tool = {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": schema},
    }
    return Signature(tool, arguments, takes_state)


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _as_text(value: object) -> str:
    if value is None:
        return "Done."
    return value if isinstance(value, str) else pydantic_core.to_json(value).decode()
