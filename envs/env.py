"""A harness turned inside out: one `step` is one of its model calls."""

import copy
import hashlib
import json
import math
import numbers
import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeAlias

import gymnasium as gym

from harness_gym import background
from harness_gym.console import plain
from harness_gym.envs.base.copies import copy_json, copy_messages
from harness_gym.envs.base.harness import Harness
from harness_gym.envs.ending import Ending, result_info
from harness_gym.envs.history import History
from harness_gym.envs.runner import EpisodeRunner, PendingCall, Resources
from harness_gym.envs.script import Script
from harness_gym.envs.stats import Activity
from harness_gym.episodes.analysis.endings import after_cut_off
from harness_gym.episodes.conversation import conversation_of
from harness_gym.errors import InfraError, UsageError, unknown
from harness_gym.messages import Action, Message, Observation, Reply, to_reply
from harness_gym.sandbox import Backend, to_backend
from harness_gym.spaces import ActionSpace, ObservationSpace
from harness_gym.tasks import End, Task, TaskSource, load_tasks
from harness_gym.tasks.grade import Extra, Grade
from harness_gym.tasks.replay import HOW_TO_IGNORE, Replay, ReplayError, Start
from harness_gym.tasks.toolbox import Hook
from harness_gym.transcript import transcript
from harness_gym.wire.request import Request

_MAX_OVERFLOWS = 3
"""How often in a row a harness that compacts is told that its context is full."""

StepResult: TypeAlias = tuple[Observation, float, bool, bool, dict[str, Any]]


