"""The built-in vector field."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def uniform_parameter(*shape: int, fan_in: int) -> nn.Parameter:
    """Drawn from U(−1/√fan_in, 1/√fan_in), as `nn.Linear` does."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) * fan_in**-0.5)


class Perceptron(nn.Module):
    """x′ = σ(x·inner + t·time + bias)·outer, a sum of `width` neurons wσ(a·x + ct + b).

    With `timed` it is the semi-autonomous field of Li, Liu, Liverani and Zuazua, with
    width·(2·dim + 2) parameters. Without, `time` is None and the field is autonomous.
    """

    def __init__(self, dim: int, width: int, activation: str = "relu", timed: bool = False) -> None:
        super().__init__()
        self.activation = activation
        self.inner = uniform_parameter(dim, width, fan_in=dim)
        self.bias = uniform_parameter(width, fan_in=dim)
        self.time = uniform_parameter(width, fan_in=dim) if timed else None
        self.outer = uniform_parameter(width, dim, fan_in=width)

    def forward(self, t: Tensor | float, x: Tensor) -> Tensor:
        bias = self.bias if self.time is None else self.bias + t * self.time
        return ACTIVATIONS[self.activation](x @ self.inner + bias) @ self.outer
