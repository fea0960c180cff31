"""A task: what the agent is asked, what it starts with, and how it is graded."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, ClassVar, Self, TypeAlias
from wsgiref.types import WSGIApplication

from harness_gym.errors import UsageError
from harness_gym.sandbox import Container, Sandbox
from harness_gym.sandbox.container import describe, to_container
from harness_gym.sandbox.network import Network, Rules, in_order
from harness_gym.sandbox.runtimes.packages import problem_with_packages
from harness_gym.tasks.end import End
from harness_gym.tasks.mcp_servers import Endpoint, Program, Server, Source, to_server
from harness_gym.tasks.page import Page
from harness_gym.tasks.replay import Start
from harness_gym.tasks.snapshot import Snapshot, check_files, snapshot
from harness_gym.tasks.solution import Answer, LazySolution, Step, Use
from harness_gym.tasks.toolbox import OWN_SERVER, Toolbox, ToolFunction, signature
from harness_gym.verdict import Verdict

Verify: TypeAlias = Callable[[End], bool | float | Mapping[str, bool] | Verdict]

MAX_SCREEN_SIDE = 4096


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """One piece of work for an agent.

    Args:
        id: Unique among the tasks of an env.
        instruction: The user's message to the harness.
        follow_ups: The user's further messages, one after each answer. Or a function of the `End` so far and
            the count of follow-ups sent, which returns the next message or None.
        verify: Called with the `End` of the episode, after the harness has stopped.
        verify_time_limit: Seconds that `verify` may take before the episode fails.
        time_limit: Seconds that the harness and its tools may take, unless the env was given a limit.
        max_steps: Model calls that an episode may take, unless the env was given a limit.
        files: Contents by path, relative to `workdir`. Or a folder or a repository, which is read at once.
        packages: Requirements from PyPI, or from conda-forge as in "conda-forge::ripgrep". They are installed
            once, and are read-only in the sandbox.
        setup: A bash command that runs after the files are written and before the harness starts.
        image: The name of a container image, or the path of a Dockerfile or of its folder.
        workdir: Where the agent works. By default the image's, or else /workspace.
        network: True for the public internet, or a list of the only hosts that the sandbox may reach.
        state: Makes the state of the task's tools, anew for each episode. It may be a context manager.
        tools: Typed functions that the agent can call. They run in this process.
        mcp: MCP servers by name: each a command, a URL, a list of functions, or None to leave out a home's.
        screen: The width and height of the screen in a GUI env, unless the env was given a size.
        page: What Browser-v0 opens: an address, a path in `site` or else in `workdir`, or an `hg.Page`.
        site: Makes a WSGI application from the state. Browser-v0 shows it at http://site.localhost.
        solution: Steps that solve the task. An `Answer` is added if the last step is none.
        metadata: Anything else. Episodes keep it, and reports sort by it. The reward wrappers read "family".
    """

    id: str
    instruction: str
    follow_ups: Sequence[str] | Callable[[End, int], str | None] = field(default=(), repr=False)
    verify: Verify = field(repr=False)
    verify_time_limit: float = field(default=300, repr=False)
    time_limit: float | None = field(default=None, repr=False)
    max_steps: int | None = field(default=None, repr=False)
    files: Mapping[str, str | bytes] | str | os.PathLike[str] = field(default_factory=dict, repr=False)
    packages: Sequence[str] = field(default=(), repr=False)
    setup: str | None = field(default=None, repr=False)
    image: str | os.PathLike[str] | Container | None = field(default=None, repr=False)
    workdir: str | None = field(default=None, repr=False)
    network: Network = field(default=False, repr=False)
    state: Callable[[], Any] | None = field(default=None, repr=False)
    tools: Sequence[ToolFunction] = field(default=(), repr=False)
    mcp: Mapping[str, Source] = field(default_factory=dict, repr=False)
    screen: tuple[int, int] | None = field(default=None, repr=False)
    page: str | Page | None = field(default=None, repr=False)
    site: Callable[[Any], WSGIApplication] | None = field(default=None, repr=False)
    solution: Sequence[Step] | None = field(default=None, repr=False)
    _start: Start | None = field(default=None, repr=False)  # Set by `hg.fork` and `hg.from_failures`.
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)

    starts_afresh: ClassVar[bool] = False
    """Whether each follow-up begins a new conversation."""

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise UsageError(f"Task {self.id!r}: {problem}.")
        object.__setattr__(self, "files", self.contents)  # So that a copy of the task has the same.
        if isinstance(self.network, Sequence):
            object.__setattr__(self, "network", in_order(self.network))
        steps = self.solution
        if isinstance(steps, list | tuple) and not (steps and isinstance(steps[-1], Answer)):
            object.__setattr__(self, "solution", [*steps, Answer()])

    def __deepcopy__(self, memo: object) -> Self:
        # Gymnasium deep-copies the arguments of `make`, and a verifier may hold what cannot be copied.
        return self

    @cached_property
    def contents(self) -> Mapping[str, str | bytes]:
        """Its `files`, with a folder read."""
        return self.files if isinstance(self.files, Mapping) else snapshot(self.files)

    @cached_property
    def servers(self) -> dict[str, Server]:
        """Those of `mcp`, and its `tools` as one more. Relative paths are found when the task is made."""
        servers = {name: to_server(name, source) for name, source in self.mcp.items()}
        own = {OWN_SERVER: self.tools} if self.tools else {}
        return own | {name: server for name, server in servers.items() if server is not None}

    def locate(self, tool: str) -> tuple[str, str]:
        """The server and the tool that an `hg.Use` means, before any server has listed its tools."""
        known = [name for name, tools in self._functions.items() if tool in (f.__name__ for f in tools)]
        server, _, bare = tool.partition("__")
        if not known and bare and server in self.servers:
            return server, bare
        possible = known or [name for name in self.servers if name not in self._functions]
        if len(possible) > 1 and OWN_SERVER not in possible:
            raise UsageError(f"its solution must say whose tool {tool!r} is, as in '{possible[0]}__{tool}'")
        return next(iter(possible), OWN_SERVER), tool

    def staged(self, sandbox: Sandbox, toolbox: Toolbox) -> AbstractAsyncContextManager[None]:
        """For a format's tasks: entered after `setup`, and left when the harness has stopped."""
        return nullcontext()

    def fingerprint(self) -> tuple[object, ...]:
        """For a format's tasks: what else tells this one from another."""
        return ()

    @property
    def _functions(self) -> dict[str, Sequence[ToolFunction]]:
        return {name: tools for name, tools in self.servers.items() if isinstance(tools, Sequence)}

    @property
    def _given_steps(self) -> Sequence[Step]:
        return () if self.solution is None or isinstance(self.solution, LazySolution) else self.solution

    def _problem(self) -> str | None:
        if not _are_texts([self.id, self.instruction]):
            return "id and instruction must be strings that are not empty"
        if not callable(self.follow_ups) and not _are_texts(self.follow_ups):
            return "follow_ups must be a list of strings that are not empty, or a function"
        if not _takes_an_end(self.verify):
            return "verify must be a function of the episode's end, such as lambda end: end.exists('out.txt')"
        if not _is_duration(self.verify_time_limit):
            return "verify_time_limit must be a finite number of seconds above 0"
        if self.time_limit is not None and not _is_duration(self.time_limit):
            return "time_limit must be a finite number of seconds above 0"
        if self.max_steps is not None and not (type(self.max_steps) is int and self.max_steps > 0):
            return "max_steps must be a whole number above 0"
        if not isinstance(self.setup, str | None):
            return "setup must be a shell command"
        if not isinstance(self.image, os.PathLike | Container | None) and not _are_texts([self.image]):
            return "image must be the name of an image, or the path of a Dockerfile or of its folder"
        if self.workdir is not None and not _is_workdir(self.workdir, may_be_root=bool(self.image)):
            return f"workdir must be an absolute path below /, not {self.workdir!r}"
        if not _are_texts(self.network) and self.network not in (True, False):
            return f"network must be True, False or a list of hosts, not {self.network!r}"
        try:
            Rules(self.network)
        except ValueError as error:
            return f"in network, {error}"
        if not isinstance(self.metadata, Mapping):
            return "metadata must be a dict"
        if not isinstance(self.files, Mapping | str | os.PathLike):
            return "files must be a folder, or a dict from path to contents"
        try:
            check_files(self.contents)
        except UsageError as error:
            return f"in files, {str(error).rstrip('.')}"
        steps = self._given_steps
        if not isinstance(steps, list | tuple) or not all(isinstance(step, Step) for step in steps):
            return "solution must be a list of hg.Run, hg.Read, hg.Write, hg.Use, hg.Act and hg.Answer steps"
        return problem_with_packages(self.packages) or self._problem_with_gui() or self._problem_with_tools()

    def _problem_with_gui(self) -> str | None:
        if self.screen is not None and not _is_size(self.screen):
            return f"screen must be a tuple of width and height, each from 1 to {MAX_SCREEN_SIDE}"
        if not isinstance(self.page, Page | None) and not _are_texts([self.page]):
            return "page must be an address, a path or an hg.Page"
        if self.site is not None and not callable(self.site):
            return "site must be a function from the task's state to a WSGI application"
        if isinstance(self.page, Page) and self.page.preload and (self.state or not self.site):
            return "page must be in a site, and the task without state, for it to preload"
        return None

    def _problem_with_tools(self) -> str | None:
        if self.state is not None and not callable(self.state):
            return (
                "state must be a function or class that makes the state, such as state=lambda: Inbox(mails)"
            )
        if not isinstance(self.tools, list | tuple):
            return "tools must be a list of functions"
        if not isinstance(self.mcp, Mapping):
            return "mcp must be a dict from each server's name to its command, its URL or its functions"
        if self.tools and OWN_SERVER in self.mcp:
            return f"its tools are the server {OWN_SERVER!r}, so choose another name in mcp"
        try:
            servers = self._functions
        except ValueError as error:
            return f"in mcp, {error}"
        problems = (self._problem_with_functions(functions) for functions in servers.values())
        return next(filter(None, problems), None) or self._problem_with_uses()

    def _problem_with_functions(self, tools: Sequence[ToolFunction]) -> str | None:
        try:
            signatures = [signature(tool) for tool in tools]
        except (UsageError, TypeError) as error:
            return f"in tools, {error}"
        if any(inspect.ismethod(tool) and not isinstance(tool.__self__, type) for tool in tools):
            return "tools must not be bound to an object, which episodes would share: pass Class.method"
        if self.state is None and any(found.takes_state for found in signatures):
            return "tools that take the state need state, a function or class that makes it"
        if len({tool.__name__ for tool in tools}) < len(tools):
            return "tools must each have a name of their own"
        return None

    def _problem_with_uses(self) -> str | None:
        for step in (step for step in self._given_steps if isinstance(step, Use)):
            try:
                server, tool = self.locate(step.tool)
            except UsageError as error:
                return str(error)
            tools = self.servers.get(server, ())
            if isinstance(tools, Sequence) and tool not in (function.__name__ for function in tools):
                return f"its solution uses {step.tool!r}, which is not among its tools"
        return None


