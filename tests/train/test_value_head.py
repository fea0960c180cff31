"""The critic's head, against least squares on a table with a row for each token."""

import pytest
import torch
from torch.nn.functional import normalize

from harness_gym.train.value_head import States, ValueHead

WIDTH = 6


def batch(seed, lengths, parts=3):
    """The hidden states arrive in shuffled parts, as from passes over prefix trees."""
    random = torch.Generator().manual_seed(seed)
    hidden = 5 + 3 * torch.randn(sum(lengths), WIDTH, generator=random)
    states = States(lengths, WIDTH, hidden.device)
    for indices in torch.randperm(len(hidden), generator=random).chunk(parts):
        states.add(indices, hidden[indices])
    return hidden, states, random


def table(hidden, lengths):
    rows = [torch.cat([call, call[:1].expand_as(call)], 1) for call in normalize(hidden).split(lengths)]
    return torch.cat(rows).double()


def values(head, hidden, states):
    return head.of_tokens(hidden) + head.of_calls(states)


def new_head():
    return ValueHead(torch.zeros(WIDTH), torch.zeros(WIDTH), torch.zeros(()))


@pytest.mark.parametrize("seed", range(20))
def test_a_fit_is_the_least_squares_of_the_errors_and_of_the_change(seed):
    lengths = [2, *torch.randint(7, [3 + seed], generator=torch.Generator().manual_seed(seed)).tolist()]
    hidden, states, random = batch(seed, lengths)
    head = ValueHead(*(torch.randn(size, generator=random) for size in (WIDTH, WIDTH, ())))
    returns = torch.randn(len(lengths), generator=random).repeat_interleave(torch.tensor(lengths))
    rows, weight = table(hidden, lengths), 0.5 * 2 ** (seed % 10)
    before = rows @ torch.cat(head[:2]).double() + head.bias
    torch.testing.assert_close(values(head, hidden, states), before.float())

    errors, centred = returns - before, rows - rows.mean(0)
    penalty = torch.eye(2 * WIDTH) * (centred.square().sum() / weight).sqrt()
    targets = torch.cat([errors, torch.zeros(2 * WIDTH)])
    change = torch.linalg.lstsq(torch.cat([centred, penalty]), targets).solution
    expected = before + centred @ change + errors.mean() * weight / (1 + weight)
    fitted = head.fitted(states, errors.float(), weight, None)
    torch.testing.assert_close(values(fitted, hidden, states), expected.float(), atol=1e-3, rtol=0)


def test_what_only_a_calls_first_state_shows_is_known_at_all_its_tokens_in_the_next_batch():
    def played(seed):
        hidden, states, _ = batch(seed, [10] * 64)
        return hidden, states, normalize(hidden)[::10, 0].repeat_interleave(10)

    _, states, returns = played(0)
    head = new_head().fitted(states, returns, 2 * 64, None)
    hidden, states, returns = played(1)
    assert (returns - values(head, hidden, states)).var() < 0.05 * returns.var()


def test_states_that_hardly_differ_do_not_make_the_values_of_others_wild():
    hidden, states = torch.ones(4, WIDTH), States([1] * 4, WIDTH, torch.device("cpu"))
    hidden[::2, 0] += 0.04
    states.add(torch.arange(4), hidden)
    head = new_head().fitted(states, torch.tensor([1.0, 0, 1, 0]), 2 * 4, None)
    others, states, _ = batch(0, [3] * 20)
    assert (values(head, others, states) - 0.5).abs().max() < 1


def test_a_clip_limits_what_is_made_up_for():
    hidden, states, _ = batch(0, [3, 4, 5])
    head = new_head().fitted(states, torch.full([12], 9.0), 1000, 0.25)
    assert values(head, hidden, states).tolist() == pytest.approx([0.25] * 12, abs=1e-3)


def test_equal_states_get_their_mean_return():
    hidden, states = torch.ones(4, WIDTH), States([1] * 4, WIDTH, torch.device("cpu"))
    states.add(torch.arange(4), hidden)
    head = new_head().fitted(states, torch.tensor([1.0, 0, 0, 0]), 1000, None)
    assert values(head, hidden, states).tolist() == pytest.approx([0.25] * 4, abs=1e-3)
    assert torch.cat(head[:2]).norm() < 0.1
