"""The flow of a piecewise vector field."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Flow(nn.Module):
    """x(0) ↦ x(horizon), where x′ = pieces[l](t, x) on the l-th of equal intervals.

    The pieces are integrated one after another, so no step straddles a switch. A fixed-grid
    solver takes ⌈steps / pieces⌉ steps in each.
    """

    def __init__(
        self, pieces: Iterable[nn.Module], horizon: float = 1.0, solver: str = "rk4", steps: int = 4
    ) -> None:
        super().__init__()
        self.pieces = nn.ModuleList(pieces)
        self.horizon, self.solver, self.steps = horizon, solver, steps

    def forward(self, x: Tensor) -> Tensor:
        return self.path(x)[-1]

    def path(self, x: Tensor) -> Tensor:
        """The state at the start and after each step: (1 + steps taken, *x.shape)."""
        from torchdiffeq import odeint

        steps = math.ceil(self.steps / len(self.pieces))
        span = self.horizon / len(self.pieces)
        states = [x]
        for index, piece in enumerate(self.pieces):
            grid = torch.linspace(index * span, (index + 1) * span, steps + 1, dtype=x.dtype)
            states.extend(odeint(piece, states[-1], grid.to(x.device), method=self.solver)[1:])
        return torch.stack(states)