class HarnessEnv(gym.Env[Observation, Action]):
    """A harness as a Gymnasium env. An observation is its request to the model, and an action the reply.

    Args:
        tasks: Anything that `hg.load_tasks` takes. `reset` draws one at random.
        sandbox: "auto", "local", "docker", "kubernetes", settings such as an `hg.LocalSandbox`, or an
            `hg.CustomSandbox`: as an object, as "module:name", or by the name of its entry point.
        max_steps: Model calls in an episode. By default the task's, or else 50, or more for a long solution.
        time_limit: Seconds that the harness and its tools may take in an episode. The policy's time is free.
            By default the task's, or else 600.
        profile: "lean", the default, trims the harness through its settings; "stock" leaves it as it comes.
        home: In place of a profile, the harness's own folder: its config, instruction files and skills.
        mcp: The home's MCP servers to leave out, as {NAME: None}. Tasks supply the others.
        context_window: In tokens.
        config: The harness's own settings, laid over ours.
        render_mode: "ansi" makes `render` return the conversation; "human" prints it as it goes.
    """

    metadata = {"render_modes": ["ansi", "human"], "render_fps": 1}  # noqa: RUF012
    harness_type: ClassVar[type[Harness]]
    default_max_steps: ClassVar[int] = 50
    default_time_limit: ClassVar[float] = 600

    def __init__(
        self,
        *,
        tasks: TaskSource = "files",
        sandbox: str | Backend = "auto",
        max_steps: int | None = None,
        time_limit: float | None = None,
        profile: str | None = None,
        home: str | os.PathLike[str] | None = None,
        mcp: Mapping[str, None] | None = None,
        context_window: int = 128_000,
        config: Mapping[str, Any] | None = None,
        render_mode: str | None = None,
        **_mistyped: object,
    ) -> None:
        for name in _mistyped:
            raise unknown("argument", name, HarnessEnv.__init__.__kwdefaults__ or ())
        self._tasks_set_max_steps, self._tasks_set_time_limit = max_steps is None, time_limit is None
        max_steps = self.default_max_steps if max_steps is None else max_steps
        time_limit = self.default_time_limit if time_limit is None else time_limit
        _check_positive(max_steps=max_steps, time_limit=time_limit, context_window=context_window)
        if context_window % 1:
            raise UsageError(f"context_window must be a whole number, not {context_window!r}.")
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise unknown("render_mode", render_mode, self.metadata["render_modes"])
        if home is not None and profile is not None:
            raise UsageError("A home takes the place of a profile, so pass only one of them.")
        if mcp and (home is None or not isinstance(mcp, Mapping) or any(mcp.values())):
            raise UsageError("An env's mcp only leaves out a home's servers. Supply one as hg.Task(mcp=...).")
        self.tasks: list[Task] = load_tasks(tasks)
        """All tasks of the env."""
        """The tasks that `reset` draws from."""
        self.max_steps, self.time_limit, self.render_mode = max_steps, time_limit, render_mode
        self.observation_space, self.action_space = ObservationSpace(), ActionSpace()
        profile = "lean" if profile is None else profile
        self.harness = self.harness_type(to_backend(sandbox), profile, int(context_window), config or {})
        if home is not None:
            self.harness.adopt(home, list(mcp or ()))
        self.harness.backend.prepare(self.harness.runtimes)

        self.activity = Activity()
        self.next_task: Task | None = None
        """A hint for `reset`: the task of the episode after the one that it starts."""
        self.tool_hooks: list[Hook] = []
        self.extra_verifiers: list[Extra] = []
        self._runner: EpisodeRunner | None = None
        self._pending: PendingCall | None = None
        self._request: Request | None = None
        self._messages: list[Message] = []
        self.history = History()
        self._ending: tuple[Ending, Grade] | None = None
        self._resources = Resources(self.harness)
        weakref.finalize(self, self._resources.release_soon).atexit = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode in a fresh sandbox. `options={"task": id or Task}` chooses its task.

        With `"solution": True` among them, ZeroClaw and ReAct lift limits that would cut a solution short.
        """
        super().reset(seed=seed)
        task = self._choose_task(options or {})
        if task._start and not self.can_start(task):
            raise UsageError(
                f"Task {task.id!r} replays an episode of {task._start.harness} in the {task._start.profile} "
                "profile. Play it in such an env."
            )
        self.harness.require_servers_of(task)
        self._pending, self._request, self._messages, self._ending = None, None, [], None
        self._steps = self._overflows = 0
        background.run(self._resources.end_episode())
        next_task = self._guess_next_task(task, was_drawn=(options or {}).get("task") is None)
        self.harness.is_scripted = bool((options or {}).get("solution"))
        hooks: list[Hook] = []  # Filled after a replay, which they must not disturb.
        self._runner = self._resources.runner = EpisodeRunner(self.harness, task, next_task, hooks)
        self.history = self._runner.history
        self.activity.enter("reset")
        with self.activity.ending_on_error():
            call = self._runner.first_call()
        if isinstance(call, InfraError):
            self.activity.end(valid=False)
            raise call
        first = self._offer(call)
        if task._start and task._start.moves:
            first = self._replay(task._start)
        hooks += self.tool_hooks
        return first

    def step(self, action: Action) -> StepResult:
        """Send the model's reply to the harness, and return its next request.

        When the episode ends, the verifier runs. The reward is then 1 for a success, and otherwise it is 0.
        An episode that an outside fault has made invalid is truncated, and every other one is terminated.
        """
        if self._pending is None:
            raise gym.error.ResetNeeded("No episode is waiting for a reply: call reset() to start one.")
        reply = to_reply(action)
        pending, self._pending = self._pending, None
        self.activity.enter("harness")
        self._steps += 1
        if self._is_too_long(reply):
            reply = replace(reply, finish_reason="context_overflow")
        self._overflows = self._overflows + 1 if reply.finish_reason == "context_overflow" else 0
        if pending.request.context_full or self._overflows > _MAX_OVERFLOWS * self.harness.compacts:
            return self._end(Ending("context_limit"))
        if not self._overflows:
            self._print([reply.message])
            self.history.replied(reply)
            if pending.request is self._request:
                self._messages = [*self._messages, reply.message]
        pending.answer(reply)

        with self.activity.ending_on_error():
            event = self._started.next_call(
                self._time_limit_of(self.task), lambda: self.end, is_full=self._overflows > 0
            )
        if isinstance(event, Ending):
            if event.outcome == "harness_exit" and reply.finish_reason == "length":
                event = replace(event, error=after_cut_off(self.harness.name, event.error))
            gave_up = self._overflows and event.outcome in ("finished", "harness_exit")
            return self._end(Ending("context_limit") if gave_up else event)
        if event.request.context_full:
            return self._end(Ending("context_limit"))
        if self._steps >= self.max_steps_of(self.task):
            return self._end(Ending("step_limit"))
        observation, info = self._offer(event)
        return observation, 0.0, False, False, info

    def finish(self) -> StepResult:
        """End and score the episode now, as `step_limit`. Call it when a wrapper has truncated one."""
        if self._request is None:
            raise gym.error.ResetNeeded("There is no episode to finish: call reset() to start one.")
        return self._last_step() if self._ending else self._end(Ending("step_limit"))

    def solution(self, task: Task | None = None) -> list[Action]:
        """The actions that solve a task in this harness; by default, the task of this episode.

        A `for` loop that plays them also gets the waits for slow commands, and the replies to side calls.
        """
        task = task or self.task
        return Script(
            self.harness, task, self._time_limit_of(task), lambda: self._messages, lambda: self.history
        )

    def max_steps_of(self, task: Task) -> int:
        """By default a policy has at least twice the steps that the solution takes."""
        if not self._tasks_set_max_steps:
            return self.max_steps
        return task.max_steps or self.max_steps * max(
            math.ceil(2 * len(task._given_steps) / self.max_steps), 1
        )

    def can_start(self, task: Task) -> bool:
        """Recorded replies call the tools of the harness and profile that they were given in."""
        own = self.harness.name, self.harness.profile
        return not task._start or (task._start.harness, task._start.profile) == own

    @property
    def task(self) -> Task:
        """The task of this episode."""
        return self._started.task

    @property
    def end(self) -> End:
        """What the verifier sees. It works until the next `reset`."""
        started = self._started
        assert started.sandbox
        return End(started.sandbox, started.toolbox, self.conversation(), started.beginning)

    @property
    def user_message(self) -> str | None:
        """The instruction or follow-up that led to the latest request."""
        return self.history.calls[-1].user_message

    def conversation(self, with_side_calls: bool = False) -> list[Message]:
        return copy_messages(conversation_of(self.history.calls, with_side_calls))

    @property
    def settings(self) -> dict[str, float | str | None]:
        """What shapes an episode besides its task. `config` is a digest, since it may hold keys."""
        config = json.dumps(dict(self.harness.config), sort_keys=not self.harness.config_has_order)
        return {
            "max_steps": int(self.max_steps) if math.isfinite(self.max_steps) else None,
            "time_limit": float(self.time_limit) if math.isfinite(self.time_limit) else None,
            "context_window": self.harness.context_window,
            "config": hashlib.sha256(config.encode()).hexdigest()[:16],
            **({"home": self.harness.home.digest} if self.harness.home else {}),
        }

    @property
    def logs(self) -> dict[str, str]:
        logs = {"harness": str(self._runner.log) if self._runner else ""}
        logs["verifier"] = self._ending[1].log if self._ending else ""
        return {name: text for name, text in logs.items() if text}

    @property
    def task_tools(self) -> dict[str, list[str]]:
        """The task's tools, each with the errors that it has given in this episode."""
        if not (runner := self._runner):
            return {}
        names = (tool["function"]["name"] for tool in runner.toolbox.tools)
        return {name: sorted(runner.tool_errors[name]) for name in names}

    def render(self) -> Any:
        return transcript(self.conversation()) if self.render_mode == "ansi" else None

    def abandon(self) -> None:
        """Give up the episode and its sandbox. Unlike the other methods, this one is for any thread."""
        if runner := self._runner:
            self._pending = None
            background.run(runner.abandon())
            self.activity.enter(None)

    def close(self) -> None:
        self._runner = self._pending = self._request = None
        self.activity.enter(None)
        background.run(self._resources.release())

    @property
    def _started(self) -> EpisodeRunner:
        if self._runner is None:
            raise gym.error.ResetNeeded("There is no episode: call reset() to start one.")
        return self._runner

    def _choose_task(self, options: dict[str, Any]) -> Task:
        for option in options.keys() - {"task", "solution"}:
            raise unknown("reset option", option, ["task", "solution"])
        wanted = options.get("task")
        if wanted is None:
            return self.tasks[self.np_random.integers(len(self.tasks))]
        for task in [wanted] if isinstance(wanted, Task) else self.tasks:
            if wanted in (task, task.id):
                return task
        raise unknown("task", wanted, (task.id for task in self.tasks))

    def _guess_next_task(self, task: Task, was_drawn: bool) -> Task | None:
        """For its sandbox to start early. An image may take a build, so it waits for signs of a loop."""
        hint, self.next_task = self.next_task, None
        guess = self.tasks[copy.deepcopy(self.np_random).integers(len(self.tasks))] if was_drawn else task
        is_loop = self._runner is not None and (was_drawn or self._runner.task is task)
        return hint or (guess if is_loop or not guess.image else None)

    def _replay(self, start: Start) -> tuple[Observation, dict[str, Any]]:
        """Its steps and seconds count against no limit of the episode that follows."""
        self._steps, replay = -len(start.moves), Replay(start.ignore, self.harness.keeps_order)
        for step, move in enumerate(start.moves):
            observation, _, _, _, info = self.step(replay.renamed(move.reply))
            if "outcome" in info and not info["valid"]:
                raise InfraError(info["error"])
            ended = "outcome" in info and f"the episode ended as {info['outcome']}"
            if problem := ended or replay.difference(move, info["call"], observation):
                self._pending = self._request = None
                background.run(self._started.stop())
                self.activity.end(valid=False)
                raise ReplayError(
                    f"Task {self.task.id!r} did not reach its start: after reply {step} {problem}. "
                    + HOW_TO_IGNORE
                )
        self._started.clock.seconds = 0
        return observation, info

    def _is_too_long(self, reply: Reply) -> bool:
        return reply.usage is not None and reply.usage.prompt_tokens > self.harness.context_window

    def _time_limit_of(self, task: Task) -> float:
        return (self._tasks_set_time_limit and task.time_limit) or self.time_limit

    def _offer(self, call: PendingCall) -> tuple[Observation, dict[str, Any]]:
        self.activity.enter("policy")
        self._pending, messages = call, call.request.observation["messages"]
        self.history.asked(call.request)
        # Side calls are steps, but the last observation comes from the main conversation.
        if call.request.kind == "main" or self._request is None:
            self._request, self._messages = call.request, messages
        if self.render_mode == "human":
            replied = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
            self._print(messages[max(replied, default=-1) + 1 :])
        return self._observe(call.request, messages)

    def _observe(self, request: Request, messages: list[Message]) -> tuple[Observation, dict[str, Any]]:
        tools, sampling = copy_json([request.observation["tools"], request.sampling])
        info = {"task_id": self.task.id, "call": request.kind, "sampling": sampling}
        return {"messages": copy_messages(messages), "tools": tools}, info

    def _end(self, ending: Ending) -> StepResult:
        self._pending = None
        background.run(self._started.stop())
        self.activity.enter("verifier")
        self._ending = self._started.verify(ending, self.extra_verifiers, lambda: self.end)
        self.activity.end(valid=self._ending[0].outcome != "infra_error")
        if self.render_mode == "human":
            print(f"{self._ending[0].outcome}: {plain(repr(self._ending[1].verdict))}")
        return self._last_step()

    def _last_step(self) -> StepResult:
        assert self._ending
        ending, result = self._ending
        assert self._request
        observation, info = self._observe(self._request, self._messages)
        info |= result_info(ending, result)
        return observation, float(result.verdict.success), info["valid"], not info["valid"], info

    def _print(self, messages: list[Message]) -> None:
        if self.render_mode == "human":
            print(transcript(messages), flush=True)


def _check_positive(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Real) or not float(value) > 0:
            raise UsageError(f"{name} must be a number above 0, not {value!r}.")
