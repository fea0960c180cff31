"""Recursive self-rewrite: discover, plan, audit and replay. What comes through is fit to be learned."""

import random
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from harness_gym import background, distributed
from harness_gym.console import plain, progress
from harness_gym.envs.recording import core_of
from harness_gym.episodes import Episode, episode_path
from harness_gym.episodes.files import SUFFIX
from harness_gym.errors import UsageError
from harness_gym.messages import Action, Observation, Policy, Reply, estimate_tokens, to_reply
from harness_gym.policy.local import LocalPolicy
from harness_gym.pool import Env, Pool, envs_of, wrapped
from harness_gym.tasks import Task
from harness_gym.train.collector import Plan, play_together
from harness_gym.train.rsi.leaks import Secrets
from harness_gym.train.rsi.records import Funnel, read_record, write_once, write_record
from harness_gym.train.rsi.runbooks import Draft, Roles, planted, with_runbook
from harness_gym.train.rsi.settings import RSRSettings
from harness_gym.wrappers.base import Stepped, Wrapper

T = TypeVar("T")
R = TypeVar("R")

_ADVICE = {
    "passed": "Raise rsr.samples or rsr.tasks, or add a harness to discover_in. If the model solves nothing, "
    "start a new run with easier tasks or after some SFT.",
    "audited": "Read the drafts in runbooks/. Raise rsr.rewrites or rsr.max_tokens, or pass a "
    "stronger planner or auditor. For work that is too long, lower rsr.max_characters.",
    "replayed": "Look at the episodes in replays/. Raise rsr.replays, rsr.samples or rsr.tasks. If the model "
    "cannot follow a runbook, set rsr.replays to 0, and it learns its successes as they were played.",
    "kept": "Look at the episodes in replays/. Raise rsr.replays, rsr.samples or rsr.tasks.",
}


class Success(NamedTuple):
    """`source` names the harness and the sample, so it has at most one success at each task."""

    source: str
    task: Task
    episode: Episode
    secrets: Secrets


