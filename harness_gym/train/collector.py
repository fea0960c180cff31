"""Playing a trainer's batches, by all processes: each in its turn, or on and on while the trainer learns."""

import itertools
import math
import reprlib
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness_gym import distributed
from harness_gym.console import progress
from harness_gym.episodes.episode import Episode
from harness_gym.errors import UsageError
from harness_gym.policy.local import LocalPolicy
from harness_gym.rollouts.jobs import jobs_for
from harness_gym.rollouts.running import play_all
from harness_gym.rollouts.stream import Stream
from harness_gym.tasks import Task
from harness_gym.train.curricula import Curriculum, CurriculumInputs
from harness_gym.train.groups import by_task
from harness_gym.train.settings import OnPolicySettings
from harness_gym.train.staleness import Choice, Group, next_batch

# The processes exchange what has ended at least this often.
_SECONDS_BETWEEN_NEWS = 0.1


class Plan(NamedTuple):
    """Of one rollout. Each entry of `tasks` is played `samples` times."""

    tasks: Sequence[Task]
    samples: int
    seed: int
    draws_anew: bool = False


class Batch(NamedTuple):
    """All episodes that were `played` for one update, and those of them that it is `kept` for.

    `age` is that of its oldest group. `state` is where the collector goes on from, once the update is done.
    """

    played: list[Episode]
    kept: list[Episode]
    age: int
    state: dict[str, Any]


