"""The episodes that a rollout owes, and who plays which."""

import random
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from harness_gym.envs.env import HarnessEnv
from harness_gym.episodes import Episode
from harness_gym.tasks import Task

T = TypeVar("T")


class Fork(NamedTuple):
    """A start before `episode.calls[step]`. `ignore` is a pattern for what else may differ on the way."""

    episode: Episode
    step: int
    ignore: str | None = None

    def fits(self, core: HarnessEnv) -> bool:
        origin, harness = self.episode.origin, core.harness
        then = origin.harness, origin.profile, origin.settings.get("config")
        return then == (harness.name, harness.profile, core.settings["config"])


@dataclass(frozen=True)
class Job:
    task: Task
    sample: int
    seed: int
    instance: int = 0
    """Which problem, of a task that draws one at `reset`. Samples are tries at the same one."""
    fork: Fork | None = field(default=None, compare=False)

    def fits(self, core: HarnessEnv) -> bool:
        return core.can_start(self.task) and (not self.fork or self.fork.fits(core))

    @property
    def reset_seed(self) -> int:
        if self.fork and self.fork.episode.seed is not None:
            return self.fork.episode.seed
        return zlib.crc32(ascii((self.seed, self.task.id, self.instance)).encode())


def jobs_for(
    tasks: Iterable[Task], samples: int, seed: int, draws_anew: bool, repeats: Mapping[str, int] | None
) -> list[Job]:
    counts = ((task, samples * (repeats[task.id] if repeats else 1)) for task in tasks)
    return [Job(task, sample, seed, sample * draws_anew) for task, count in counts for sample in range(count)]


def share_out(jobs: Sequence[Job], cores: Mapping[T, HarnessEnv], seed: int) -> dict[T, list[Job]]:
    """Equal shares, decided beforehand, or the fastest harness would play most.

    Each task's samples go round the kinds that it fits. The order of tasks is drawn, so that it ties no
    family to a kind.
    """
    draw = random.Random(seed)
    place = {job.task: draw.random() for job in jobs}
    turns = {job: seed + turn for turn, job in enumerate(sorted(jobs, key=lambda job: place[job.task]))}
    shares: dict[T, list[Job]] = {kind: [] for kind in cores}
    for job in jobs:
        # Where none fits, the env's reset says why.
        fitting = [kind for kind, core in cores.items() if job.fits(core)] or list(cores)
        shares[fitting[turns[job] % len(fitting)]].append(job)
    return shares


class Backlog(Generic[T]):
    """Each player is promised its next job, whose sandbox can then start early.

    A player that has nothing left takes over what another was promised.
    """

    def __init__(self, jobs: Iterable[Job], players: Sequence[T]) -> None:
        self._waiting, self._lock = deque(jobs), threading.Lock()
        self._promised = {player: self._waiting.popleft() for player in players if self._waiting}
        self.players = list(self._promised)

    def of(self, player: T) -> Iterator[tuple[Job, Job | None]]:
        """Each job for this player, with the one that is likely to follow it."""
        while True:
            with self._lock:
                if not self._promised:
                    return
                job = self._promised.pop(player if player in self._promised else next(iter(self._promised)))
                if self._waiting:
                    self._promised[player] = self._waiting.popleft()
                following = self._promised.get(player)
            yield job, following
