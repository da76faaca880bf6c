"""The `[local]` table: how a client trains. All strategies share its defaults."""

from typing import Literal

from pydantic import Field

from fedens.settings import Section


class LocalSettings(Section):
    epochs: int = Field(1, ge=1, le=10_000)
    batch_size: int = Field(20, ge=1)
    lr: float | None = Field(None, gt=0)  # by default chosen from the optimiser and the epochs
    lr_decay: float = Field(0.1, ge=0)  # round t, from 0, runs at lr / (1 + lr_decay·t)
    optimizer: Literal["sgd", "adam", "muon"] = "sgd"
    momentum: float = Field(0.0, ge=0, lt=1)
    weight_decay: float | None = Field(None, ge=0)  # by default 1 / (training rows)
    clip: float = Field(2.0, ge=0)  # the largest norm of a batch's gradient; 0 is off
