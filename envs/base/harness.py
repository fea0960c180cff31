"""What an env needs from a harness, and what it hands the harness for one episode."""

import asyncio
import json
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from harness_gym import background
from harness_gym.console import plain
from harness_gym.envs.base.clock import Clock
from harness_gym.envs.homes import Home, Loan
from harness_gym.episodes import Call
from harness_gym.errors import InfraError, UsageError, unknown
from harness_gym.messages import Action, CallKind, Tool, call
from harness_gym.proxy import Ask, AskServer
from harness_gym.sandbox import Backend, Sandbox
from harness_gym.sandbox.container import to_container
from harness_gym.sandbox.prewarm import Prewarmer, SandboxSpec
from harness_gym.sandbox.runtimes import Runtime
from harness_gym.sandbox.runtimes.packages import Packages
from harness_gym.tasks import Act, Answer, Read, Run, Step, Task, Use, Write
from harness_gym.tasks.mcp_servers import Endpoint, Program
from harness_gym.tasks.toolbox import OWN_SERVER, Card, ToolResult
from harness_gym.wire.request import Request

PROFILES = ("lean", "stock")
START_SECONDS = 300
_LOG_BYTES = 64 << 10

Waits: TypeAlias = Generator[Action, str, None]
"""Tool calls, each of which is sent its result."""


class HarnessExitError(Exception):
    """The harness ended without an answer."""


class ContextFullError(Exception):
    """The conversation no longer fits the context window."""


class Log:
    """The end of a program's output."""

    def __init__(self) -> None:
        self._tail = b""

    def write(self, fd: int, data: bytes) -> None:
        self._tail = (self._tail + data)[-_LOG_BYTES:]

    def __str__(self) -> str:
        return self._tail.decode(errors="replace")

    def explain(self, problem: str) -> str:
        ending = plain(str(self)[-2000:]).strip()
        return f"{problem} The end of its log:\n{ending}" if ending else problem