def _takes_an_end(verify: Any) -> bool:
    try:
        inspect.signature(verify).bind(None)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def _is_duration(seconds: object) -> bool:
    return isinstance(seconds, int | float) and 0 < seconds < 1e9


def _is_workdir(text: object, may_be_root: bool) -> bool:
    path = PurePosixPath(text if isinstance(text, str) else "")
    return path.is_absolute() and ".." not in path.parts and (may_be_root or bool(path.name))


def _is_size(size: object) -> bool:
    is_pair = isinstance(size, tuple) and len(size) == 2
    return is_pair and all(isinstance(side, int) and 0 < side <= MAX_SCREEN_SIDE for side in size)  # type: ignore[attr-defined]


def _are_texts(values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(v, str) and v.strip() for v in values)


def task_hash(task: Task) -> str:
    """A digest of what the agent is given, which tells whether a stored episode is of this task.

    It is stored, so it must never change. Functions are left out: their bytecode differs between Python
    versions, and their source shows neither what they close over nor what they call.
    """
    tools = [json.dumps(signature(tool).tool, sort_keys=True) for tool in task.tools]
    files = _as_texts(task.contents)
    seconds, page = task.time_limit and float(task.time_limit), task.page and _not_at_default(task.page)
    follow_ups = () if callable(task.follow_ups) else task.follow_ups
    place = task.image and describe(to_container(task.image)), task.workdir, task.network
    given = task.instruction, files, task.setup, *place
    more = *tools, *follow_ups, *filter(None, [seconds, task.screen, page]), *task.fingerprint()
    more += tuple(_described(name, task.servers[name]) for name in sorted(task.servers) if name in task.mcp)
    more += tuple(("package", each) for each in sorted(set(task.packages)))
    start = [task._start.digest()] if task._start else []
    return hashlib.sha256(ascii((*given, *more, *start)).encode()).hexdigest()[:16]


def _described(name: str, server: Server) -> list[str]:
    """Not by its URL, whose port may differ from run to run."""
    if isinstance(server, Endpoint | Program):
        return [name, *(server.fingerprint() if isinstance(server, Program) else ())]
    return [name, *(json.dumps(signature(tool).tool, sort_keys=True) for tool in server)]


def _as_texts(files: Mapping[str, str | bytes]) -> object:
    if isinstance(files, Snapshot):
        return files.digest
    return sorted(
        (p, c if isinstance(c, str) else c.decode(errors="surrogateescape")) for p, c in files.items()
    )


def _not_at_default(page: str | Page) -> dict[str, object]:
    """So that a new field changes no hash."""
    page = Page(page) if isinstance(page, str) else page
    return {f.name: value for f in fields(page) if (value := getattr(page, f.name)) != f.default}
