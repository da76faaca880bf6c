"""Runs a program on rows of data."""

from typing import Any

import numpy as np

from fedens.data.rows import Indices
from fedens.training.kernels import instructions as codes
from fedens.training.kernels.compiling import entry_point, inlined, inner
from fedens.training.kernels.pointwise import activate, chain, cross_entropy
from fedens.training.kernels.products import multiply
from fedens.training.kernels.program import Floats, Machine
from fedens.training.kernels.vectors import (
    LANES,
    flush_denormals,
    restore_denormals,
    transpose_block,
)


@entry_point
def run(machine: Machine, x: Floats, labels: Indices, batch: Indices, logits: Floats) -> float:
    """Take the rows `batch` of x through the program, in chunks of bounded size.

    A training program returns the sum of their losses, and leaves the gradient of the mean in
    `machine.gradient`. A prediction ignores `labels` and fills `logits`, which is otherwise empty.
    """
    mode = flush_denormals()
    chunks = -(-len(batch) // machine.chunk_rows)
    size = -(-len(batch) // max(chunks, 1))
    weight, loss = np.float32(1 / len(batch)), 0.0
    for index in range(chunks):
        chunk = batch[index * size : (index + 1) * size]
        _load_chunk(machine, x, chunk)
        memory, base_needs = machine.memory, codes.AFTER_FIRST_CHUNK if index else codes.ALWAYS
        for step in range(len(machine.instructions)):
            instruction = machine.instructions[step]
            if instruction.operation == codes.PRODUCT:
                multiply(memory, instruction, instruction.add_base >= base_needs)
            else:
                loss += _execute(memory, instruction, labels, chunk, weight)
        if len(logits):
            _store_logits(machine, chunk, logits)
    restore_denormals(mode)
    return loss


@inlined
def _load_chunk(machine: Machine, x: Floats, chunk: Indices) -> None:
    rows, fields, fixed, per_row = len(chunk), machine.fields, machine.fixed, machine.per_row
    if machine.loaded_rows[0] != rows:
        machine.loaded_rows[0] = rows
        for i in range(len(fields)):
            fields[i] = fixed[i] + rows * per_row[i]
    for row in range(rows):
        copy(machine.inputs[row], x[chunk[row]], x.shape[1])


@inlined
def _store_logits(machine: Machine, chunk: Indices, logits: Floats) -> None:
    classes = logits.shape[1]
    start = machine.logits_fixed + len(chunk) * machine.logits_per_row
    stride = -(-classes // LANES) * LANES
    for row in range(len(chunk)):
        copy(logits[chunk[row]], machine.memory[start + row * stride :], classes)


@inner
def _execute(
    memory: Floats, instruction: Any, labels: Indices, chunk: Indices, weight: np.float32
) -> float:
    """Carry out anything but a product, and return its loss."""
    m, n, stride = instruction.m, instruction.n, instruction.out_stride
    out, loss = memory[instruction.out : instruction.out + m * stride], 0.0
    if instruction.operation == codes.TRANSPOSE:
        for row in range(0, n, LANES):
            for column in range(0, m, LANES):
                source = instruction.right + row * instruction.right_stride + column
                target = instruction.out + column * stride + row
                transpose_block(memory, source, instruction.right_stride, n - row, target, stride)
    elif instruction.operation == codes.ACTIVATE:
        activate(out, instruction.activation)
    elif instruction.operation == codes.CHAIN:
        chain(out, memory[instruction.gate :], instruction.activation)
    else:
        for row in range(m):
            loss += cross_entropy(out[row * stride : row * stride + n], labels[chunk[row]], weight)
    return loss


@inner
def copy(out: Floats, source: Floats, count: int) -> None:
    for i in range(count):
        out[i] = source[i]
