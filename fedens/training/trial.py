"""Learning how a model behaves by running a copy of it on made-up rows."""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn

from fedens.data.rows import Task
from fedens.errors import InputError
from fedens.models.flow import ADAPTIVE, flows_of
from fedens.models.seeding import seeded
from fedens.training.losses import training_losses
from fedens.training.noise import KeyedDropout
from fedens.training.replica import Traits

ROWS = 4


def made_up_rows(task: Task, rows: int) -> tuple[Tensor, Tensor]:
    x = torch.rand(rows, *task.shape)
    if task.kind == "classification":
        return x, torch.randint(task.output_shape[0], (rows,))
    return x, torch.rand(rows, *task.output_shape)


def traits_of(model: nn.Module, task: Task) -> Traits:
    trial = copy.deepcopy(model)
    for flow in flows_of(trial):
        if flow.solver in ADAPTIVE:  # which might give up on these rows
            flow.solver = "rk4"
    with seeded(0), torch.enable_grad():
        x, y = made_up_rows(task, ROWS)
        generator = torch.get_rng_state()
        try:
            with KeyedDropout(torch.zeros(2, dtype=torch.int32)) as dropout:
                row_bytes = _saved_bytes(trial.train(), task, x, y) // ROWS
                trial.eval()(x)
        except Exception as error:
            raise InputError(
                f"A trial training pass on {ROWS} rows of shape {task.shape} failed with "
                f"{type(error).__name__}: {error}. Check the model's forward method."
            ) from error
        draws = not torch.equal(generator, torch.get_rng_state())
        return Traits(dropout.calls > 0, draws, _takes_channels_last(trial, task, x, y), row_bytes)


def _saved_bytes(model: nn.Module, task: Task, x: Tensor, y: Tensor) -> int:
    """The size of the batch, and of all that autograd keeps besides the parameters."""
    parameters = {p.untyped_storage().data_ptr() for p in model.parameters()}
    sizes = {x.untyped_storage().data_ptr(): x.nbytes}

    def note(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and tensor.untyped_storage().data_ptr() not in parameters:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        training_losses(model, task, x, y)
    return sum(sizes.values())


def _takes_channels_last(model: nn.Module, task: Task, x: Tensor, y: Tensor) -> bool:
    if x.ndim == 4 and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        with suppress(RuntimeError):  # as from view(), which needs the usual layout
            images = x.to(memory_format=torch.channels_last)
            training_losses(model.train(), task, images, y).sum().backward()
            return True
    return False
