"""The models whose targets are numbers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedens.models.flow import Flow


class Quadratic(nn.Module):
    """θ⊙x, from θ = 0."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.theta = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.theta * x


class Trajectories(nn.Module):
    """x(0) ↦ x(kT/times) for k = 1, …, times: (rows, dim) → (rows, times, dim).

    Here the flow's `steps` counts the steps between two of those times. It is rounded up until
    every switch falls on a step too.
    """

    def __init__(self, flow: Flow, times: int, augment: int = 0) -> None:
        super().__init__()
        self.flow, self.times, self.augment = flow, times, augment

    def forward(self, x: Tensor) -> Tensor:
        unit = math.lcm(self.times, len(self.flow.pieces)) // self.times
        stride = unit * math.ceil(self.flow.steps / unit)
        path = self.flow.path(nn.functional.pad(x, (0, self.augment)), stride * self.times)
        return path[stride::stride, :, : x.shape[1]].transpose(0, 1)


class Corrected(nn.Module):
    """x′ = known(t, x) + learned(t, x). The known field moves the first `dim` coordinates."""

    def __init__(
        self, known: Callable[[Tensor, Tensor], Tensor], learned: nn.Module, dim: int
    ) -> None:
        super().__init__()
        self.known, self.learned, self.dim = known, learned, dim

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        known = self.known(t, x[:, : self.dim])
        return self.learned(t, x) + nn.functional.pad(known, (0, x.shape[1] - self.dim))
