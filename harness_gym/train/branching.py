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
_WORTH_A_SPLIT = 0.1
_HOPE = 0.5
"""What another try at a task that has only failed is worth, as a share of the batch's largest change."""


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
            for node, following in itertools.pairwise(path[_first_own(episode) :]):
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

    def is_measured(self, node: int) -> bool:
        return len(self.draws.get(node, ())) > 1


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
                by_turn[id(episode)] = [each / scale for each in _advantages(tree, path, _first_own(episode))]

    def by_token(episode: Episode) -> NDArray[np.float32]:
        lengths = [
            len(c.reply.tokens.sampled) if c.reply.tokens and episode.valid else 0 for c in episode.calls
        ]
        return np.repeat(np.array(by_turn.get(id(episode), [0] * len(lengths)), np.float32), lengths)

    return list(map(by_token, episodes))


def _advantages(tree: Tree, path: Sequence[int], first_own: int) -> Iterator[float]:
    baseline = None
    for step, (node, following) in enumerate(itertools.pairwise(path)):
        if step >= first_own and tree.is_measured(node):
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

    Along an episode, the value changes between one measured state and the next. The largest changes get the
    forks, but a state gets fewer the more replies it has. A task that has only failed competes too, with
    its start.
    """
    groups = by_task(episode for episode in episodes if episode.valid and episode.calls)
    places: dict[tuple[str, int], tuple[float, int, Fork]] = {}
    for task_id, group in groups.items():
        tree = Tree(group)
        for episode in [*group, *filter(None, [stored.get(task_id)])]:
            path = tree.path(episode)
            for change, step in _changes(tree, episode, path):
                if change > places.get(place := (task_id, path[step]), (1e-9,))[0]:
                    places[place] = change, len(tree.draws.get(path[step], ())), Fork(episode, step)
    # Or else the only task that has succeeded would get all forks, and the update would fit just that one.
    hope = _HOPE * max((change for change, _, _ in places.values()), default=1)
    untold = [group for id, group in groups.items() if id not in {task_id for task_id, _ in places}]
    hopeless = [group for group in untold if not group[0].verdict.success]
    for group in hopeless if hopeless or places else untold:
        places[group[0].task_id, 0] = hope, sum(not _first_own(each) for each in group), Fork(group[0], 0)

    offers = (
        (change / (max(draws, 1) + more), fork)
        for change, draws, fork in places.values()
        for more in range(_AT_A_FORK, count + _AT_A_FORK, _AT_A_FORK)
    )
    best = heapq.nlargest(math.ceil(count / _AT_A_FORK), offers, key=lambda offer: offer[0])
    return [fork for _, fork in best for _ in range(_AT_A_FORK)][:count]


def _changes(tree: Tree, episode: Episode, path: Sequence[int]) -> Iterator[tuple[float, int]]:
    """Each with the step at which a fork would narrow it down."""
    first = _first_own(episode)
    steps = [
        step for step in range(first, len(episode.calls)) if step == first or tree.is_measured(path[step])
    ]
    known = [*((step, tree.values[path[step]]) for step in steps), (len(episode.calls), episode.reward)]
    for (start, before), (stop, after) in itertools.pairwise(known):
        yield abs(after - before), start + _middle(episode.calls[start:stop])


def _middle(calls: Sequence[Call]) -> int:
    """Halve the turns by their chance of coming out otherwise. A turn that is certain decides nothing."""
    doubts = np.array([1 - np.exp(c.reply.tokens.logprobs.sum()) if c.reply.tokens else 0.5 for c in calls])
    before = doubts.cumsum() - doubts
    smaller_half = np.minimum(before, doubts.sum() - before)
    return int(smaller_half.argmax() if smaller_half.max() >= _WORTH_A_SPLIT else doubts.argmax())


def _first_own(episode: Episode) -> int:
    return episode.branch.step if episode.branch else 0