@dataclass(frozen=True)
class RSR:
    """Each step keeps its work in `out`, and does only what is missing there."""

    policy: Policy
    target: Env | Pool
    discover_in: Sequence[Env | Pool]
    roles: Roles
    settings: RSRSettings
    out: Path
    seed: int

    def run(self, tasks: Sequence[Task]) -> tuple[list[Episode], Funnel]:
        reasons: Counter[str] = Counter()
        successes, tried = self._discover(tasks, reasons)
        keep = self._rewritten if self.settings.replays else self._as_played
        kept, later = keep(successes, reasons)
        counts = {"tried": tried, "passed": len(successes)} | later.counts
        funnel = replace(later, episodes=tried + later.episodes, counts=counts, reasons=dict(reasons))
        if not kept:
            raise UsageError(plain(self._why_nothing(funnel)))
        # Episodes of one task came from several runbooks or harnesses, each of which counted from 0.
        return [replace(episode, sample=i) for i, episode in enumerate(kept)], funnel

    def _rewritten(self, successes: Sequence[Success], reasons: Counter[str]) -> tuple[list[Episode], Funnel]:
        drafts = self._each(self._plan, successes, "Runbooks")
        reasons.update(f"runbook: {draft.fault}" for draft in drafts if draft.fault)
        audited = [(s, draft.text) for s, draft in zip(successes, drafts, strict=True) if not draft.fault]
        replays = self._replay(audited)
        failures = [_failure(episode) for episode, _, _ in replays]
        reasons.update(f"replay: {why}" for why in failures if why)
        passed = [replay for replay, why in zip(replays, failures, strict=True) if not why]
        misuses = [secrets.misuse(runbook, episode) for episode, secrets, runbook in passed]
        reasons.update(f"replay: {why}" for why in misuses if why)
        kept = [episode for (episode, _, _), why in zip(passed, misuses, strict=True) if not why]
        counts = {"audited": len(audited), "replayed": len(passed), "kept": len(kept)}
        return kept, Funnel(len(replays), counts, {}, *self._test_auditor(audited))

    def _as_played(self, successes: Sequence[Success], reasons: Counter[str]) -> tuple[list[Episode], Funnel]:
        failures = [_failure(success.episode) for success in successes]
        reasons.update(f"discovery: {why}" for why in failures if why)
        kept = [success.episode for success, why in zip(successes, failures, strict=True) if not why]
        return kept, Funnel(counts={"kept": len(kept)})

    def _why_nothing(self, funnel: Funnel) -> str:
        gate = next(gate for gate, count in funnel.counts.items() if not count)
        advice = _ADVICE[gate if self.settings.replays else "passed"]
        text = (
            f"RSR kept nothing: {funnel}. {advice} Then run it again: all the work so far stays in "
            f"{self.out}, and the model is unchanged."
        )
        if any(why.endswith("did not finish") for why in funnel.reasons):
            text += " To give episodes room to finish, raise max_steps in a new out."
        return text

    def _discover(self, tasks: Sequence[Task], reasons: Counter[str]) -> tuple[list[Success], int]:
        # A prefix of one order, so that asking for more tasks keeps those that were played.
        chosen = random.Random(self.seed).sample(list(tasks), len(tasks))[: self.settings.tasks]
        by_id, successes, tried = {task.id: task for task in chosen}, [], 0
        for pool in self.discover_in:
            name = harness_of(pool)
            plan, out = Plan(chosen, self.settings.samples, self.seed), self.out / "discovered" / name
            for episode in play_together(pool, self.policy, plan, out=out, title=f"Discovering in {name}"):
                tried, task = tried + 1, by_id[episode.task_id]
                if why := _failure(episode, must_finish=False):
                    reasons[f"discovery: {why}"] += 1
                else:
                    successes.append(
                        Success(f"{name}.{episode.sample}", task, episode, Secrets.of(task, episode))
                    )
        return successes, tried

    def _plan(self, success: Success) -> Draft:
        """The accepted draft, or else the last. Other roles than before get their own tries."""
        path = episode_path(self.out / "runbooks" / success.source, success.task.id, success.episode.sample)
        path = path.with_name(path.name.removesuffix(SUFFIX) + ".json")
        if not (drafts := read_record(path, "drafts", list[Draft]) or []):
            # Any replays were of a runbook that has been deleted.
            for sample in range(self.settings.replays):
                episode_path(self.out / "replays" / success.source, success.task.id, sample).unlink(True)
        drafts = [draft for draft in drafts if draft.fault != "work too long"]
        while not drafts or drafts[-1].fault:
            own = [draft for draft in drafts if draft.roles == self.roles.names]
            if len(own) > self.settings.rewrites:
                break
            drafts.append(self.roles.draft(success.secrets, success.episode, own[-1] if own else None))
            write_record(path, "drafts", drafts)
            if drafts[-1].fault == "work too long":  # A rewrite's prompt would be longer still.
                break
        return drafts[-1]

    def _replay(self, audited: Sequence[tuple[Success, str]]) -> list[tuple[Episode, Secrets, str]]:
        by_source: dict[str, dict[str, tuple[Success, str]]] = defaultdict(dict)
        for success, runbook in audited:
            by_source[success.source][success.task.id] = success, runbook
        replays = []
        for source, group in by_source.items():
            runbooks = {id: runbook for id, (_, runbook) in group.items()}
            episodes = play_together(
                wrapped(self.target, partial(WithRunbook, runbooks=runbooks)),
                Guided(self.policy),
                Plan([success.task for success, _ in group.values()], self.settings.replays, self.seed + 1),
                out=self.out / "replays" / source,
                title=f"Replaying from {source}",
            )
            replays += [(e, group[e.task_id][0].secrets, runbooks[e.task_id]) for e in episodes]
        return replays

    def _test_auditor(self, audited: Sequence[tuple[Success, str]]) -> tuple[int, int]:
        """How many leaks were planted in runbooks that it had passed, and to how many it then objected."""
        draw = random.Random(self.seed)
        leaky = [
            (success.secrets.instruction, text)
            for success, runbook in draw.sample(list(audited), len(audited))
            if (text := planted(runbook, success.secrets, draw.randrange(1 << 16)))
        ][: self.settings.planted]
        drafts = self._each(lambda pair: self.roles.audit(*pair), leaky, "Planted leaks")
        write_once(self.out / "planted.json", "drafts", drafts)
        return len(leaky), sum(draft.fault == "auditor objects" for draft in drafts)

    def _each(self, work: Callable[[T], Draft], items: Sequence[T], title: str) -> list[Draft]:
        return _in_threads(work, items, len(envs_of(self.target)), title)


