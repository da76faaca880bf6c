"""Client rules that hold the clients together."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedens.message import Arrays
from fedens.settings import PerRound, at_round
from fedens.strategies.cohort import Cohort
from fedens.strategies.parts import ClientRule, ClientUpdate


@dataclass(frozen=True)
class Proximal(ClientRule):
    """Adds gain·(y − r) to the gradient, where r is the broadcast model. Neutral at 0."""

    gain: PerRound

    def update(self, cohort: Cohort, broadcast: Arrays, state: Arrays) -> ClientUpdate:
        start, gain = broadcast["model"], at_round(self.gain, cohort.round_index)
        offset = -gain * start if gain else None
        return ClientUpdate(cohort.train(start, gain=gain, offset=offset).delta)


@dataclass(frozen=True, kw_only=True)
class Observer(ClientRule):
    """Estimates each client's own gradient cᵢ, and steers it along the mean c̄ instead.

        gradient += gain·(y − r) + correction·(c̄ − cᵢ)
        cᵢ += rate·(ĝᵢ − cᵢ), and after every round cᵢ ← retention·cᵢ for all clients

    ĝᵢ is the mean of the round's clipped gradients. Under plain SGD that equals SCAFFOLD's
    cᵢ − c̄ − Δᵢ/(Tη), but unlike that quotient it stays right under momentum and Adam.
    Clients report ĝᵢ − cᵢ, from which `PopulationMean("drift")` keeps c̄ on the server.
    """

    gain: PerRound = 0.0
    correction: float = 1.0
    rate: float = 1.0
    retention: float = 1.0

    def init(self, params: Tensor) -> Arrays:
        return {"drift": torch.zeros_like(params), "last_round": params.new_zeros(())}

    def update(self, cohort: Cohort, broadcast: Arrays, state: Arrays) -> ClientUpdate:
        start, gain = broadcast["model"], at_round(self.gain, cohort.round_index)
        # Absent clients' estimates fade here, on their return, so a round never touches them.
        absence = cohort.round_index - state["last_round"].double()
        fading, stored = (self.retention**absence).float()[:, None], state["drift"]

        shared_offset = self.correction * broadcast["drift"] - gain * start
        offset = torch.addcmul(shared_offset, fading, stored, value=-self.correction)
        trained = cohort.train(start, gain=gain, offset=offset, track_gradient=True)

        # In place, since passes over these matrices are most of what the rule costs.
        assert trained.mean_gradient is not None
        gap = torch.addcmul(trained.mean_gradient, fading, stored, value=-1, out=stored)
        drift = trained.mean_gradient.add_(gap, alpha=self.rate - 1)
        changed = {"drift": drift, "last_round": cohort.tensor(cohort.round_index)}
        return ClientUpdate(trained.delta, changed, report={"drift": gap})
