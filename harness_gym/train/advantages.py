"""Generalised advantage estimation, for a policy whose turns are many tokens long."""

from collections.abc import Sequence

import torch
from torch import Tensor


def turn_boundary_gae(values: Sequence[Tensor], rewards: Sequence[float], gamma: float, lam: float) -> Tensor:
    """The advantage of each sampled token of one episode.

    `values` has a value for each sampled token of each turn, and `rewards` what followed each turn.
    `gamma` and `lam` apply only from one turn to the next, so a long reply is not discounted for its length.
    Within a turn the errors then telescope, and all its tokens have the same return.
    """
    advantages: list[Tensor] = []
    following: Tensor | float = 0.0
    for turn, reward in zip(reversed(values), reversed(rewards), strict=True):
        advantages.append(reward + gamma * following - turn)
        following = turn[0] + lam * advantages[-1][0]
    return torch.cat(advantages[::-1])
