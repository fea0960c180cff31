"""The plain loop of our own harnesses: ask the model, run the tools that it calls, and ask again."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar

from harness_gym.envs.base.harness import ContextFullError, Harness, Session
from harness_gym.errors import UsageError, unknown, whole_number
from harness_gym.messages import FunctionCall, Message, Tool, estimate_tokens
from harness_gym.sandbox import Backend
from harness_gym.tasks import Task
from harness_gym.tasks.toolbox import full_name
from harness_gym.transcript import shorten
from harness_gym.wire.request import BadRequestError, Request, load_json

OwnTools = Callable[[str, dict[str, Any]], Awaitable[str | None]]
"""Runs one of the harness's tools. None means that the arguments do not fit."""


def tool(name: str, description: str, required: Sequence[str], **parameters: Mapping[str, Any]) -> Tool:
    schema = {"type": "object", "properties": parameters, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


class LoopHarness(Harness):
    tools: Sequence[Tool]
    defaults: ClassVar[Mapping[str, Any]]
    """The settings, among them `system_prompt` and `max_result_characters`."""
    rewrites_history: ClassVar[bool] = False
    """Whether `look` replaces earlier messages."""
    keeps_order = True

    def __init__(
        self, backend: Backend, profile: str, context_window: int, config: Mapping[str, Any]
    ) -> None:
        super().__init__(backend, profile, context_window, config)
        self.config = {**self.defaults, **{key: self._checked(key, value) for key, value in config.items()}}

    def _checked(self, key: str, value: Any) -> Any:
        if key not in self.defaults:
            raise unknown(f"{self.name} setting", key, self.defaults)
        kind = type(self.defaults[key])
        if kind is int:
            return whole_number(f"The setting {key}", value)
        if kind is float:
            if type(value) not in (int, float) or not 0 < value < 1e9:
                raise UsageError(f"The setting {key} must be a finite number of seconds above 0.")
            return float(value)
        if not isinstance(value, kind):
            raise UsageError(f"The setting {key} must be of type {kind.__name__}.")
        return value

    @functools.cached_property
    def _own_names(self) -> set[str]:
        return {tool["function"]["name"] for tool in self.tools}

    def tools_for(self, task: Task) -> Sequence[Tool]:
        return self.tools

    def tool_name(self, server: str, tool: str) -> str:
        return full_name(server, tool)

    def system_prompt(self, session: Session) -> str:
        return str(self.config["system_prompt"]).replace("{workdir}", session.sandbox.workdir)

    async def look(self, messages: list[Message]) -> bool:
        """Add what the model should see before its next reply. False ends the episode."""
        return True

    async def converse(self, session: Session, own_tools: OwnTools) -> None:
        if clash := {tool["function"]["name"] for tool in session.tools} & self._own_names:
            raise UsageError(f"{self.name} has a tool named {min(clash)!r} of its own. Rename the task's.")
        messages: list[Message] = [{"role": "system", "content": self.system_prompt(session)}]
        tools = [*self.tools_for(session.task), *session.tools]
        tokens, counted = estimate_tokens(tools), 0
        async for message in session.user_messages():
            messages.append({"role": "user", "content": message})
            if not await self.look(messages):
                return
            while True:
                reply = await session.ask(Request({"messages": list(messages), "tools": tools}))
                messages.append(reply.message)
                if "tool_calls" not in reply.message:
                    break
                for tool_call in reply.message["tool_calls"]:
                    result = await self._use_tool(session, own_tools, tool_call["function"])
                    messages.append({"role": "tool", "tool_call_id": tool_call["id"], "content": result})
                if not await self.look(messages):
                    return
                # A policy that reports its usage is held to the window by the env, without guessing.
                if reply.usage is None:
                    if self.rewrites_history:
                        tokens, counted = estimate_tokens(tools), 0
                    tokens, counted = tokens + estimate_tokens(messages[counted:]), len(messages)
                    if tokens > self.context_window:
                        raise ContextFullError

    def shorten(self, output: str) -> str:
        return shorten(output, self.config["max_result_characters"])

    async def _use_tool(self, session: Session, own_tools: OwnTools, function: FunctionCall) -> str:
        try:
            arguments = load_json(function["arguments"].encode(errors="replace"))
        except BadRequestError:
            return "Error: the arguments are not valid JSON."
        result = None
        if isinstance(arguments, dict) and function["name"] in self._own_names:
            result = await own_tools(function["name"], arguments)
        elif isinstance(arguments, dict):
            text, is_error, _ = await session.use_tool(function["name"], arguments)
            result = self.shorten(f"Error: {text}" if is_error else text)
        return "Error: the arguments do not fit the tool's parameters." if result is None else result
