"""FedAvg, and the strategies that change only how its clients train."""

from typing import Annotated

from pydantic import Field

from fedens.settings import PerRound, Search
from fedens.strategies.client_rules import Observer, Proximal
from fedens.strategies.parts import ClientRule, Ensemble, ServerRule, Strategy
from fedens.strategies.server_rules import Momentum, PopulationMean


class FedAvg(Strategy):
    """The weighted mean of the clients' models (McMahan et al. 2017)."""


class FedProx(Strategy):
    """FedAvg with (mu/2)·‖y − z‖² added to each client's loss (Li et al. 2020)."""

    mu: Annotated[PerRound, Search(1e-3, 1.0, log=True)] = 0.01

    def client_rule(self, ensemble: Ensemble) -> ClientRule:
        return Proximal(self.mu)


class Scaffold(Strategy):
    """Control variates cancel each client's drift (Karimireddy et al. 2020, option II)."""

    server_lr: Annotated[float, Field(gt=0), Search(0.5, 8.0, log=True)] = 1.0

    def client_rule(self, ensemble: Ensemble) -> ClientRule:
        return Observer()

    def server_rule(self, ensemble: Ensemble) -> ServerRule:
        return PopulationMean(Momentum(momentum=0.0, lr=self.server_lr), "drift")
