"""From sums over training rows to the map that scales a model's inputs."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedens.message import Arrays

Floats = NDArray[np.float64]

# In deviations. It bounds what a column that hardly varied in training can do to a model.
FEATURE_LIMIT = 10.0
_WHITENING_RIDGE = 1.0  # ε, in units of the mean eigenvalue


@dataclass(frozen=True)
class Moments:
    """For each feature a count of values, their mean, and their squared distance from it.

    Raw sums of squares would cancel catastrophically on a column such as a timestamp, so parts
    are merged by the formula of Chan, Golub and LeVeque.
    """

    count: Floats
    mean: Floats
    squares: Floats

    @classmethod
    def of(cls, rows: NDArray[Any]) -> Self:
        """The moments of `rows`, of shape (rows, features)."""
        centred = rows.astype(np.float64)
        mean = np.ones(len(rows)) @ centred / max(len(rows), 1)
        centred -= mean
        count = np.full(len(mean), float(len(rows)))
        return cls(count, mean, np.einsum("ij,ij->j", centred, centred))

    @staticmethod
    def total(parts: Iterable["Moments"]) -> "Moments":
        return functools.reduce(Moments.merge, parts)

    def merge(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + gap**2 * self.count * share
        return Moments(count, self.mean + gap * share, squares)

    @property
    def variance(self) -> Floats:
        """Exactly 0 where the values differ by no more than the rounding of their mean."""
        variance = self.squares / np.maximum(self.count, 1)
        return np.where(variance > (1e-12 * self.mean) ** 2, variance, 0.0)

    def to_tensor(self) -> Tensor:
        return torch.from_numpy(np.stack([self.count, self.mean, self.squares]))

    @classmethod
    def from_tensor(cls, stacked: Tensor) -> Self:
        return cls(*stacked.numpy())


@dataclass(frozen=True)
class Scaling:
    """x ↦ clamp((x − centre)·gain, ±limit)·whitener, on flattened rows."""

    centre: Tensor  # (features,) float64
    gain: Tensor  # (features,) float64
    limit: Tensor | None = None  # a scalar
    whitener: Tensor | None = None  # (features, features) float32

    @classmethod
    def uniform(cls, features: int, gain: float) -> Self:
        zeros = torch.zeros(features, dtype=torch.float64)
        return cls(zeros, zeros + gain)

    @classmethod
    def for_features(cls, mean: Floats, variance: Floats) -> Self:
        """Unit variance for each feature. One that never varied becomes 0."""
        # The floor keeps float32's rounding of a large constant from passing for a signal.
        deviation = np.maximum(np.sqrt(variance), 1e-6 * np.abs(mean))
        gain = np.divide(1, deviation, out=np.zeros_like(mean), where=variance > 0)
        return cls(torch.tensor(mean), torch.tensor(gain), torch.tensor(FEATURE_LIMIT))

    @classmethod
    def for_images(cls, mean: Floats, variance: Floats) -> Self:
        """Centred pixels with one deviation, so that a nearly blank corner stays nearly blank."""
        gain = 1 / math.sqrt(variance.mean() or 1.0)
        return cls(torch.tensor(mean), torch.full((len(mean),), gain, dtype=torch.float64))

    def whitened(self, covariance: Tensor) -> Self:
        """This scaling, then (C + ε·mean eig(C)·I)^(−1/2), rescaled to a mean variance of 1."""
        variances, axes = torch.linalg.eigh(covariance)
        if variances.mean() <= 0:
            return self
        gains = (variances + _WHITENING_RIDGE * variances.mean()).rsqrt()
        gains /= (variances * gains**2).mean().sqrt()
        return replace(self, whitener=((axes * gains) @ axes.T).float())

    def __call__(self, x: Tensor) -> Tensor:
        """Rows (rows, features) of any number type, scaled, in float32."""
        precision = torch.promote_types(x.dtype, torch.float32)
        x = ((x.to(precision) - self.centre.to(precision)) * self.gain.to(precision)).float()
        if self.limit is not None:
            x = x.clamp(-self.limit, self.limit)
        return x if self.whitener is None else x @ self.whitener

    def arrays(self) -> Arrays:
        return {name: array for name, array in vars(self).items() if array is not None}


class Scaler(nn.Module):
    """A `Scaling` as a torch module. It takes rows in the model's shape, or flattened."""

    centre: Tensor
    gain: Tensor
    limit: Tensor | None
    whitener: Tensor | None

    def __init__(self, scaling: Scaling, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        for name, array in vars(scaling).items():
            self.register_buffer(name, None if array is None else array.clone())

    def forward(self, x: Tensor | NDArray[Any]) -> Tensor:
        rows = torch.as_tensor(x, device=self.centre.device)
        if rows.shape[1:] == (*self.shape[1:], self.shape[0]) != self.shape and rows.ndim == 4:
            rows = rows.permute(0, 3, 1, 2)
        scaling = Scaling(self.centre, self.gain, self.limit, self.whitener)
        return scaling(rows.reshape(rows.shape[0], len(self.centre))).reshape(-1, *self.shape)
