"""A model as a table of instructions, and the memory in which it runs."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedens.data.rows import Indices
from fedens.models.baselines import MLP
from fedens.models.classifier import NeuralODE
from fedens.models.layout import Layout
from fedens.training.kernels.assembler import MOST_ROWS, Assembler
from fedens.training.kernels.instructions import RECORD
from fedens.training.kernels.networks import write_mlp, write_neural_ode
from fedens.training.kernels.vectors import LANES, padded

Floats = NDArray[np.float32]

CACHE_FLOATS = 1 << 18  # scratch that stays in a core's own cache
MOST_FLOATS = 1 << 24  # of scratch, unless a single row needs more
FEWEST_ROWS = 48  # with fewer, reading the weights costs more than leaving the cache


class Machine(NamedTuple):
    """A program loaded into one thread's memory.

    Every field of an instruction is affine in the rows of the chunk: fixed + rows·per_row.
    """

    fixed: Indices  # (instructions · fields,)
    per_row: Indices
    fields: Indices  # the same, for a chunk of `loaded_rows[0]` rows
    instructions: NDArray[Any]  # `fields`, seen as records
    loaded_rows: Indices  # (1,)
    chunk_rows: int  # the most in a chunk
    memory: Floats
    weights: Floats  # the start of `memory`
    gradient: Floats
    inputs: Floats  # (chunk_rows, features), with padded rows
    logits_fixed: int
    logits_per_row: int


class Program:
    """The forward pass of a model on a chunk of rows and, if `training`, the backward pass."""

    def __init__(self, model: nn.Module, features: int, solver_steps: int, training: bool) -> None:
        self._size, self._features = Layout.of_parameters(model).size, features
        written = []
        for rows in (1, 2):
            code = Assembler(model, rows, training)
            x = code.stack(1, features)[0]
            if isinstance(model, NeuralODE):
                logits = write_neural_ode(code, model, x, solver_steps)
            else:
                assert isinstance(model, MLP)
                logits = write_mlp(code, model, x)
            written.append(np.append([code.end, logits.start], code.instructions))
        self._per_row = written[1] - written[0]
        self._fixed = written[0] - self._per_row
        self._constants = np.array(code.constants[::-1], np.float32)

        row_floats = int(self._per_row[0])
        rows = min(max(CACHE_FLOATS // row_floats, FEWEST_ROWS), MOST_ROWS)
        self._chunk_rows = max(1, min(rows, MOST_FLOATS // row_floats))
        self._origin = padded(len(self._constants))
        # Products read whole vectors, so up to one past the last matrix.
        self.floats = self._origin + int(self._fixed[0]) + self._chunk_rows * row_floats + LANES

    def load(self, scratch: Floats) -> Machine:
        """Set up in `scratch`, which is aligned and at least `floats` long."""
        size, origin = self._size, self._origin
        scratch[origin - len(self._constants) : origin] = self._constants
        memory, fields = scratch[origin:], np.empty_like(self._fixed[2:])
        inputs = memory[2 * padded(size) :][: self._chunk_rows * padded(self._features)]
        return Machine(
            self._fixed[2:],
            self._per_row[2:],
            fields,
            fields.view(RECORD),
            np.zeros(1, np.int64),
            self._chunk_rows,
            memory,
            memory[:size],
            memory[padded(size) :][:size],
            inputs.reshape(self._chunk_rows, -1),
            int(self._fixed[1]),
            int(self._per_row[1]),
        )


def aligned_zeros(count: int) -> Floats:
    """Floats that start on a cache line."""
    floats = np.zeros(count + 16, np.float32)
    return floats[-floats.ctypes.data % 64 // 4 :][:count]
