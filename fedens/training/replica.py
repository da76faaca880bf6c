"""A thread's private copy of a model, driven through flat vectors."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedens.data.rows import Task
from fedens.models.flow import flows_of
from fedens.models.layout import Layout
from fedens.models.seeding import seeded
from fedens.training.feed import Keys
from fedens.training.losses import training_losses
from fedens.training.noise import KeyedDropout, key_halves


@dataclass(frozen=True)
class Traits:
    """What a trial of the model showed."""

    drops_out: bool = False  # calls torch's dropout functions
    draws: bool = False  # takes other numbers from torch's global generator
    channels_last: bool = False  # has convolutions, and accepts images in their fastest layout
    row_bytes: int = 0  # kept for the backward pass, for each row of a batch


class ModelCopy:
    """What the plain and the batched copy of a model have in common."""

    def __init__(self, model: nn.Module, task: Task, traits: Traits, device: torch.device) -> None:
        self.model = copy.deepcopy(model).to(device).train()
        self.task, self.traits, self.device = task, traits, device
        self.layout, self.buffer_layout = Layout.of_parameters(model), Layout.of_buffers(model)
        self._flows = [(flow, flow.steps) for flow in flows_of(self.model)]
        for module in self.model.modules():
            if isinstance(module, _BatchNorm):
                module.forward = partial(_batch_norm, module)  # type: ignore[method-assign]

    def prepare(self, *, training: bool, solver_steps: int | None = None) -> None:
        if training != self.model.training:
            self.model.train(training)
        for flow, own_steps in self._flows:
            flow.steps = solver_steps or own_steps

    def evaluations(self) -> int:
        """Of all vector fields, so far."""
        return sum(flow.evaluations for flow, _ in self._flows)


class Replica(ModelCopy):
    """One client's model. Its trainable parameters are views of the vector `params`."""

    def __init__(self, model: nn.Module, task: Task, traits: Traits, device: torch.device) -> None:
        super().__init__(model, task, traits, device)
        self.params = self.layout.read(model).to(device)
        self._leaves = [self.model.get_parameter(entry.name) for entry in self.layout.entries]
        for leaf, view in zip(self._leaves, self.layout.split(self.params).values(), strict=True):
            leaf.data = view
        saved = {entry.name for entry in self.buffer_layout.entries}
        self._unsaved = {n: b.clone() for n, b in self.model.named_buffers() if n not in saved}

    def load(self, params: Tensor, buffers: Tensor) -> None:
        self.params.copy_(params)
        for name, value in self.buffer_layout.split(buffers).items():
            self.model.get_buffer(name).copy_(value)
        # Buffers outside the state dict would otherwise carry one client's data to the next.
        for name, value in self._unsaved.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, value.clone())

    def store_buffers(self, out: Tensor) -> None:
        for entry in self.buffer_layout.entries:
            out[entry.span] = self.model.get_buffer(entry.name).detach().reshape(-1)

    def outputs(self, x: Tensor, key: Keys) -> Tensor:
        with self._noise(key):
            return self.model(self._laid_out(x))

    def backward(self, x: Tensor, y: Tensor, key: Keys, out: Tensor, rows: int = 0) -> Tensor:
        """The batch's summed loss. Its gradient, divided by `rows` or else len(x), goes to `out`."""
        with torch.enable_grad():
            with self._noise(key):
                total = training_losses(self.model, self.task, self._laid_out(x), y).sum()
            if not total.requires_grad:  # this batch met frozen parameters only
                out.zero_()
                return total
            weight = torch.full_like(total, 1 / (rows or len(x)))
            parts = torch.autograd.grad(total, self._leaves, weight, materialize_grads=True)
        torch.cat([part.to_dense().reshape(-1) for part in parts], out=out)
        return total.detach()

    def _laid_out(self, x: Tensor) -> Tensor:
        return x.to(memory_format=torch.channels_last) if self.traits.channels_last else x

    def _noise(self, key: Keys) -> AbstractContextManager[None]:
        return self._keyed(key) if self.traits.drops_out or self.traits.draws else nullcontext()

    @contextmanager
    def _keyed(self, key: Keys) -> Iterator[None]:
        with ExitStack() as stack:
            if self.traits.draws:
                stack.enter_context(seeded(int(key[0]), self.device))
            if self.traits.drops_out:
                stack.enter_context(KeyedDropout(key_halves(key, self.device)[0]))
            yield


def _batch_norm(layer: _BatchNorm, x: Tensor) -> Tensor:
    """One value for each channel has no variance, so it is normalised as in evaluation."""
    if x.numel() > x.shape[1]:
        return type(layer).forward(layer, x)
    mean, variance = layer.running_mean, layer.running_var
    if mean is None:
        mean, variance = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
    return nn.functional.batch_norm(x, mean, variance, layer.weight, layer.bias, eps=layer.eps)
