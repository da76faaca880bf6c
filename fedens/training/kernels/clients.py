"""Takes each client of a cohort through all its local steps, so its weights stay in cache."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedens.data.rows import Indices
from fedens.training.batches import shuffle
from fedens.training.kernels.compiling import entry_point, inner, reordered
from fedens.training.kernels.interpreter import copy, run
from fedens.training.kernels.program import Floats, Machine
from fedens.training.kernels.vectors import flush_denormals, restore_denormals


class Job(NamedTuple):
    """A `Plan` for `Members`, as arrays. A vector that all share has one row, and one that is
    not wanted has no columns.
    """

    x: Floats  # (rows, features)
    labels: Indices
    first_rows: Indices  # (clients,)
    sizes: Indices
    keys: NDArray[np.uint64]
    start: Floats  # (1 or clients, size)
    lr: Floats
    steps: Indices
    gain: Floats
    offset: Floats  # (1 or clients, size or 0)
    first_epoch: int
    batch_size: int
    clip: float  # 0 is off
    momentum: float
    velocity: Floats  # (size or 0,) scratch
    order: Indices  # (largest client,) scratch
    delta: Floats  # (clients, size or 0) result
    loss: Floats  # (clients,) result
    mean_gradient: Floats  # (clients, size or 0) result


@entry_point
def train_clients(machine: Machine, job: Job, clients: Indices) -> None:
    """Fill in the results of the given clients."""
    mode, no_logits = flush_denormals(), job.x[:0]
    weights, gradient, velocity = machine.weights, machine.gradient, job.velocity
    for client in clients:
        start, offset = job.start[client % len(job.start)], job.offset[client % len(job.offset)]
        mean_gradient, steps = job.mean_gradient[client], job.steps[client]
        copy(weights, start, len(weights))
        _clear(velocity)
        _clear(mean_gradient)
        order = job.order[: job.sizes[client]]
        epoch, position, loss, rows_seen = job.first_epoch, len(order), 0.0, 0
        for _ in range(steps):
            if position >= len(order):
                shuffle(order, job.keys[client], epoch)
                for i in range(len(order)):
                    order[i] += job.first_rows[client]
                epoch, position = epoch + 1, 0
            batch = order[position : position + job.batch_size]
            loss += run(machine, job.x, job.labels, batch, no_logits)
            position, rows_seen = position + len(batch), rows_seen + len(batch)

            scale = _clip_scale(gradient, job.clip) if job.clip else np.float32(1)
            lr, gain, momentum = job.lr[client], job.gain[client], np.float32(job.momentum)
            _descend(
                weights,
                gradient,
                scale,
                lr,
                gain,
                offset,
                momentum,
                velocity,
                mean_gradient,
                np.float32(1 / steps),
            )

        job.loss[client] = loss / max(rows_seen, 1)
        delta = job.delta[client]
        for i in range(len(delta)):
            delta[i] = weights[i] - start[i]
    restore_denormals(mode)


@reordered
def _clip_scale(gradient: Floats, clip: float) -> np.float32:
    squares = np.float32(0)
    for i in range(len(gradient)):
        squares += gradient[i] * gradient[i]
    norm = math.sqrt(squares)
    return np.float32(1 if norm <= clip else clip / norm)


@inner
def _descend(
    weights: Floats,
    gradient: Floats,
    scale: np.float32,
    lr: np.float32,
    gain: np.float32,
    offset: Floats,
    momentum: np.float32,
    velocity: Floats,
    mean_gradient: Floats,
    share: np.float32,
) -> None:
    """One step of the plan, in one pass. LLVM moves the tests out of the loop."""
    for i in range(len(weights)):
        clipped = scale * gradient[i]
        if len(mean_gradient):
            mean_gradient[i] += share * clipped
        bracket = clipped + gain * weights[i]
        if len(offset):
            bracket += offset[i]
        if len(velocity):
            bracket += momentum * velocity[i]
            velocity[i] = bracket
        weights[i] -= lr * bracket


@inner
def _clear(values: Floats) -> None:
    for i in range(len(values)):
        values[i] = 0
