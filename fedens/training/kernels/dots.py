"""Products with so few columns that they would fill little of a vector.

Here the vectors run along the sum instead, and each entry ends with a sum across the lanes.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fedens.training.kernels.compiling import inner
from fedens.training.kernels.vectors import INT32, INT64, LANES, ZERO, Vectors, data_pointer, padded

HEIGHT, WIDTH = 4, 2  # eight sums hide the latency of a multiply-add, and fit any processor


def dots_are_faster(k: int, n: int) -> bool:
    """Compares the cycles for HEIGHT rows of a product, at two multiply-adds a cycle."""
    overhead = 22  # of a tile, mostly for the sums across lanes
    dots = -(-n // WIDTH) * (HEIGHT * WIDTH * padded(k) / LANES / 2 + overhead)
    return dots < HEIGHT * k * padded(n) / LANES / 2


@inner
def multiply_by_dots(memory: Any, instruction: Any) -> None:
    """Carry out DOTS. For an odd n it also fills the next column, from the row after `right`."""
    for row in range(0, instruction.m, HEIGHT):
        for column in range(0, instruction.n, WIDTH):
            _tile(
                memory,
                (instruction.out + row * instruction.out_stride + column, instruction.out_stride),
                (instruction.left + row * instruction.left_stride, instruction.left_stride),
                (instruction.right + column * instruction.right_stride, instruction.right_stride),
                instruction.m - row,
                instruction.k,
            )


@intrinsic
def _tile(_: Any, memory: Any, out: Any, left: Any, right: Any, rows: Any, k: Any) -> Any:
    """Each matrix is (address, stride). Past `rows`, the last row is computed again."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vectors, (rows, k) = Vectors(builder), arguments[4:]
        memory = data_pointer(context, builder, signature.args[0], arguments[0])
        out, left, right = (cgutils.unpack_tuple(builder, matrix) for matrix in arguments[1:4])
        operands = vectors.rows(memory, left[0], left[1], HEIGHT, rows)
        operands += vectors.rows(memory, right[0], right[1], WIDTH, INT64(WIDTH))
        sums = [cgutils.alloca_once_value(builder, ZERO) for _ in range(HEIGHT * WIDTH)]

        def accumulate(loaded: list[ir.Value]) -> None:
            for total, pair in zip(sums, product(loaded[:HEIGHT], loaded[HEIGHT:]), strict=True):
                builder.store(vectors.multiply_add(*pair, builder.load(total)), total)

        def load(offset: ir.Value) -> list[ir.Value]:
            return [vectors.load(vectors.advance(row, offset)) for row in operands]

        whole = builder.and_(k, INT64(-LANES))
        with cgutils.for_range_slice(builder, INT64(0), whole, INT64(LANES)) as (offset, _):
            accumulate(load(offset))
        with builder.if_then(builder.icmp_signed("<", whole, k)):
            # Both sides are masked, since the lanes past k may hold NaN.
            mask = vectors.first_lanes(builder.sub(k, whole))
            accumulate([builder.select(mask, vector, ZERO) for vector in load(whole)])

        totals = _sum_lanes(vectors, [builder.load(total) for total in sums])
        cells = product(vectors.rows(memory, out[0], out[1], HEIGHT, rows), range(WIDTH))
        for index, (row, column) in enumerate(cells):
            total = builder.extract_element(totals[index // LANES], INT32(index % LANES))
            builder.store(total, vectors.advance(row, column))

    matrix = types.UniTuple(types.int64, 2)
    return types.void(memory, matrix, matrix, matrix, types.int64, types.int64), emit


def _sum_lanes(vectors: Vectors, values: list[ir.Value]) -> list[ir.Value]:
    """The sum of each value's lanes, packed in order. Each pass adds neighbouring lanes."""
    halves = [list(range(first, 2 * LANES, 2)) for first in (0, 1)]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(values[::2], values[1::2] or values, strict=True)
        values = [
            vectors.builder.fadd(*(vectors.shuffle(*pair, lanes) for lanes in halves))
            for pair in pairs
        ]
    return values
