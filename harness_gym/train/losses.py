"""Losses, one number for each sampled token, so that a sum does not depend on how a batch was cut."""

import torch
from torch import Tensor


def clipped_policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's objective: nothing is gained by moving a token's probability by more than `clip`."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(values: Tensor, returns: Tensor) -> Tensor:
    return 0.5 * (values - returns).square()


def approximate_kl(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """An unbiased estimate of KL(old, new) that is never negative."""
    log_ratio = logprobs - old_logprobs
    return log_ratio.expm1() - log_ratio
