"""A rollout without an end: jobs are added while it plays, and each env takes the next once it is free."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from harness_gym import background
from harness_gym.envs.stats import Stats, sum_up
from harness_gym.episodes import Episode
from harness_gym.messages import Policy
from harness_gym.pool import Env, Pool
from harness_gym.rollouts.jobs import Job, share_out
from harness_gym.rollouts.player import Player, players_in, stop_all
from harness_gym.rollouts.running import RETRIES, Health


class _Order(NamedTuple):
    job: Job
    policy: Policy
    health: Health
    episode: Future[Episode]


class Stream:
    """It has the envs until it is closed. No job is promised to an env, whose episode may turn out long."""

    def __init__(self, env_or_pool: Env | Pool) -> None:
        self._players = players_in(env_or_pool, "solution")
        self._cores = {player.kind: player.core for player in self._players}
        self._queues = {kind: deque[_Order]() for kind in self._cores}
        self._changed, self._is_closed, self._before = threading.Condition(), False, self._stats()
        for player in self._players:
            background.in_thread(partial(self._work, player, self._queues[player.kind]))

    def submit(self, jobs: Sequence[Job], policy: Policy, urgent: bool = False) -> list[Future[Episode]]:
        """Each future runs from the start of its episode. The jobs differ, and have one seed."""
        health = Health(jobs, len(self._players))
        orders = {job: _Order(job, policy, health, Future()) for job in jobs}
        shares = share_out(jobs, self._cores, jobs[0].seed if jobs else 0)
        with self._changed:
            for kind, share in shares.items():
                if urgent:
                    self._queues[kind].extendleft(orders[job] for job in reversed(share))
                else:
                    self._queues[kind].extend(orders[job] for job in share)
            self._changed.notify_all()
        return [orders[job].episode for job in jobs]

    def close(self) -> None:
        """Give up the episodes that are under way. Their futures may never end."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        stop_all(self._players)

    def __str__(self) -> str:
        return str(self._stats().since(self._before))

    def _stats(self) -> Stats:
        return sum_up(player.core.activity for player in self._players)

    def _work(self, player: Player, queue: deque[_Order]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: queue or self._is_closed)
                if self._is_closed:
                    return
                job, player.policy, health, result = queue.popleft()
                result.set_running_or_notify_cancel()
                likely_next = queue[min(len(self._players), len(queue)) - 1].job if queue else None
            try:
                episode = player.play(job, likely_next, RETRIES)
                if not job.fork:  # One that fails costs only itself.
                    health.note(episode)
                if not queue:
                    player.leave()
                result.set_result(episode)
            except BaseException as error:
                result.set_exception(error)