class Collector:
    """Plays a group of episodes for each task that the curriculum chooses, and gives each group to one batch.

    The tasks of `max_staleness + 1` batches are chosen ahead. Every process keeps the same list of their
    groups, and so forms the same batches. Only the envs run on other threads.
    """

    def __init__(
        self,
        pool: Any,
        policy: LocalPolicy,
        curriculum: Curriculum,
        settings: OnPolicySettings,
        seed: int,
        name: str,
    ) -> None:
        tasks = tasks_of(pool)
        self._tasks = [tasks[i] for i in np.random.default_rng(seed).permutation(len(tasks))]
        self._by_id = {task.id: task for task in tasks}
        self._pool, self._policy, self._curriculum = pool, policy, curriculum
        self._settings, self._samples, self._seed, self._name = settings, settings.samples, seed, name
        self._stream: Stream | None = None
        self._groups: list[Group] = []
        self._sizes: deque[int] = deque()
        """How many of the groups each of the coming batches takes."""
        self._owed: list[Group] = []
        """From before a stop, and not yet started again."""

    def batches(self, state: dict[str, Any], played: int, episodes: int) -> Generator[Batch, None, None]:
        """From the `state` of the last batch, when `played` episodes were, until `episodes` are."""
        self._restore(state, played)
        settings = self._settings
        self._stream = Stream(self._pool) if settings.max_staleness and played < episodes else None
        try:
            while played < episodes:
                self._published = self._policy.publish()
                self._count_update()
                while len(self._sizes) <= settings.max_staleness and (
                    (left := episodes - played - len(self._groups) * self._samples) > 0
                ):
                    self._sizes.append(self._start(math.ceil(min(settings.batch_size, left) / self._samples)))
                self._numbers = defaultdict[str, Iterator[int]](itertools.count)
                batch = self._refilled(self._take())
                played += len(batch.played)
                yield batch
        finally:
            stream, self._stream, self._groups = self._stream, None, []
            if stream:
                stream.close()

    def validate(self, tasks: Sequence[Task]) -> list[Episode]:
        """Beside the episodes that are under way, and before those that wait."""
        greedy, title = self._policy.publish().greedy(), f"{self._name} validation"
        plan = Plan(tasks, 1, self._seed)
        if not self._stream:
            return play_together(self._pool, greedy, plan, title=title)
        groups = [Group(Choice(0, len(tasks), place, task.id), task) for place, task in enumerate(tasks)]
        self._submit(groups, plan, greedy, urgent=True)
        with progress(title, len(groups), detail=self._stream.__str__) as advance:
            while not all(group.episodes for group in groups):
                advance(_receive(groups))
        return _episodes_of(groups)

    def _state(self) -> dict[str, Any]:
        """The groups that no batch has had are owed: a resumed run plays them first, from their start."""
        return {
            "successes": {id: each[:] for id, each in self._successes.items()},
            "rewards": {id: each[:] for id, each in self._rewards.items()},
            "owed": [list(group.choice) for group in (*self._groups, *self._owed)],
        }

    def _restore(self, state: dict[str, Any], played: int) -> None:
        self._successes, self._rewards = (
            defaultdict(list, {id: each[:] for id, each in state.get(name, {}).items()})
            for name in ("successes", "rewards")
        )
        self._groups, self._sizes, self._owed = [], deque(), []
        ask = cache(self._ask)
        for choice in (Choice(*each) for each in state.get("owed", [])):
            if choice.task_id in self._by_id:
                self._owed.append(Group(choice, self._by_id[choice.task_id]))
            else:  # A checkpoint cannot hold a task that the curriculum made up.
                tasks = ask(choice.chosen, choice.most)
                self._owed.append(Group(choice, tasks[choice.place % len(tasks)]))
        self._chosen = played // self._samples + len(self._owed)

    def _ask(self, chosen: int, count: int) -> list[Task]:
        inputs = CurriculumInputs(
            tasks=tuple(self._tasks),
            count=count,
            chosen=chosen,
            successes=self._successes,
            rewards=self._rewards,
            rng=np.random.default_rng([self._seed, chosen]),
        )
        returned = self._curriculum(inputs)
        tasks = list(returned) if isinstance(returned, Iterable) else []
        if not 0 < len(tasks) <= count or not all(isinstance(task, Task) for task in tasks):
            raise UsageError(
                f"A curriculum must return a list of 1 to {count} Task objects, not {reprlib.repr(returned)}."
            )
        return tasks

    def _choose(self, count: int) -> list[Group]:
        if self._owed:
            groups, self._owed = self._owed[:count], self._owed[count:]
            return groups
        chosen, tasks = self._chosen, self._ask(self._chosen, count)
        self._chosen += len(tasks)
        ids = [task.id if self._by_id.get(task.id) is task else None for task in tasks]
        return [Group(Choice(chosen, count, place, ids[place]), task) for place, task in enumerate(tasks)]

    def _start(self, count: int, seed: int | None = None) -> int:
        """Up to `count` more groups. Returns how many. Without a stream, they are whole by then."""
        groups = self._choose(count)
        tasks, draws = [group.task for group in groups], self._seed + groups[0].choice.number * self._samples
        check_same_tasks(tasks)
        plan = Plan(tasks, self._samples, draws if seed is None else seed, self._samples == 1)
        order = {id: place for place, id in enumerate(_distinct(tasks))}
        groups.sort(key=lambda group: order[group.task.id])  # As a rollout orders its episodes.
        for group in groups:
            group.seed = plan.seed
        self._groups += groups
        if not self._stream or len(self._groups) == len(groups):  # It would wait for the replies under way.
            reseed(self._policy, self._seed, draws)
        if self._stream:
            self._submit(groups, plan, self._published)
        else:
            played = iter(play_together(self._pool, self._published, plan, title=f"{self._name} episodes"))
            for group in groups:
                group.episodes = list(itertools.islice(played, self._samples))
        return len(groups)

    def _submit(self, groups: Sequence[Group], plan: Plan, policy: LocalPolicy, urgent: bool = False) -> None:
        assert self._stream
        repeats, size = Counter(task.id for task in plan.tasks), plan.samples
        jobs = jobs_for(_distinct(plan.tasks).values(), size, plan.seed, plan.draws_anew, repeats)
        own = {
            group: jobs[i * size : (i + 1) * size]
            for i, group in enumerate(groups)
            if group.choice.number % distributed.count() == distributed.index()
        }
        futures = iter(self._stream.submit([job for each in own.values() for job in each], policy, urgent))
        for group in own:
            group.playing = list(itertools.islice(futures, size))

    def _count_update(self) -> None:
        """Call it once the update is published: a group that begins later samples only from its weights."""
        begun = [i for i, g in enumerate(self._groups) if any(f.running() or f.done() for f in g.playing)]
        for i in {*distributed.gather(begun)} | {i for i, g in enumerate(self._groups) if g.episodes}:
            self._groups[i].age += 1

    def _take(self) -> list[Group]:
        """Wait for the groups of the next batch, and note their results."""
        if self._stream:
            _receive(self._groups, 0)
        if not (batch := self._next_batch()):
            ended = len(_episodes_of(self._groups))
            title, total = f"{self._name} episodes", len(self._groups) * self._samples
            with progress(title, total, ended, self._stream.__str__) as advance:
                while not (batch := self._next_batch()):
                    advance(_receive(self._groups))
        self._sizes.popleft()
        self._groups = [group for group in self._groups if group not in batch]
        for group in batch:  # A refill, or a group that was chosen later, may bring a task again.
            numbers = self._numbers[group.task.id]
            group.episodes = [replace(episode, sample=next(numbers)) for episode in group.episodes]
        for episode in _episodes_of(batch):
            if episode.valid:
                self._successes[episode.task_id].append(episode.verdict.success)
                self._rewards[episode.task_id].append(float(episode.reward))
        return batch

    def _next_batch(self) -> list[Group]:
        return next_batch(self._groups, self._sizes, self._settings.max_staleness)

    def _refilled(self, first: list[Group]) -> Batch:
        """Groups whose rewards tie give way to others. Those of the last refill stay, as without any."""
        played = kept = first
        for _ in range(self._settings.refills):
            valid = by_task(episode for episode in _episodes_of(kept) if episode.valid)
            differing = {id for id, episodes in valid.items() if len({each.reward for each in episodes}) > 1}
            useful = [group for group in kept if group.task.id in differing]
            if not (room := len(first) - len(useful)):
                break
            # With the batch's seed, a task that comes again is the same problem, and joins its group.
            self._sizes.appendleft(self._start(room, first[0].seed))
            more = self._take()
            played, kept = played + more, useful + more
        return Batch(
            _episodes_of(played), _episodes_of(kept), max(group.age for group in kept), self._state()
        )


