"""A task's episodes as a tree: what each turn was worth, and where a fork would tell most."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from harness_gym.episodes import Call, Episode
from harness_gym.rollouts.jobs import Fork
from harness_gym.tasks.replay import gist_of, meaning_of, results_in
from harness_gym.train.groups import by_task

Earlier: TypeAlias = Callable[[str], Iterator[Episode]]
"""From a task's id to its episodes in earlier batches, the latest first."""

_LOOKED_BACK = 32
_NEGLIGIBLE = 1e-6
_REPLAY_COST = 0.25
"""Of a turn, beside sampling it."""
_UNKNOWN = 0.5
"""What a fork is worth where no outcomes have parted yet, beside one where they have."""


class Tree:
    """A node is a state: the replies so far, and what they brought. Episodes that agree in those share it.

    Its value is the mean over the replies that were sampled there. So a state does not weigh more in the
    value of an earlier one for having been forked from often.
    """

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self._nodes: dict[tuple[int, str], int] = {}
        self.draws: defaultdict[int, list[int]] = defaultdict(list)
        """Where each of the replies that were sampled at a node led."""
        self.chances: dict[int, float] = {}
        """Of the reply that led to a node."""
        self.paths = [self.path(episode) for episode in episodes]
        rewards = defaultdict(list)
        for episode, path in zip(episodes, self.paths, strict=True):
            rewards[path[-1]].append(episode.reward)
            for step in range(episode.replayed, len(episode.calls)):
                self.draws[path[step]].append(path[step + 1])
                self.chances[path[step + 1]] = _chance(episode.calls[step])
        self.values = {node: fmean(each) for node, each in rewards.items()}
        for node in sorted(self.draws, reverse=True):
            self.values[node] = fmean(self.values[following] for following in self.draws[node])

    def path(self, episode: Episode) -> list[int]:
        """The node before each call, and the end. A node's number is higher than those before it."""
        path = [0]
        for call, after in zip(episode.calls, [*episode.calls[1:], None], strict=False):
            brought = after and (after.user_message, [*map(gist_of, results_in(after.observation))])
            key = path[-1], ascii((episode.origin.harness, meaning_of(call.reply.message), brought))
            path.append(self._nodes.setdefault(key, len(self._nodes) + 1))
        return path


def tree_relative(
    episodes: Sequence[Episode], normalize_advantages: bool = True
) -> list[NDArray[np.float32]]:
    """For each sampled token: the value after its turn, less that of the last state that has several replies.

    Among episodes that share no turn, that is `group_relative`. It is divided by the same deviation.
    """
    by_turn: dict[int, list[float]] = {}
    for group in by_task(episode for episode in episodes if episode.valid).values():
        if len({episode.reward for episode in group}) > 1:
            tree = Tree(group)
            scale = pstdev(float(each.reward) for each in group) + 1e-8 if normalize_advantages else 1
            for episode, path in zip(group, tree.paths, strict=True):
                by_turn[id(episode)] = [each / scale for each in _advantages(tree, path, episode.replayed)]

    def by_token(episode: Episode) -> NDArray[np.float32]:
        lengths = [call.token_count * episode.valid for call in episode.calls]
        return np.repeat(np.array(by_turn.get(id(episode), [0] * len(lengths)), np.float32), lengths)

    return list(map(by_token, episodes))


def _advantages(tree: Tree, path: Sequence[int], replayed: int) -> Iterator[float]:
    baseline = None
    for step, (node, following) in enumerate(itertools.pairwise(path)):
        if step >= replayed and len(tree.draws[node]) > 1:
            baseline = tree.values[node]
        yield 0.0 if baseline is None else tree.values[following] - baseline


def counterparts(episodes: Sequence[Episode], earlier: Earlier) -> dict[str, Episode]:
    """For each task whose rewards tie, the latest episode of an earlier batch that got another reward."""
    found: dict[str, Episode] = {}
    for task_id, group in by_task(episode for episode in episodes if episode.valid).items():
        places = {_place(episode) for episode in group}
        is_tied = len({episode.reward for episode in group}) == 1
        for old in itertools.islice(earlier(task_id), _LOOKED_BACK * is_tied):
            if old.valid and not old.branch and old.reward != group[0].reward and _place(old) in places:
                found[task_id] = old
                break
    return found


def _place(episode: Episode) -> tuple[object, ...]:
    origin = episode.origin
    return origin.task_hash, origin.harness, origin.profile, origin.settings.get("config")


def round_sizes(count: int) -> list[int]:
    """Two rounds, since each waits for its slowest branch."""
    return [size for size in (count - count // 2, count // 2) if size]


def plan_forks(episodes: Sequence[Episode], stored: Mapping[str, Episode], count: int) -> list[Fork]:
    """Where `count` more episodes of a batch begin. `stored` has an earlier one, for tasks whose rewards tie.

    The tasks compete for them. An update that rests on one task or state fits just that one, so each gets
    fewer forks the more episodes it has.
    """
    groups = by_task(episode for episode in episodes if episode.valid and episode.calls)
    offers = (_offers(group, stored.get(task_id)) for task_id, group in groups.items())
    best = heapq.merge(*offers, key=lambda offer: offer[0], reverse=True)
    return [fork for _, fork in itertools.islice(best, count)]


def _offers(group: Sequence[Episode], stored: Episode | None) -> Iterator[tuple[float, Fork]]:
    """A task's forks, each with its worth, from the best on and without end."""
    tree, best = Tree(group), max(episode.reward for episode in group)
    openings: dict[int, _Opening] = {}
    for episode in [*(each for each in group if each.reward == best), *filter(None, [stored])]:
        for node, opening in _openings(tree, episode, best):
            openings[node] = max(openings.get(node, opening), opening, key=lambda each: each.worth)
    size = len(group)
    while True:
        node, chosen = max(openings.items(), key=lambda item: item[1].worth / item[1].replies)
        # One reply alone has nothing to be compared with.
        forks = 1 if node in tree.draws else 2
        yield from [(chosen.worth / chosen.replies / size, chosen.fork)] * forks
        openings[node], size = chosen._replace(replies=chosen.replies + forks), size + forks


class _Opening(NamedTuple):
    worth: float
    replies: int
    fork: Fork


def _openings(tree: Tree, episode: Episode, best: float) -> Iterator[tuple[int, _Opening]]:
    """A fork is worth the chance of a new reply that can still matter, for what it will cost.

    In a failure, nothing matters after the mistake. That is taken to be among the unlikely turns.
    """
    path = tree.path(episode)
    chances = np.array(
        [tree.chances.get(n, _chance(c)) for n, c in zip(path[1:], episode.calls, strict=True)]
    )
    doubt_ahead = np.cumsum((1 - chances + _NEGLIGIBLE)[::-1])[::-1]
    for step, node in enumerate(path[:-1]):
        cost = 1 - (1 - _REPLAY_COST) * step / len(chances)
        seen = {following: tree.chances[following] for following in tree.draws.get(node, ())}
        worth = max(1 - (sum(seen.values()) or chances[step]), _NEGLIGIBLE) / math.sqrt(cost)
        if episode.reward == best and len({tree.values[following] for following in seen}) < 2:
            worth *= _UNKNOWN
        if episode.reward < best or not episode.verdict.success:
            worth *= doubt_ahead[step] / doubt_ahead[0]
        yield node, _Opening(worth, max(len(seen), 1), Fork(episode, step))


def _chance(call: Call) -> float:
    return math.exp(call.reply.tokens.logprobs.sum()) if call.reply.tokens else 1.0
