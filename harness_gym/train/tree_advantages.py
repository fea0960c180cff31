"""Credit for each turn, with no critic: a task's episodes form a tree, and part where their turns differ."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from harness_gym.episodes import Episode
from harness_gym.tasks.replay import gist_of, meaning_of, results_in
from harness_gym.train.groups import by_task, group_relative


def tree_relative(
    episodes: Sequence[Episode], normalize_advantages: bool = True
) -> list[NDArray[np.float32]]:
    """For each sampled token: the value after its turn, less that of the last state that episodes share.

    Among episodes that share no turn, that is `group_relative`. It is divided by the same deviation.
    """
    scores = dict(zip(map(id, episodes), group_relative(episodes, normalize_advantages), strict=True))
    by_turn: dict[int, list[float]] = {}
    for group in by_task(episode for episode in episodes if episode.valid).values():
        if any(own := [scores[id(episode)] for episode in group]):
            by_turn.update(zip(map(id, group), _advantages(group, own), strict=True))

    def by_token(episode: Episode) -> NDArray[np.float32]:
        lengths = [call.token_count * episode.valid for call in episode.calls]
        return np.repeat(np.array(by_turn.get(id(episode), [0] * len(lengths)), np.float32), lengths)

    return list(map(by_token, episodes))


def _advantages(group: Sequence[Episode], scores: Sequence[float]) -> Iterator[list[float]]:
    """A state's value is the mean score of the episodes that came through it."""
    states: dict[tuple[int, str], int] = {}
    paths, reached = [_path(episode, states) for episode in group], defaultdict(list)
    for score, path in zip(scores, paths, strict=True):
        for state in path:
            reached[state].append(score)
    values = {state: fmean(each) for state, each in reached.items()}
    for path in paths:
        last_shared = sum(len(reached[state]) > 1 for state in path) - 1
        yield [values[after] - values[path[min(step, last_shared)]] for step, after in enumerate(path[1:])]


def _path(episode: Episode, states: dict[tuple[int, str], int]) -> list[int]:
    """The state before each call, and the end. A state is the replies so far, and what they brought."""
    path = [0]
    for call, after in zip(episode.calls, [*episode.calls[1:], None], strict=False):
        brought = after and (after.user_message, [*map(gist_of, results_in(after.observation))])
        key = path[-1], ascii((episode.origin.harness, meaning_of(call.reply.message), brought))
        path.append(states.setdefault(key, len(states) + 1))
    return path
