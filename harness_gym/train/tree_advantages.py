"""Credit for each turn, with no critic: a task's episodes form a tree, and part where their turns differ."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev

import numpy as np
from numpy.typing import NDArray

from harness_gym.episodes import Episode
from harness_gym.tasks.replay import gist_of, meaning_of, results_in
from harness_gym.train.groups import by_task


def tree_relative(
    episodes: Sequence[Episode], normalize_advantages: bool = True
) -> list[NDArray[np.float32]]:
    """For each sampled token: the value after its turn, less that of the last state that episodes share.

    Among episodes that share no turn, that is `group_relative`. It is divided by the same deviation.
    """
    by_turn: dict[int, list[float]] = {}
    for group in by_task(episode for episode in episodes if episode.valid).values():
        if len({episode.reward for episode in group}) > 1:
            scale = pstdev(float(each.reward) for each in group) + 1e-8 if normalize_advantages else 1
            for episode, advantages in zip(group, _advantages(group), strict=True):
                by_turn[id(episode)] = [each / scale for each in advantages]

    def by_token(episode: Episode) -> NDArray[np.float32]:
        lengths = [call.token_count * episode.valid for call in episode.calls]
        return np.repeat(np.array(by_turn.get(id(episode), [0] * len(lengths)), np.float32), lengths)

    return list(map(by_token, episodes))


def _advantages(group: Sequence[Episode]) -> Iterator[list[float]]:
    """A state's value is the mean reward of the episodes that came through it."""
    states: dict[tuple[int, str], int] = {}
    paths, rewards = [_path(episode, states) for episode in group], defaultdict(list)
    for episode, path in zip(group, paths, strict=True):
        for state in path:
            rewards[state].append(episode.reward)
    values = {state: fmean(each) for state, each in rewards.items()}
    for path in paths:
        last_shared = sum(len(rewards[state]) > 1 for state in path) - 1
        yield [values[after] - values[path[min(step, last_shared)]] for step, after in enumerate(path[1:])]


def _path(episode: Episode, states: dict[tuple[int, str], int]) -> list[int]:
    """The state before each call, and the end. A state is the replies so far, and what they brought."""
    path = [0]
    for call, after in zip(episode.calls, [*episode.calls[1:], None], strict=False):
        brought = after and (after.user_message, [*map(gist_of, results_in(after.observation))])
        key = path[-1], ascii((episode.origin.harness, meaning_of(call.reply.message), brought))
        path.append(states.setdefault(key, len(states) + 1))
    return path
