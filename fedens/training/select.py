"""Choosing a trainer, by rule and never by timing, so that a run can be repeated exactly."""

from torch import nn

from fedens.data.rows import Task
from fedens.errors import InputError, unknown
from fedens.training.loop import LoopTrainer
from fedens.training.plan import Trainer
from fedens.training.settings import LocalSettings

TRAINERS = ("auto", "fused", "cohort", "loop")


def choose_trainer(
    model: nn.Module,
    task: Task,
    local: LocalSettings,
    *,
    requested: str = "auto",
    device: str = "cpu",
    augment: bool = False,
) -> tuple[Trainer, str]:
    """The fastest trainer that can serve, or the one requested, and the reason in words."""
    if requested not in TRAINERS:
        raise unknown("trainer", requested, TRAINERS)
    if requested == "loop":
        return LoopTrainer(model, task, local, device=device, augment=augment), "as requested"
    from fedens.training.fused import FusedTrainer, fused_obstacle

    obstacle = fused_obstacle(model, task, local)
    if requested in ("auto", "fused") and not obstacle and not augment and device == "cpu":
        return FusedTrainer(model, task, local), "the compiled kernel serves this model"
    if requested == "fused":
        raise InputError(f"The trainer 'fused' cannot serve this run: {obstacle}.")
    return LoopTrainer(model, task, local, device=device, augment=augment), str(obstacle)
