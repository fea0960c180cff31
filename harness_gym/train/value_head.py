"""The linear head of PPO's critic, which is fitted by least squares.

Hidden states differ in few directions, and hardly along the ones that tell a return. A few gradient steps
for each batch do not find those.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

_LEAST_VARIANCE = 0.05  # Weights that told states apart by a hair would give wild values to any others.


class States:
    """The hidden states before a batch's sampled tokens, as sums that take no more room for more tokens."""

    def __init__(self, call_lengths: Sequence[int], width: int, device: torch.device) -> None:
        self.lengths = torch.tensor(call_lengths, device=device)
        self.call_of = torch.repeat_interleave(self.lengths)
        self.firsts, self.sums = torch.zeros(2, len(call_lengths), width, device=device)
        self.products = torch.zeros(width, width, device=device)
        self._starts = self.lengths.cumsum(0) - self.lengths

    def add(self, indices: Tensor, hidden: Tensor) -> None:
        indices, states = indices.to(hidden.device), normalize(hidden, dim=-1)
        calls = self.call_of[indices]
        is_first = indices == self._starts[calls]
        self.firsts[calls[is_first]] = states[is_first]
        self.sums.index_put_((calls,), states, accumulate=True)
        self.products.addmm_(states.T, states)

    def join(self, total: Callable[[Tensor], Tensor]) -> None:
        """With those of the other processes."""
        self.firsts, self.sums, self.products = map(total, (self.firsts, self.sums, self.products))


class ValueHead(NamedTuple):
    """A value has a part from the state before its token, and one from the state before its call's first.

    The first has just read what the last action did. Later ones are mostly about the next token.
    """

    token: Tensor
    call: Tensor
    bias: Tensor

    def of_tokens(self, hidden: Tensor) -> Tensor:
        return (normalize(hidden, dim=-1) @ self.token).cpu()

    def of_calls(self, states: States) -> Tensor:
        """For each token."""
        return torch.addmv(self.bias, states.firsts, self.call)[states.call_of].cpu()

    def fitted(self, states: States, errors: Tensor, weight: float, clip: float | None) -> "ValueHead":
        """The head that best makes up for `errors`, which are returns less values, while it stays near this.

        It is a ridge regression of the errors on both states, whose penalty is the states' whole variance
        over `weight`. A call's tokens all have the same return, so their errors differ only as their values
        do, and sums are enough.
        """
        lengths, firsts, sums, count = states.lengths, states.firsts, states.sums, len(errors)
        missed = sums.new_zeros(len(sums)).index_put_((states.call_of,), errors.to(sums), accumulate=True)
        missed /= lengths.clamp(min=1)
        missed = missed.clamp(-clip, clip) if clip else missed
        mean_error = missed @ lengths.float() / count
        repeated, means = firsts * lengths[:, None], sums / lengths.clamp(min=1)[:, None]
        within_calls = states.products @ self.token - sums.T @ (means @ self.token)
        pull = torch.cat([sums.T @ missed - within_calls, repeated.T @ missed]) / count

        centre, across = torch.cat([sums.sum(0), repeated.sum(0)]) / count, sums.T @ firsts
        blocks = [states.products, across], [across.T, repeated.T @ firsts]
        covariance = torch.vstack([torch.hstack(row) for row in blocks])
        covariance.div_(count).addr_(centre, centre, alpha=-1)
        covariance.diagonal().add_(covariance.trace().clamp(min=_LEAST_VARIANCE) / weight)
        change = torch.linalg.solve(covariance, pull - centre * mean_error)
        token, call = change.chunk(2)
        shift = mean_error * weight / (1 + weight) - centre @ change
        return ValueHead(self.token + token, self.call + call, self.bias + shift)
