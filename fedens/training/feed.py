"""The batches of several clients, step by step, for the torch trainers."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedens.data.rows import Indices
from fedens.randomness import keyed_bits
from fedens.training.batches import shuffle, steps_per_epoch
from fedens.training.plan import Members

Keys = NDArray[np.uint64]


class Feed:
    """The batches of the `chosen` members. Ask for steps 0, 1, 2, … in turn."""

    def __init__(
        self, members: Members, chosen: Indices, batch_size: int, first_epoch: int
    ) -> None:
        positions = members.positions[chosen]
        self._firsts, self.sizes = members.rows.offsets[positions], members.rows.sizes(positions)
        self._width = min(batch_size, int(self.sizes.max()))
        self._per_epoch = steps_per_epoch(self.sizes, self._width)
        self._keys, self._first_epoch = members.keys[chosen], first_epoch
        self._orders = np.zeros(self.sizes.sum(), np.int64)

    def batches(self, step: int, active: int) -> tuple[Indices, Indices]:
        """Row indices (active, width) of the first `active` clients, and their batches' lengths.

        A short batch is padded with its own last row, so padding is finite wherever the batch is.
        """
        indices, lengths = np.empty((active, self._width), np.int64), np.empty(active, np.int64)
        _fill(
            indices,
            lengths,
            self._orders,
            self._firsts,
            self.sizes,
            self._keys,
            step,
            self._first_epoch,
        )
        return indices, lengths

    def keys(self, step: int, active: int) -> Keys:
        """The key of each batch's dropout and augmentation."""
        epoch, batch = np.divmod(step, self._per_epoch[:active])
        return keyed_bits(0, "batch", self._keys[:active], self._first_epoch + epoch, batch)

    def rows_seen(self, steps: Indices) -> Indices:
        epochs, batches = np.divmod(steps, self._per_epoch)
        return epochs * self.sizes + batches * self._width


@numba.njit(nogil=True, cache=True)
def _fill(
    indices: Indices,
    lengths: Indices,
    orders: Indices,
    firsts: Indices,
    sizes: Indices,
    keys: Keys,
    step: int,
    first_epoch: int,
) -> None:
    active, width = indices.shape
    end = 0
    for client in range(active):
        order = orders[end : end + sizes[client]]
        end += len(order)
        epoch, batch = divmod(step, -(-len(order) // width))
        if batch == 0:
            shuffle(order, keys[client], first_epoch + epoch)
        lengths[client] = min(width, len(order) - batch * width)
        for slot in range(width):
            row = order[min(batch * width + slot, len(order) - 1)]
            indices[client, slot] = firsts[client] + row


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