def _receive(groups: Sequence[Group], seconds: float = _SECONDS_BETWEEN_NEWS) -> int:
    """Tell all processes of the groups that have become whole. Returns how many episodes those have."""
    playing = [future for group in groups for future in group.playing]
    wait([future for future in playing if not future.done()], seconds, FIRST_COMPLETED)
    whole = []
    for i, group in enumerate(groups):
        episodes = [future.result() for future in group.playing if future.done()]
        if group.playing and len(episodes) == len(group.playing):
            whole.append((i, episodes))
    news = distributed.gather(whole)
    for i, episodes in news:
        groups[i].playing, groups[i].episodes = (), episodes
    return sum(len(episodes) for _, episodes in news)


def _episodes_of(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _distinct(tasks: Iterable[Task]) -> dict[str, Task]:
    return {task.id: task for task in tasks}


def play_together(pool: Any, policy: Any, plan: Plan, **options: Any) -> list[Episode]:
    """A rollout of which each process plays a share, and gets the whole."""
    return _gathered(_play_share(pool, policy, plan, **options))


def check_same_tasks(tasks: Sequence[Task]) -> None:
    """Each process plays its share of one list, so with different lists some tasks would be lost."""
    if len(set(distributed.gather([tuple(task.id for task in tasks)]))) > 1:
        raise UsageError("The processes chose different tasks. Draw them with the same seed in each.")


def tasks_of(pool: Any) -> Sequence[Task]:
    tasks: Sequence[Task] | None = getattr(getattr(pool, "unwrapped", None), "tasks", None)
    if not tasks:
        raise UsageError(
            f"{pool!r} has no tasks. Pass what gym.make_vec or gym.make gave for one of our envs."
        )
    return tasks


def reseed(policy: LocalPolicy, *draws: int) -> None:
    """Or else every process, and every resumed run, would draw the same random numbers."""
    if not policy.server:
        policy.reseed(zlib.crc32(ascii((*draws, distributed.index())).encode()))


def _play_share(
    pool: Any, policy: Any, plan: Plan, out: Path | None = None, **options: Any
) -> list[list[Episode]]:
    """A list of episodes for each of this process's tasks."""
    if not (tasks := distributed.share(list(_distinct(plan.tasks).values()))):
        return []
    options["repeats"] = Counter(task.id for task in plan.tasks)
    options |= {"tasks_may_change": True, "draws_anew": plan.draws_anew}
    played = play_all(lambda episode: episode, pool, policy, tasks, plan.samples, plan.seed, out, **options)
    return list(by_task(played).values())


def _gathered(share: list[list[Episode]]) -> list[Episode]:
    return [episode for group in distributed.gather(share) for episode in group]
