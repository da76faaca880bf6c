"""Users' arrays and numbers, checked on entry."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedens.errors import InputError

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
# A list, an array, a data frame or a tensor. NumPy's ArrayLike leaves the last two out.
Data = Any


def to_numpy(value: Data) -> np.ndarray:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def finite(name: str, value: Data, *shape: int | str) -> Array:
    """A float64 copy of `value`. In `shape`, a name stands for any length above zero."""
    array = finite_of_any_shape(name, value)
    fits = (isinstance(want, str) or want == n for want, n in zip(shape, array.shape, strict=True))
    if array.ndim != len(shape) or not all(fits):
        wanted = ", ".join(map(str, shape))
        raise InputError(f"{name} has shape {array.shape}. Give it the shape ({wanted}).")
    return array


def finite_of_any_shape(name: str, value: Data) -> Array:
    try:
        array = to_numpy(value).astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a regular array of real numbers: {error}") from error
    if array.size == 0:
        raise InputError(f"{name} is empty, with shape {array.shape}. Give at least one value.")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity. Drop or replace those values.")
    return array


def one_or_each(name: str, value: Data, length: int) -> Array:
    """A vector of `length` values, from that many or from a single one."""
    array = finite_of_any_shape(name, value)
    return np.full(length, array) if array.ndim == 0 else finite(name, array, length)


def increasing(name: str, value: Data) -> Array:
    array = finite(name, value, "times")
    if len(array) < 2 or (np.diff(array) <= 0).any():
        raise InputError(f"{name} must hold two or more values, each above the one before.")
    return array


def positive(**numbers: float) -> None:
    for name, value in numbers.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name} is {value}. Give a finite number above 0.")


def non_negative(**numbers: float) -> None:
    for name, value in numbers.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} is {value}. Give a finite number, 0 or more.")


def counts(least: int = 1, /, **numbers: int) -> None:
    for name, value in numbers.items():
        if not isinstance(value, Integral) or value < least:
            raise InputError(f"{name} is {value!r}. Give a whole number, {least} or more.")
