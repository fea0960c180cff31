"""The critic: what return to expect, before each sampled token."""

import torch
from torch import Tensor


class ValueHead(torch.nn.Module):
    """A linear head on the actor's last hidden state. It costs no pass of its own, and trains only itself."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(hidden_size))
        self.bias = torch.nn.Parameter(torch.zeros(()))

    def forward(self, hidden: Tensor) -> Tensor:
        # Scaled so that one step of Adam moves a value by at most about the learning rate, in any model.
        features = torch.nn.functional.normalize(hidden.detach(), dim=-1) / len(self.weight) ** 0.5
        return torch.matmul(features, self.weight) + self.bias
