"""The `[local]` table: how a client trains. All strategies share its defaults."""

from typing import Literal

from pydantic import Field

from fedens.settings import PerRound, Section

_RATE_PER_ROUND = {"sgd": 0.1, "adam": 0.01, "muon": 0.02}


class LocalSettings(Section):
    epochs: int = Field(default=1, ge=1, le=10_000)
    batch_size: int = Field(default=20, ge=1, le=10**9)
    lr: float | None = Field(default=None, gt=0)
    lr_decay: float = Field(default=0.1, ge=0)
    optimizer: Literal["sgd", "adam", "muon"] = "sgd"
    momentum: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: PerRound | None = None  # by default 1 / (training rows)
    clip: float = Field(default=2.0, ge=0)  # the largest norm of a batch's gradient; 0 is off

    def rate(self, round_index: int) -> float:
        """lr / (1 + lr_decay·t) in round t, from 0.

        The default lr keeps the distance that a client covers in a round the same, whatever its
        epochs and momentum.
        """
        lr = self.lr
        if lr is None:
            damping = 1 - self.momentum if self.optimizer == "sgd" else 1
            lr = _RATE_PER_ROUND[self.optimizer] * damping / self.epochs
        return lr / (1 + self.lr_decay * round_index)
