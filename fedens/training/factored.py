"""A wide `nn.Linear`'s weight gradient, kept as the two thin matrices whose product it is.

On a short batch, writing that gradient out and reading it back is much of a step's time.
From its factors, one product adds it straight into the weight.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

FEWEST_WEIGHTS = 350_000  # a smaller gradient stays in cache, and the Python here costs more


class Factors(NamedTuple):
    """The gradient leftᵀ·right."""

    left: Tensor  # (rows, outputs): the gradient of the layer's outputs
    right: Tensor  # (rows, inputs): its inputs

    def norm(self) -> Tensor:
        """‖LᵀR‖² = ⟨LLᵀ, RRᵀ⟩, which rounding may leave just below 0."""
        return (self.left @ self.left.T).mul_(self.right @ self.right.T).sum().relu_().sqrt_()

    def to_dense(self) -> Tensor:
        return self.left.T @ self.right


# A gradient by parameter. It leaves out those that were not used, and a tensor may be sparse.
Parts = dict[str, Tensor | Factors]


def wide_layers(model: nn.Module) -> list[tuple[str, nn.Linear]]:
    """Each with the name of its weight, which tied layers share."""
    names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    plain = (m for m in model.modules() if type(m) is nn.Linear and "forward" not in vars(m))
    return [
        (names[id(layer.weight)], layer)
        for layer in plain
        if id(layer.weight) in names and layer.weight.numel() >= FEWEST_WEIGHTS
    ]


class Factoring:
    """Takes over the forward method of `layers`, which belong to one thread."""

    def __init__(self, layers: list[tuple[str, nn.Linear]]) -> None:
        self._active = False
        self._notes: defaultdict[str, list[Factors]] = defaultdict(list)
        for name, layer in layers:
            layer.forward = partial(self._forward, name, layer)  # type: ignore[method-assign]

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """A pass within this gives those weights no `grad`. Call `completed` after its backward."""
        self._active = True
        try:
            yield
        finally:
            self._active = False
            self._notes.clear()  # of derivatives that the model took for its own use

    def completed(self, parts: Parts) -> Parts:
        """`parts`, with what the backward pass left out."""
        while self._notes:
            name, notes = self._notes.popitem()
            # Copies, because an input may be a parameter, which the step is about to change.
            factors = Factors(*map(torch.cat, zip(*notes, strict=True)))
            if name in parts:
                parts[name] = factors.to_dense().add_(parts[name].to_dense())
            else:
                (rows, outputs), inputs = factors.left.shape, factors.right.shape[1]
                parts[name] = factors if _is_thin(rows, outputs, inputs) else factors.to_dense()
        return parts

    def _forward(self, name: str, layer: nn.Linear, input: Tensor) -> Tensor:
        if self._active and input.ndim == 2 and _is_thin(len(input), *layer.weight.shape):
            return _Linear.apply(input, layer.weight, layer.bias, self._notes, name)
        return nn.Linear.forward(layer, input)


def _is_thin(rows: int, outputs: int, inputs: int) -> bool:
    """Whether `Factors.norm` costs less than the passes over the weight that it saves."""
    return rows**2 * (outputs + inputs) <= 8 * outputs * inputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *place: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.place = place
        return nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (notes, name), (gradient,) = ctx.saved_tensors, ctx.place, gradients
        notes[name].append(Factors(gradient.detach(), x.detach()))
        by_x = gradient @ weight if ctx.needs_input_grad[0] else None
        return by_x, None, gradient.sum(0) if ctx.needs_input_grad[2] else None, None, None
