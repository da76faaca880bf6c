"""Partial results, which merge to the same total however the clients were grouped."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedens.message import Arrays, nest, unnest


@dataclass(frozen=True)
class Tally:
    """`sums` are float64 and add. `rows` have a row for each client, named by rows["client"].

    Float32 sums would depend on the grouping in their last bits, and the equaliser amplifies
    such differences several hundred times. Float64 sums, rounded once, almost never do.
    """

    sums: Arrays = field(default_factory=dict)
    rows: Arrays = field(default_factory=dict)

    @classmethod
    def merge(cls, tallies: Iterable[Self]) -> Self:
        """Add in the order given. Sums are added as they come, so they need not all be held."""
        sums: Arrays = {}
        blocks: defaultdict[str, list[Tensor]] = defaultdict(list)
        for tally in tallies:
            for name, value in tally.sums.items():
                sums[name] = sums[name] + value if name in sums else value
            for name, value in tally.rows.items():
                blocks[name].append(value)
        return cls(sums, _by_client(blocks) if blocks else {})

    def to_arrays(self) -> Arrays:
        return nest("sums", self.sums) | nest("rows", self.rows)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(unnest("sums", arrays), unnest("rows", arrays))


def _by_client(blocks: dict[str, list[Tensor]]) -> Arrays:
    """The blocks' rows in the order of their clients, copied once at most."""
    clients = blocks["client"]
    if len(clients) == 1 and (clients[0].diff() >= 0).all():
        return {name: parts[0] for name, parts in blocks.items()}
    ranks = torch.cat(clients).argsort(stable=True).argsort()
    places, rows = ranks.split([len(block) for block in clients]), {}
    for name, parts in blocks.items():
        rows[name] = parts[0].new_empty(len(ranks), *parts[0].shape[1:])
        for place, part in zip(places, parts, strict=True):
            put_rows(rows[name], place, part)
    return rows


def put_rows(table: Tensor, places: Tensor, rows: Tensor) -> None:
    """table[places] = rows. NumPy copies whole rows, where torch goes value by value."""
    if table.is_cpu and table.dtype != torch.bfloat16:
        table.numpy()[places.numpy()] = rows.numpy(force=True)
    else:
        table.index_copy_(0, places, rows)


def weighted_sum(weights: Tensor, rows: Tensor) -> Tensor:
    """Σᵢ weights[i]·rows[i] in float64, for float64 (clients,) and any (clients, ...)."""
    flat = rows.flatten(1) if rows.ndim > 1 else rows[:, None]
    if flat.is_cpu and flat.dtype == torch.float32 and flat.is_contiguous():
        # torch would first copy the rows to float64, which triples the memory traffic.
        total = torch.from_numpy(_weighted_sum(weights.numpy(), flat.numpy()))
    else:
        total = weights @ flat.double()
    return total.view(rows.shape[1:])


@numba.njit(nogil=True, cache=True)
def _weighted_sum(weights: NDArray[np.float64], rows: NDArray[np.float32]) -> NDArray[np.float64]:
    total = np.zeros(rows.shape[1])
    # Four rows to a pass, since the total is too large for the nearest cache.
    grouped = len(rows) - len(rows) % 4
    for first in range(0, grouped, 4):
        for column in range(len(total)):
            partial = total[column]
            for client in range(first, first + 4):
                partial += weights[client] * rows[client, column]
            total[column] = partial
    for client in range(grouped, len(rows)):
        for column in range(len(total)):
            total[column] += weights[client] * rows[client, column]
    return total
