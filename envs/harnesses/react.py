"""ReAct-v0: the baseline harness, a plain loop over three tools."""

import asyncio
import posixpath
from collections.abc import Mapping
from typing import Any

from harness_gym.envs.env import HarnessEnv
from harness_gym.envs.harness import ContextFullError, Harness, Session
from harness_gym.errors import UsageError, unknown
from harness_gym.messages import FunctionCall, Message, Tool, call, estimate_tokens
from harness_gym.sandbox import Backend, Sandbox
from harness_gym.tasks import Read, Run, Write
from harness_gym.transcript import shorten
from harness_gym.wire.request import BadRequestError, Request, load_json

DEFAULTS = {
    "system_prompt": (
        "You work in a Linux sandbox, in the folder {workdir}. Use the tools to do the user's task. "
        "When it is done, reply without calling a tool."
    ),
    "command_timeout": 120,
    "max_result_characters": 16_000,
}


def _tool(name: str, description: str, *parameters: str) -> Tool:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    _tool("bash", "Run a command in a new shell, and return its output.", "command"),
    _tool("read", "Return the text of a file.", "path"),
    _tool("write", "Create or replace a file.", "path", "content"),
]
_OWN_NAMES = {tool["function"]["name"] for tool in TOOLS}


class ReAct(Harness):
    name = "ReAct"

    def __init__(
        self, backend: Backend, profile: str, context_window: int, config: Mapping[str, Any]
    ) -> None:
        super().__init__(backend, profile, context_window, config)
        for key, value in config.items():
            if key not in DEFAULTS:
                raise unknown("ReAct setting", key, DEFAULTS)
            if not isinstance(value, type(DEFAULTS[key])):
                raise UsageError(f"The setting {key} must be of type {type(DEFAULTS[key]).__name__}.")
        self.config = {**DEFAULTS, **config}

    @property
    def version(self) -> str:
        """It goes up when the prompt or the tools change."""
        return "1"

    async def run(self, session: Session) -> None:
        system_prompt = self.config["system_prompt"].replace("{workdir}", session.sandbox.workdir)
        messages: list[Message] = [{"role": "system", "content": system_prompt}]
        if clash := {tool["function"]["name"] for tool in session.tools} & _OWN_NAMES:
            raise UsageError(f"ReAct has a tool named {min(clash)!r} of its own. Rename the task's.")
        async for message in session.user_messages():
            messages.append({"role": "user", "content": message})
            await self._answer(session, messages)

    async def _answer(self, session: Session, messages: list[Message]) -> None:
        tools = [*TOOLS, *session.tools]
        while True:
            reply = await session.ask(Request({"messages": list(messages), "tools": tools}))
            messages.append(reply.message)
            if "tool_calls" not in reply.message:
                return
            for tool_call in reply.message["tool_calls"]:
                output = await self._use_tool(session, tool_call["function"])
                result = shorten(output, self.config["max_result_characters"])
                messages.append({"role": "tool", "tool_call_id": tool_call["id"], "content": result})
            # A policy that reports its usage is held to the window by the env, without guessing.
            if reply.usage is None and estimate_tokens([messages, tools]) > self.context_window:
                raise ContextFullError

    def tool_call_for(self, step: Run | Read | Write) -> Message:
        return call({Run: "bash", Read: "read", Write: "write"}[type(step)], **vars(step))

    async def _use_tool(self, session: Session, function: FunctionCall) -> str:
        sandbox = session.sandbox
        try:
            match function["name"], load_json(function["arguments"].encode(errors="replace")):
                case "bash", {"command": str(command)}:
                    return await self._bash(sandbox, command)
                case "read", {"path": str(path)}:
                    return (await sandbox.read(posixpath.join(sandbox.workdir, path))).decode(
                        errors="replace"
                    )
                case "write", {"path": str(path), "content": str(content)}:
                    await sandbox.write(posixpath.join(sandbox.workdir, path), content)
                    return f"Wrote {path}"
                case name, dict(arguments) if name not in _OWN_NAMES:
                    text, is_error = await session.use_tool(name, arguments)
                    return f"Error: {text}" if is_error else text
        except BadRequestError:
            return "Error: the arguments are not valid JSON."
        except OSError as error:
            return f"Error: {error.strerror}."
        return "Error: the arguments do not fit the tool's parameters."

    async def _bash(self, sandbox: Sandbox, command: str) -> str:
        output = bytearray()
        try:
            async with asyncio.timeout(self.config["command_timeout"]):
                argv = ["bash", "-c", f"exec 2>&1; {command}"]
                code = await sandbox.stream(argv, lambda _, data: output.extend(data))
            note = f"[exit code {code}]" if code else ""
        except TimeoutError:
            note = f"[killed after {self.config['command_timeout']} s]"
        return "\n".join(filter(None, [output.decode(errors="replace").rstrip("\n"), note])) or "[no output]"


class ReActEnv(HarnessEnv):
    harness_type = ReAct
