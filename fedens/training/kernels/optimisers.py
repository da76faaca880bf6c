"""The step y ← y − lr·optimiser[clip(g) + gain·y + offset], as `training.descent` defines it.

Each loop is one pass over the weights. LLVM moves the tests of lengths out of it.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedens.models.layout import Layout
from fedens.training.descent import ADAM_BETAS, ADAM_EPSILON, MUON_MOMENTUM
from fedens.training.kernels.compiling import inner, reordered
from fedens.training.kernels.pointwise import Floats
from fedens.training.settings import LocalSettings

_ONE = np.float32(1)


class Optimiser(NamedTuple):
    """Settings, and room for the state. State that an optimiser does not keep is empty."""

    clip: float  # 0 is off
    momentum: float
    power_decay: float
    epsilon: float
    velocity: Floats
    power: Floats
    is_polar: NDArray[np.bool_]  # the entries of the matrices that Muon orthogonalises


class Step(NamedTuple):
    """What a plan sets for one client. A vector that it does not use is empty."""

    lr: np.float32
    gain: np.float32
    offset: Floats
    offset_scale: np.float32
    offset_row: Floats
    mean_gradient: Floats
    share: np.float32  # of each step in that mean


def new_optimiser(local: LocalSettings, layout: Layout) -> Optimiser:
    momentum = (
        local.momentum
        or {"sgd": 0.0, "adam": ADAM_BETAS[0], "muon": MUON_MOMENTUM}[local.optimizer]
    )
    power = np.empty(0 if local.optimizer == "sgd" else layout.size, np.float32)
    is_polar = np.zeros(len(power), np.bool_)
    if local.optimizer == "muon":
        for entry in layout.entries:
            is_polar[entry.span] = len(entry.shape) > 1
    velocity = np.empty(layout.size if momentum else 0, np.float32)
    return Optimiser(
        float(local.clip), float(momentum), ADAM_BETAS[1], ADAM_EPSILON, velocity, power, is_polar
    )


@inner
def sgd_step(weights: Floats, gradient: Floats, step: Step, optimiser: Optimiser) -> None:
    scale = _clip_scale(gradient, optimiser.clip)
    velocity, momentum = optimiser.velocity, np.float32(optimiser.momentum)
    for i in range(len(weights)):
        direction = _bracket(scale * gradient[i], weights[i], step, i)
        if len(velocity):
            direction += momentum * velocity[i]
            velocity[i] = direction
        weights[i] -= step.lr * direction


@inner
def adapt(weights: Floats, gradient: Floats, step: Step, optimiser: Optimiser, count: int) -> None:
    """Replace the gradient of step `count`, from 1, by Adam's direction.

    Muon's matrices get Nesterov's momentum instead, whose polar factor is still to be taken.
    """
    scale = _clip_scale(gradient, optimiser.clip)
    first, second = optimiser.momentum, optimiser.power_decay
    first_rate, second_rate = np.float32(1 - first), np.float32(1 - second)
    first_bias, second_bias = np.float32(1 - first**count), np.float32(1 - second**count)
    epsilon = np.float32(optimiser.epsilon)
    for i in range(len(weights)):
        bracket = _bracket(scale * gradient[i], weights[i], step, i)
        velocity = optimiser.velocity[i] + first_rate * (bracket - optimiser.velocity[i])
        power = optimiser.power[i] + second_rate * (bracket * bracket - optimiser.power[i])
        optimiser.velocity[i], optimiser.power[i] = velocity, power
        adam = velocity / (first_bias * (np.sqrt(power * (_ONE / second_bias)) + epsilon))
        ahead = velocity + first_rate * (bracket - velocity)
        gradient[i] = ahead if optimiser.is_polar[i] else adam


@inner
def move(weights: Floats, direction: Floats, lr: np.float32) -> None:
    for i in range(len(weights)):
        weights[i] -= lr * direction[i]


@inner
def _bracket(clipped: np.float32, weight: np.float32, step: Step, i: int) -> np.float32:
    if len(step.mean_gradient):
        step.mean_gradient[i] += step.share * clipped
    bracket = clipped + step.gain * weight
    if len(step.offset_row):
        return bracket + (step.offset[i] + step.offset_scale * step.offset_row[i])
    return bracket + step.offset[i] if len(step.offset) else bracket


@reordered
def _clip_scale(gradient: Floats, clip: float) -> np.float32:
    if not clip:
        return _ONE
    squares = np.float32(0)
    for i in range(len(gradient)):
        squares += gradient[i] * gradient[i]
    norm = math.sqrt(squares)
    return _ONE if norm <= clip else np.float32(clip / norm)
