"""From a few rollouts at some steps to the chance of success at all of them, and where to try next.

The chance mostly stays as it is from one step to the next, now and then jumps, and is 0 at the end. That is a
hidden Markov model, and all estimates are read from curves that are drawn from its posterior.
"""

import numpy as np
from numpy.typing import NDArray

from harness_gym.episodes.chances import Chance, Chances

_LEVELS = np.linspace(0, 1, 41)
_CURVES = 4000
_EXPECTED_JUMPS = 2
_LEAST_FALL = 0.1
_SLIP = 0.002
"""No single rollout rules a level out."""


class Posterior:
    """`tries` and `successes` count the rollouts that began before each step."""

    def __init__(self, tries: NDArray[np.int64], successes: NDArray[np.int64]) -> None:
        self._tries, self._successes = tries, successes
        self._curves = _LEVELS[_drawn_levels(tries, successes)]
        falls = -np.diff(self._curves, axis=1, append=0)
        self._mistakes = np.where(falls.max(1) > _LEAST_FALL - 1e-9, falls.argmax(1), len(tries))
        self._odds = np.bincount(self._mistakes, minlength=len(tries) + 1) / _CURVES

    def chances(self, policy: str, made_by: str) -> Chances:
        low, high = np.quantile(self._curves, [0.025, 0.975], axis=0)
        columns = self._tries, self._successes, self._curves.mean(0), low, high
        steps = tuple(Chance(*each) for each in zip(*(column.tolist() for column in columns), strict=True))
        best = int(self._odds.argmax())
        return Chances(policy, steps, best if best < len(steps) else None, float(self._odds[best]), made_by)

    def most_telling(self, count: int) -> list[int]:
        """Steps at which a rollout's outcome says most about which step the mistake is."""
        information = _entropy(self._curves.mean(0))
        for mistake in np.flatnonzero(self._odds):
            information -= self._odds[mistake] * _entropy(self._curves[self._mistakes == mistake].mean(0))
        # Rollouts that run side by side cannot learn from each other, so they spread over the best steps.
        weights = (information.clip(1e-9) / information.clip(1e-9).max()) ** 4
        quantiles = (np.arange(count - 1) + 0.5) / max(count - 1, 1) * weights.sum()
        return [int(information.argmax()), *np.searchsorted(weights.cumsum(), quantiles).tolist()]


def _drawn_levels(tries: NDArray[np.int64], successes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Filter forwards, and sample backwards."""
    edges = np.concatenate([[0], (_LEVELS[1:] + _LEVELS[:-1]) / 2, [1]])
    prior = np.diff(np.arcsin(np.sqrt(edges))) * 2 / np.pi  # Jeffreys's.
    # A policy seldom gets from a small chance to a large one, or the first would not be small.
    jumps = prior * np.minimum(1, (_LEVELS[:, None] + 0.05) / (_LEVELS + 0.05))
    jumps *= min(0.5, _EXPECTED_JUMPS / len(tries))
    moves = jumps + np.diag(1 - jumps.sum(1))

    chance = _LEVELS.clip(_SLIP, 1 - _SLIP)
    beliefs, expected = [], prior
    for count, won in zip(tries, successes, strict=True):
        fit = won * np.log(chance) + (count - won) * np.log1p(-chance)
        belief = expected * np.exp(fit - fit.max())
        beliefs.append(belief / belief.sum())
        expected = beliefs[-1] @ moves

    random, levels = np.random.default_rng(0), [np.zeros(_CURVES, np.int64)]
    for belief in reversed(beliefs):
        cumulative = (belief * moves.T).cumsum(1)[levels[-1]]
        levels.append((cumulative < random.random((_CURVES, 1)) * cumulative[:, -1:]).sum(1))
    return np.stack(levels[:0:-1], axis=1)


def _entropy(chance: NDArray[np.float64]) -> NDArray[np.float64]:
    chance = chance.clip(_SLIP, 1 - _SLIP)
    return -chance * np.log(chance) - (1 - chance) * np.log1p(-chance)
