"""What the server and every worker each build from a job, once the task is known."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from fedens.data.rows import Task
from fedens.errors import InputError
from fedens.federation.job import Job
from fedens.models.catalogue import build_model
from fedens.models.layout import Layout
from fedens.strategies.controller import Controller
from fedens.strategies.parts import Ensemble
from fedens.training.plan import Trainer
from fedens.training.select import choose_trainer


@dataclass(frozen=True)
class Learner:
    task: Task
    model: nn.Module
    params: Tensor  # initial
    buffers: Tensor  # initial
    trainer: Trainer
    trainer_reason: str
    ensemble: Ensemble
    controller: Controller

    @classmethod
    def of(cls, job: Job, task: Task, clients: int) -> Self:
        experiment = job.experiment
        device = choose_device(experiment.runtime.device)
        model = build_model(experiment.model, task, experiment.seed, job.given_model).to(device)
        layout = Layout.of_parameters(model)
        params, buffers = layout.read(model), Layout.of_buffers(model).read(model).to(device)
        trainer, reason = choose_trainer(
            model,
            task,
            experiment.local,
            requested=experiment.runtime.trainer,
            device=device,
            augment=experiment.data.augment,
        )
        cohort_size = experiment.schedule.cohort_size(clients)
        ensemble = Ensemble(layout, clients, cohort_size, experiment.local)
        controller = Controller.of(job.strategy, ensemble)
        return cls(task, model, params, buffers, trainer, reason, ensemble, controller)

    @property
    def device(self) -> str:
        return str(self.params.device)

    @property
    def is_personal(self) -> bool:
        """Whether clients are scored on models of their own."""
        rule = self.controller.client_rule
        state = {name: value[None] for name, value in rule.init(self.params).items()}
        return rule.personal_models(self.params, state) is not None


def choose_device(requested: str) -> str:
    # CUDA has never been run, so nobody gets it without asking.
    if requested in ("auto", "cpu"):
        return "cpu"
    if (torch.device(requested).index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"runtime.device = {requested!r}, but torch sees {torch.cuda.device_count()} CUDA "
            "devices here. Use --device cpu, or install a CUDA build of torch."
        )
    return requested
