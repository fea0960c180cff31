"""A task's episodes as a tree: what each turn was worth, and where a fork would tell most."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from harness_gym.episodes import Call, Episode
from harness_gym.rollouts.jobs import Fork
from harness_gym.tasks.replay import gist_of, meaning_of, results_in
from harness_gym.train.groups import by_task

Earlier: TypeAlias = Callable[[str], Iterator[Episode]]
"""From a task's id to its episodes in earlier batches, the latest first."""

_LOOKED_BACK = 32
_AT_A_FORK = 2
"""One branch alone may have nothing to be compared with."""
_NEGLIGIBLE = 1e-6
_UNKNOWN = 0.5
"""How much of a task's range of rewards is taken to be at stake where no outcomes have parted yet."""
_HOPE = 0.5
"""What another try at a task that has only failed is worth, as a share of the batch's best fork."""


class Tree:
    """A node is a state: the replies so far, and what they brought. Episodes that agree in those share it.

    Its value is the mean over the replies that were sampled there. So a state does not weigh more in the
    value of an earlier one for having been forked from often.
    """

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self._nodes: dict[tuple[int, str], int] = {}
        self.draws: defaultdict[int, list[int]] = defaultdict(list)
        """Where each of the replies that were sampled at a node led."""
        self.paths = [self.path(episode) for episode in episodes]
        rewards = defaultdict(list)
        for episode, path in zip(episodes, self.paths, strict=True):
            rewards[path[-1]].append(episode.reward)
            for node, following in itertools.pairwise(path[episode.replayed :]):
                self.draws[node].append(following)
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
        lengths = [
            len(c.reply.tokens.sampled) if c.reply.tokens and episode.valid else 0 for c in episode.calls
        ]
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
    first = min(math.ceil(count / 2 / _AT_A_FORK) * _AT_A_FORK, count)
    return [size for size in (first, count - first) if size]


def plan_forks(episodes: Sequence[Episode], stored: Mapping[str, Episode], count: int) -> list[Fork]:
    """Where `count` more episodes of a batch begin. `stored` has an earlier one, for tasks whose rewards tie.

    They go to the turns of a task's best episodes at which another reply is likely, and would matter. A fork
    inside a failure mostly comes after the mistake, and teaches nothing. A state gets fewer forks the more
    replies it has. A task that has only failed competes too, with its start.
    """
    groups = by_task(episode for episode in episodes if episode.valid and episode.calls)
    places: dict[tuple[str, int], tuple[float, int, Fork]] = {}
    for task_id, group in groups.items():
        tree = Tree(group)
        for worth, node, fork in _openings(tree, group, stored.get(task_id)):
            if worth > places.get((task_id, node), (_NEGLIGIBLE,))[0]:
                places[task_id, node] = worth, len(tree.draws.get(node, ())), fork
    # Or else the only task that has succeeded would get all forks, and the update would fit just that one.
    hope = _HOPE * max((worth for worth, _, _ in places.values()), default=1)
    told = {task_id for task_id, _ in places}
    untold = [group for id, group in groups.items() if id not in told]
    hopeless = [group for group in untold if not group[0].verdict.success]
    for group in hopeless if hopeless or places else untold:
        places[group[0].task_id, 0] = hope, sum(not each.replayed for each in group), Fork(group[0], 0)

    offers = (
        (worth / (max(draws, 1) + more), fork)
        for worth, draws, fork in places.values()
        for more in range(_AT_A_FORK, count + _AT_A_FORK, _AT_A_FORK)
    )
    best = heapq.nlargest(math.ceil(count / _AT_A_FORK), offers, key=lambda offer: offer[0])
    return [fork for _, fork in best for _ in range(_AT_A_FORK)][:count]


def _openings(
    tree: Tree, group: Sequence[Episode], stored: Episode | None
) -> Iterator[tuple[float, int, Fork]]:
    """Each with its worth and its node. Of a stored failure, only the turn that was least likely counts."""
    episodes = [*group, stored] if stored else group
    worst, best = min(each.reward for each in episodes), max(each.reward for each in episodes)
    for episode in [stored] if stored else group:
        path, doubts = tree.path(episode), [*map(_doubt, episode.calls)]
        steps = range(episode.replayed, len(doubts)) if episode.reward == best else []
        for step in steps or [int(np.argmax(doubts))] * (episode is stored):
            values = [tree.values[following] for following in tree.draws.get(path[step], ())]
            has_parted = len(values) > 1 and max(values) > min(values)
            stake = max(values) - min(values) if has_parted else _UNKNOWN * (best - worst)
            yield doubts[step] * stake, path[step], Fork(episode, step)


def _doubt(call: Call) -> float:
    """The chance that the policy replies otherwise."""
    return 1 - math.exp(call.reply.tokens.logprobs.sum()) if call.reply.tokens else 0.0
