"""Spreading one call's work over a worker's threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from fedens.data.rows import Indices

Part = TypeVar("Part")
Result = TypeVar("Result")


class Threads:
    """Runs whole cohorts side by side. Kernels and torch release the interpreter lock."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))

    def map(self, work: Callable[[Part], Result], parts: Sequence[Part]) -> Iterator[Result]:
        """The results in the order of `parts`, whichever ends first."""
        if self.count == 1 or len(parts) == 1:
            return map(work, parts)
        return self._pool.map(work, parts)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


@contextmanager
def single_threaded_torch() -> Iterator[None]:
    """Torch's own threads would fight ours, and make sums depend on the number of cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def split_into_cohorts(costs: Indices, most_clients: int, threads: int) -> list[Indices]:
    """Group clients, by index, into cohorts of about equal cost, a multiple of `threads` of them.

    Clients go in order of falling cost. So a cohort's members are alike and need little padding,
    and the cheap ones come last, where they even out the threads' ends.
    """
    order = np.argsort(-costs, kind="stable")
    count = threads * -(-len(costs) // (most_clients * threads))
    midpoints = np.cumsum(costs[order]) - costs[order] / 2
    cuts = np.searchsorted(midpoints, np.arange(1, count) * (costs.sum() / count))
    return [
        group[start : start + most_clients]
        for group in np.split(order, cuts)
        for start in range(0, len(group), most_clients)
    ]