def _failure(episode: Episode, must_finish: bool = True) -> str | None:
    """An SFT example must also end well: a model that is stopped at a limit has not said that it is done."""
    if not episode.valid:
        return "invalid"
    if not (episode.verdict.success and all(episode.verdict.checks.values())):
        return "failed"
    return "did not finish" if must_finish and episode.outcome != "finished" else None


def harness_of(pool: Env | Pool) -> str:
    """A name for its folders, such as "Codex-lean"."""
    harnesses = (core_of(env, "RSI").harness for env in envs_of(pool))
    name = "+".join(sorted({f"{harness.name}-{harness.profile}" for harness in harnesses}))
    return re.sub(r"[^\w+-]", "_", name)


def _in_threads(work: Callable[[T], R], items: Sequence[T], threads: int, title: str) -> list[R]:
    """In order. The first error, or Ctrl-C, lets no further item begin."""
    share, stopped = distributed.share(items), threading.Event()
    waiting, results = iter(list(enumerate(share))), {}

    def worker() -> None:
        for i, item in waiting:
            if not stopped.is_set():
                results[i] = work(item)
                advance(1)

    with progress(title, len(share)) as advance:
        try:
            workers = [background.in_thread(worker) for _ in range(threads)]
            for future in wait(workers, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stopped.set()
    return distributed.gather([results[i] for i in range(len(share))])


class WithRunbook(Wrapper):
    """Hands `Guided` the runbook, beside the messages. Side calls get none: a summary would keep it.

    The harness is never given it, so an episode records nothing that would have to be taken out afterwards.
    """

    def __init__(self, env: Env, runbooks: Mapping[str, str]) -> None:
        # Not as an argument to record: one more task's runbook would outdate the replays of all.
        super().__init__(env)
        self._runbooks = runbooks

    def reset(self, **arguments: Any) -> tuple[Observation, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return self._add(observation, info), info

    def step(self, action: Action) -> Stepped:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._add(observation, info), reward, terminated, truncated, info

    def _add(self, observation: Observation, info: dict[str, Any]) -> Any:
        return {**observation, "runbook": self._runbooks[info["task_id"]] if info["call"] == "main" else None}


class Guided:
    """The policy, reading the runbook. A reply keeps no trace of it: no ids, and no share of the usage."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.name = f"{getattr(policy, 'name', 'a policy')} with a runbook"
        self.version = getattr(policy, "version", None)

    def __call__(self, observation: Any) -> Reply:
        runbook = observation["runbook"]
        public: Observation = {"messages": observation["messages"], "tools": observation["tools"]}
        reply = to_reply(self._policy(with_runbook(public, runbook) if runbook else public))
        usage = reply.usage and replace(reply.usage, prompt_tokens=self._length(public))
        return replace(reply, usage=usage, tokens=None)

    def _length(self, observation: Observation) -> int:
        if isinstance(self._policy, LocalPolicy):
            return len(self._policy.model.encode(observation)[0])
        return estimate_tokens(observation)
