"""A model's numbers as flat vectors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


@dataclass(frozen=True)
class Layout:
    """Where each named tensor lies in a float32 vector. A cohort stacks such vectors as rows.

    A model has two layouts. Strategies control the trainable parameters. Buffers, such as
    BatchNorm's statistics, are only ever averaged: momentum or noise could make a variance
    negative. Frozen parameters are in neither, and never travel.
    """

    entries: tuple[Entry, ...]
    size: int

    @classmethod
    def of_parameters(cls, model: nn.Module) -> Self:
        return cls._of((name, p) for name, p in model.named_parameters() if p.requires_grad)

    @classmethod
    def of_buffers(cls, model: nn.Module) -> Self:
        persistent = model.state_dict()
        return cls._of((name, b) for name, b in model.named_buffers() if name in persistent)

    @classmethod
    def _of(cls, tensors: Iterable[tuple[str, Tensor]]) -> Self:
        entries, size = [], 0
        for name, tensor in tensors:
            entries.append(Entry(name, tuple(tensor.shape), tensor.dtype, size))
            size += tensor.numel()
        return cls(tuple(entries), size)

    def read(self, model: nn.Module) -> Tensor:
        """A copy of the model's values, as one vector."""
        tensors = model.state_dict()
        flat = [tensors[entry.name].reshape(-1).float() for entry in self.entries]
        return torch.cat(flat) if flat else torch.zeros(0)

    def write(self, model: nn.Module, vector: Tensor) -> None:
        """Set the model's values from one vector."""
        tensors = model.state_dict()
        for name, value in self.split(vector).items():
            tensors[name].copy_(value)

    def split(self, vectors: Tensor) -> dict[str, Tensor]:
        """(..., size) → name → (..., *shape): views, but for integers, which are rounded."""
        tensors = {}
        for entry in self.entries:
            value = vectors[..., entry.span].reshape((*vectors.shape[:-1], *entry.shape))
            is_float = entry.dtype.is_floating_point
            tensors[entry.name] = value if is_float else value.round().to(entry.dtype)
        return tensors
