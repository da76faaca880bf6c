"""Synchronous rounds: sample, broadcast, train, aggregate."""

from typing import Any

import numpy as np
from torch import Tensor

from fedens.data.rows import Indices
from fedens.federation.server import Server
from fedens.message import Arrays
from fedens.randomness import keyed_generator
from fedens.strategies.controller import disagreement, signals


class Rounds:
    """The state is the server rule's, and the model's buffers."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.controller = server.learner.controller
        self.eligible = np.flatnonzero(server.roster.rows["train"])

    def init(self, params: Tensor, buffers: Tensor) -> Arrays:
        return self.controller.server_rule.init(params) | {"buffers": buffers}

    def output(self, state: Arrays) -> tuple[Tensor, Tensor]:
        return self.controller.server_rule.output(state), state["buffers"]

    def step(self, state: Arrays, round_index: int) -> tuple[Arrays, dict[str, Any]]:
        broadcast = self.controller.server_rule.broadcast(state)
        merged = self.server.train(
            round_index, self.sample(round_index), broadcast, state["buffers"]
        )
        lr = self.server.experiment.local.rate(round_index)
        aggregate = self.controller.aggregate(merged, self.server.total_weight, round_index, lr)

        sums = merged.sums
        state = self.controller.step(state, aggregate)
        state["buffers"] = (sums["buffers"] / sums["weight"]).float()
        download = sum(array.nbytes for array in (*broadcast.values(), state["buffers"]))
        return state, {
            "clients": aggregate.clients,
            "train_loss": float(sums["loss"] / sums["weight"]),
            "disagreement": disagreement(merged),
            "bytes_up": int(sums["bytes_up"]),
            "bytes_down": aggregate.clients * download,
            "nfe": int(sums["nfe"]),
            "local_batches": int(sums["batches"]),
            **signals(state),
        }

    def sample(self, round_index: int) -> Indices:
        count = self.server.learner.ensemble.clients_per_round
        if count >= len(self.eligible):
            return self.eligible
        generator = keyed_generator(self.server.experiment.seed, "sample", round_index)
        return np.sort(generator.choice(self.eligible, count, replace=False, shuffle=False))
