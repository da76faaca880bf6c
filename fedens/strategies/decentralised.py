"""Strategies without a server. Each client has a model, and hears only its neighbours.

W is the graph's mixing matrix and Λ = I − W its Laplacian. With the clients' weights p, pᵀΛ = 0.
Arrays have a row for each client, and Δ is the result of local training from x.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from fedens.message import Arrays
from fedens.settings import Search
from fedens.strategies.cohort import Cohort
from fedens.strategies.parts import (
    ClientRule,
    ClientUpdate,
    Ensemble,
    Reducer,
    Strategy,
    Unfiltered,
)
from fedens.strategies.reducers import KeepRows

Pull = Callable[[Tensor, float, Tensor], Tensor]  # (a, k, b) ↦ a + k·Λb, as a new array
# The nodes' "model", and any "offset" to their gradients ↦ the clients' "delta" and other rows.
Train = Callable[[Arrays], Arrays]


class GossipRule:
    """One round of the nodes that take part. Here D-PSGD: x ← Wx + Δ."""

    exchanged: ClassVar[int] = 1  # vectors that a node sends to each neighbour in a round

    def init(self, models: Tensor) -> Arrays:
        return {"model": models}

    def step(self, nodes: Arrays, pull: Pull, train: Train, reach: float) -> Arrays:
        """The nodes' next state. A unit gradient moves no client further than `reach`."""
        x = nodes["model"]
        return {"model": pull(x, -1, x).add_(train(nodes)["delta"])}


class Tracking(GossipRule):
    """Clients descend along z = g + c. Then x ← Wx + Δ and c ← c − Λz, from c = 0.

    With one local step this is z⁺ = Wz + g⁺ − g. Σpᵢcᵢ stays 0, so z tracks the mean gradient.
    """

    exchanged = 2

    def init(self, models: Tensor) -> Arrays:
        return {"model": models, "offset": torch.zeros_like(models)}

    def step(self, nodes: Arrays, pull: Pull, train: Train, reach: float) -> Arrays:
        x, c, trained = nodes["model"], nodes["offset"], train(nodes)
        return {"model": pull(x, -1, x).add_(trained["delta"]), "offset": pull(c, -1, trained["z"])}


@dataclass(frozen=True)
class ProportionalIntegral(GossipRule):
    """v ← v + ki·Λx, and x ← x + Δ − kp·Λx − v, from v = 0.

    Σpᵢvᵢ stays 0, so a fixed point has equal models and a mean gradient of 0. v acts as the
    offset v/reach in every local step, and is kept in those units. So the fixed point stays
    exact under several steps, unequal steps and a falling rate.
    """

    kp: float
    ki: float

    def init(self, models: Tensor) -> Arrays:
        return {"model": models, "offset": torch.zeros_like(models)}

    def step(self, nodes: Arrays, pull: Pull, train: Train, reach: float) -> Arrays:
        x = nodes["model"]
        offset = pull(nodes["offset"], self.ki / reach, x)
        delta = train({"model": x, "offset": offset})["delta"]
        return {"model": pull(x, -self.kp, x).add_(delta), "offset": offset}


@dataclass(frozen=True)
class Steered(ClientRule):
    """Trains from the node's model with its offset. With `tracks`, it returns z = g + offset."""

    tracks: bool = False

    def update(self, cohort: Cohort, broadcast: Arrays, state: Arrays) -> ClientUpdate:
        offset = broadcast.get("offset")
        trained = cohort.train(broadcast["model"], offset=offset, track_gradient=self.tracks)
        if trained.mean_gradient is None or offset is None:
            return ClientUpdate(trained.delta)
        return ClientUpdate(trained.delta, rows={"z": trained.mean_gradient.add_(offset)})


class DPSGD(Strategy):
    """Decentralised SGD (Lian et al. 2017). At a constant rate, unlike clients never agree."""

    only_schedule = "gossip"

    weighting: Literal["samples", "uniform"] = "uniform"
    output_filter: Unfiltered = 0.0

    def gossip_rule(self) -> GossipRule:
        return GossipRule()

    def client_rule(self, ensemble: Ensemble) -> ClientRule:
        return Steered()

    def reducer(self, ensemble: Ensemble) -> Reducer:
        return KeepRows()


class GradientTracking(DPSGD):
    """Every client follows an estimate of the mean gradient (Nedić, Olshevsky and Shi 2017)."""

    def gossip_rule(self) -> GossipRule:
        return Tracking()

    def client_rule(self, ensemble: Ensemble) -> ClientRule:
        return Steered(tracks=True)


class PIConsensus(DPSGD):
    """The consensus controller on a graph: as exact as gradient tracking, on half the bytes.

    Without gradients, a mode of Λ with the eigenvalue λ < 2 has the characteristic polynomial
    s² − (2 − kp·λ − ki·λ)·s + 1 − kp·λ, which is stable iff (2·kp + ki)·λ < 4.
    """

    kp: Annotated[float, Field(gt=0, le=1), Search(0.3, 1.0)] = 0.8
    ki: Annotated[float, Field(ge=0, le=1), Search(0.01, 0.5, log=True)] = 0.1
    weighting: Literal["samples", "uniform"] = "samples"

    def gossip_rule(self) -> GossipRule:
        return ProportionalIntegral(self.kp, self.ki)
