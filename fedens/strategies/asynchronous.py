"""Strategies that do not wait for stragglers. The schedule `async` discounts stale updates."""

from typing import Annotated, Literal

from pydantic import Field

from fedens.settings import Search
from fedens.strategies.parts import Ensemble, Reducer, ServerRule, Strategy, Unfiltered
from fedens.strategies.reducers import KeepRows
from fedens.strategies.server_rules import Momentum


class FedBuff(Strategy):
    """z ← z + (server_lr/B)·ΣΔᵢ/√(1 + sᵢ) after B arrivals of staleness sᵢ (Nguyen et al. 2022)."""

    only_schedule = "async"

    server_lr: Annotated[float, Field(gt=0), Search(0.3, 8.0, log=True)] = 1.0
    weighting: Literal["samples", "uniform"] = "uniform"

    def server_rule(self, ensemble: Ensemble) -> ServerRule:
        return Momentum(momentum=0.0, lr=self.server_lr)


class FedAsync(Strategy):
    """z ← (1 − a)·z + a·yᵢ at each arrival, a = mixing/√(1 + sᵢ) (Xie, Koyejo and Gupta 2019)."""

    only_schedule = "async"

    mixing: Annotated[float, Field(gt=0, le=1), Search(0.05, 1.0, log=True)] = 0.6
    weighting: Literal["uniform"] = "uniform"
    output_filter: Unfiltered = 0.0

    def reducer(self, ensemble: Ensemble) -> Reducer:
        return KeepRows()
