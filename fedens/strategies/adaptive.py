"""A step size for each coordinate of the server's model (Reddi et al. 2021, algorithm 2)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedens.message import Arrays
from fedens.settings import Search
from fedens.strategies.parts import Aggregate, Ensemble, ServerRule, Strategy

ServerRate = Annotated[float, Field(gt=0), Search(1e-3, 1.0, log=True)]
FirstDecay = Annotated[float, Field(ge=0, lt=1), Search(0.0, 0.97)]
SecondDecay = Annotated[float, Field(ge=0, lt=1), Search(0.8, 0.999)]


@dataclass(frozen=True, kw_only=True)
class AdaptiveStep(ServerRule):
    """m ← β₁·m + (1 − β₁)·Δ, v ← next_power(v, Δ²), z ← z + lr·m/(√v + τ), from v = τ².

    As in the paper, neither moment is corrected for its bias.
    """

    lr: float
    beta1: float
    tau: float
    next_power: Callable[[Tensor, Tensor], Tensor]

    def init(self, params: Tensor) -> Arrays:
        power = torch.full_like(params, self.tau**2)
        return {"model": params, "velocity": torch.zeros_like(params), "power": power}

    def step(self, state: Arrays, aggregate: Aggregate) -> Arrays:
        velocity = aggregate.delta.lerp(state["velocity"], self.beta1)
        power = self.next_power(state["power"], aggregate.delta.square())
        model = state["model"].addcdiv(velocity, power.sqrt() + self.tau, value=self.lr)
        return {"model": model, "velocity": velocity, "power": power}


class FedAdagrad(Strategy):
    """v ← v + Δ²."""

    server_lr: ServerRate = 0.1
    beta1: FirstDecay = 0.0
    tau: Annotated[float, Field(ge=1e-15), Search(1e-5, 0.1, log=True)] = 1e-3

    def server_rule(self, ensemble: Ensemble) -> ServerRule:
        return AdaptiveStep(
            lr=self.server_lr, beta1=self.beta1, tau=self.tau, next_power=self._next_power
        )

    def _next_power(self, power: Tensor, square: Tensor) -> Tensor:
        return power + square


class FedAdam(FedAdagrad):
    """v ← β₂·v + (1 − β₂)·Δ²."""

    server_lr: ServerRate = 0.01
    beta1: FirstDecay = 0.9
    beta2: SecondDecay = 0.99

    def _next_power(self, power: Tensor, square: Tensor) -> Tensor:
        return square.lerp(power, self.beta2)


class FedYogi(FedAdam):
    """v ← v − (1 − β₂)·Δ²·sign(v − Δ²)."""

    def _next_power(self, power: Tensor, square: Tensor) -> Tensor:
        return power - (1 - self.beta2) * square * (power - square).sign()
