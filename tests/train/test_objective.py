import pytest
import torch

from harness_gym.train.advantages import turn_boundary_gae
from harness_gym.train.losses import clipped_policy_loss


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.9, 1), (1, 0), (0.8, 0.5)])
def test_gae_is_the_token_by_token_recursion_with_discounts_only_between_turns(gamma, lam):
    torch.manual_seed(0)
    turns, rewards = [torch.randn(size) for size in (3, 1, 4)], [0.5, 0.0, 1.0]
    expected, next_value, advantage = [], 0.0, 0.0
    for turn, reward in zip(turns[::-1], rewards[::-1], strict=True):
        for back, value in enumerate(turn.flip(0)):
            r, g, k = (reward, gamma, lam) if back == 0 else (0, 1, 1)
            advantage = r + g * next_value - value + g * k * advantage
            expected.append(advantage)
            next_value = value
    torch.testing.assert_close(turn_boundary_gae(turns, rewards, gamma, lam), torch.stack(expected[::-1]))


def test_clipping_stops_only_moves_that_have_gone_far_enough():
    logprobs = torch.tensor([1.0, 1.5, 0.5, 1.5, 0.5]).log().requires_grad_()
    advantages = torch.tensor([2.0, 1.0, 1.0, -1.0, -1.0])
    clipped_policy_loss(logprobs, torch.zeros(5), advantages, 0.2).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-2, 0, -0.5, 1.5, 0])
