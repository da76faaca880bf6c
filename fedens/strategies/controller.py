"""A strategy's parts, joined for one federation: what workers and schedules call."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedens.data.rows import Indices
from fedens.errors import InputError
from fedens.message import Arrays, nest, unnest
from fedens.strategies.parts import (
    Aggregate,
    ClientRule,
    ClientUpdate,
    Ensemble,
    Reducer,
    ServerRule,
    Strategy,
)
from fedens.strategies.server_rules import OutputFilter
from fedens.strategies.tally import Tally, weighted_sum


@dataclass(frozen=True)
class Controller:
    client_rule: ClientRule
    reducer: Reducer
    server_rule: ServerRule
    uniform: bool

    @classmethod
    def of(cls, strategy: Strategy, ensemble: Ensemble) -> Self:
        server_rule = strategy.server_rule(ensemble)
        if strategy.output_filter:
            server_rule = OutputFilter(server_rule, strategy.output_filter)
        uniform = strategy.weighting == "uniform"
        return cls(strategy.client_rule(ensemble), strategy.reducer(ensemble), server_rule, uniform)

    def weights(self, sizes: Indices) -> NDArray[np.float64]:
        return (np.minimum(sizes, 1) if self.uniform else sizes).astype(np.float64)

    def summarise(self, update: ClientUpdate, weights: Tensor, ids: Indices) -> Tally:
        """A cohort's part of the round's `Aggregate`."""
        partial = self.reducer.partial(update.delta, weights)
        reports = {name: weighted_sum(weights, rows) for name, rows in update.report.items()}
        sums = {
            "weight": weights.sum(),
            "clients": weights.new_tensor(len(ids)),
            "square_norm": weights @ update.delta.norm(dim=1).double().square(),
            **nest("report", reports),
            **partial.sums,
        }
        if "delta" not in sums:
            sums["delta"] = weighted_sum(weights, update.delta)
        client = torch.as_tensor(ids, device=weights.device)
        return Tally(sums, partial.rows | {"client": client} if partial.rows else {})

    def aggregate(
        self, merged: Tally, total_weight: float, round_index: int, lr: float
    ) -> Aggregate:
        weight = merged.sums["weight"]
        reports = unnest("report", merged.sums)
        return Aggregate(
            delta=self.reducer.finish(merged),
            report={name: (total / weight).float() for name, total in reports.items()},
            square_norm=(merged.sums["square_norm"] / weight).float(),
            clients=int(merged.sums["clients"]),
            share=float(weight) / total_weight,
            round_index=round_index,
            lr=lr,
        )

    def step(self, state: Arrays, aggregate: Aggregate) -> Arrays:
        """The server's next state."""
        changed = self.server_rule.step(state, aggregate)
        if not (isinstance(changed, dict) and all(map(torch.is_tensor, changed.values()))):
            raise InputError(
                "A server rule's step must return a dict of tensors, so that its state can be "
                "checkpointed. Wrap numbers in torch.tensor()."
            )
        return state | changed


def disagreement(merged: Tally) -> float:
    """The weighted RMS distance of the clients' models from their mean: √(E‖Δ‖² − ‖EΔ‖²)."""
    sums = merged.sums
    if sums["clients"] == 1:
        return 0.0
    variance = (sums["square_norm"] - sums["delta"] @ sums["delta"] / sums["weight"]) / sums[
        "weight"
    ]
    return float(variance.clamp_min(0).sqrt())


def signals(state: Arrays) -> dict[str, float]:
    return {name: float(value) for name, value in state.items() if value.ndim == 0}