@dataclass(frozen=True)
class Session:
    """One episode, as its harness sees it. The task's tools are there by full name, and again by server."""

    sandbox: Sandbox
    task: Task
    instruction: str
    follow_up: Callable[[], Awaitable[str | None]] | None
    ask: Ask
    tools: Sequence[Tool]
    use_tool: Callable[[str, Mapping[str, Any]], Awaitable[ToolResult]]
    servers: Mapping[str, Card]
    ask_server: AskServer
    loan: Loan
    first_call: asyncio.Future[None]
    log: Log
    clock: Clock
    state: Any

    async def user_messages(self) -> AsyncIterator[str]:
        """The instruction, and then each follow-up. Take the next one when the harness has answered."""
        yield self.instruction
        while self.follow_up and (message := await self.follow_up()):
            yield message

    async def launch(self, program: Callable[[], Awaitable[None]], turn: asyncio.Lock | None = None) -> None:
        """Run a program that must call the model soon. It holds `turn` until it does."""
        async with AsyncExitStack() as at_end:
            async with turn if turn and not self.first_call.done() else nullcontext():
                running = asyncio.ensure_future(program())
                at_end.push_async_callback(background.cancel, running)
                either = [running, self.first_call]
                done, _ = await asyncio.wait(
                    either, timeout=START_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            if not done:
                raise InfraError(
                    self.log.explain(f"The harness did not call the model in {START_SECONDS} s.")
                )
            await running


class Harness(ABC):
    """A harness with its settings. Each env has one."""

    name: ClassVar[str]
    runtimes: ClassVar[Sequence[Runtime]] = ()
    """All that must be installed."""
    tool_prefix: ClassVar[str] = ""
    """What the harness puts before the name of a task's tool. `{server}` stands for its server's name."""
    tool_kinds: ClassVar[Mapping[str, str]] = {}
    """What each tool does, for a harness that the behaviour measures do not know."""
    min_context_window: ClassVar[int] = 1
    configurable: ClassVar[bool] = True
    config_has_order: ClassVar[bool] = False
    """Whether the order of the keys in `config` can change an episode."""
    registration: ClassVar[object] = None
    """What `register_harness` was given. Stored episodes are reused only while it is unchanged."""
    keeps_order: ClassVar[bool] = False
    """Whether it shows a command's two streams in the order that they were written in."""

    def __init__(
        self, backend: Backend, profile: str, context_window: int, config: Mapping[str, Any]
    ) -> None:
        if profile not in PROFILES:
            raise unknown("profile", profile, PROFILES)
        if not isinstance(config, Mapping):
            raise UsageError(f"config must be a dict of the harness's own settings, not {config!r}.")
        if config and not self.configurable:
            raise UsageError(f"{self.name} takes no config: give its settings to register_harness.")
        if context_window < self.min_context_window:
            raise UsageError(f"{self.name} needs a context_window of at least {self.min_context_window}.")
        try:
            self.config: dict[str, Any] = json.loads(json.dumps(dict(config)))
        except (TypeError, ValueError) as error:
            raise UsageError(f"config must hold only what JSON can: {error}") from None
        self.backend, self.profile, self.context_window = backend, profile, context_window
        self.sandboxes = Prewarmer(backend)
        self.home: Home | None = None
        self.is_scripted = False
        """Whether a solution plays. Limits that no call of it could raise are then lifted."""
        self._needed_servers: list[str] = []

    def adopt(self, folder: str | os.PathLike[str], left_out: Sequence[str]) -> None:
        """Become the user's own agent. Its name and digest take the place of the profile."""
        self.home = home = self.read_home(folder)
        for name in (name for name in left_out if name not in home.servers):
            raise unknown("MCP server of this home", name, home.servers)
        self._needed_servers = [name for name in home.servers if name not in left_out]
        self.profile = f"{home.name}@{home.digest[:6]}"

    def read_home(self, folder: str | os.PathLike[str]) -> Home:
        raise UsageError(f"{self.name} takes no home. The bundled programs, such as OpenClaw and Codex, do.")

    def require_servers_of(self, task: Task) -> None:
        for name in (name for name in self._needed_servers if name not in {*task.mcp, *task.servers}):
            others = f" (it has {', '.join(task.mcp)})" if task.mcp else ""
            raise UsageError(
                f"The home names the MCP server {name!r}, which task {task.id!r} does not supply{others}. An "
                "exploring policy must not reach the real one, so give the task a stand-in: "
                f"hg.Task(mcp={{{name!r}: a command, a URL or a list of functions}}). Or leave it out with "
                f"mcp={{{name!r}: None}}, in the task or in gym.make; in a command, with --no-mcp {name}."
            )

    def configured_servers(self) -> Mapping[str, Endpoint | Program]:
        """The MCP servers that `config` tells the harness to start or to call."""
        return {}

    @property
    @abstractmethod
    def version(self) -> str:
        """Recorded in each episode. Stored episodes of another version are not reused."""

    @property
    def mounted(self) -> Sequence[Runtime]:
        """The runtimes that each episode's sandbox needs."""
        return self.runtimes

    @property
    def compacts(self) -> bool:
        """Whether it is worth telling the harness that its context is full."""
        return False

    def sandbox_spec(self, task: Task) -> SandboxSpec:
        # Without a warm-up, the sandbox would suit another env as well.
        warm_up = None if type(self).warm_up is Harness.warm_up else self.warm_up
        container = to_container(task.image) if task.image else None
        mounted, packages = tuple(self.mounted), Packages.of(task.packages) if task.packages else None
        return SandboxSpec(self.backend, container, task.workdir, task.network, mounted, warm_up, packages)

    async def warm_up(self, sandbox: Sandbox) -> None:  # noqa: B027
        """Start in a new sandbox what every episode needs. It may run while an earlier episode does."""

    @abstractmethod
    async def run(self, session: Session) -> None:
        """Return after the last answer. Cancelling must stop it, and the commands that it runs.

        Raises `HarnessExitError`, `ContextFullError`, or `InfraError` on evidence from outside the sandbox.
        """

    def kind_of(self, request: Request, earlier: Sequence[Call]) -> CallKind | None:
        """Whether a call is the agent's turn, "main", or else "compaction", "subagent" or "auxiliary".

        None leaves it to the env, which goes by the tools that the call offers. The calls of the policy's own
        commands never come here.

        Args:
            request: It has an `observation`, the HTTP `headers`, and the `model` that was asked for.
            earlier: The episode's steps so far. After the first main call, only the end of a request is kept.
        """
        return None

    def reply_to(self, request: Request) -> str | None:
        """The text that answers a side call in place of the policy, or None to make the call a step."""
        return None

    @abstractmethod
    def tool_call_for(self, step: Run | Read | Write) -> Action:
        """The action that plays a step of a solution with this harness's tools."""

    def solution_call_for(self, step: Run, task: Task, seconds: float) -> Action:
        """Likewise, with what a command of this task needs, such as a timeout of `seconds`."""
        return self.tool_call_for(step)

    def wait_for_command(self, result: str, seconds: float) -> Waits:
        """The calls that wait for a command, if its `result` says that it runs on. It may take `seconds`."""
        yield from ()

    def action_for(self, step: Step) -> Action:
        if isinstance(step, Act):
            raise UsageError(f"{self.name} has no screen to play {step!r} on. Use Browser-v0 or Desktop-v0.")
        if isinstance(step, Use):
            return self.task_tool_call(OWN_SERVER, step.tool, step.arguments)
        return step.text if isinstance(step, Answer) else self.tool_call_for(step)

    def task_tool_call(self, server: str, tool: str, arguments: Mapping[str, Any]) -> Action:
        return call(self.tool_name(server, tool), **arguments)

    def search_for(self, server: str, tool: str) -> Action | None:
        """The call that must find a task's tool in an earlier turn, where the harness hides it until then."""
        return None

    def tool_name(self, server: str, tool: str) -> str:
        return self.tool_prefix.replace("{server}", server) + tool

    async def close(self) -> None:  # noqa: B027
        """Release what outlasts an episode."""
