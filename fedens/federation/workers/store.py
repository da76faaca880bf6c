"""The state of a worker's clients, which changes only when the server accepts a round."""

import mmap
import shutil
import tempfile

import numpy as np
import torch
from torch import Tensor

from fedens.data.rows import Indices
from fedens.errors import InputError, RunError
from fedens.message import Arrays
from fedens.strategies.tally import put_rows, take_rows

_RELEASES_IN_MEMORY = 4  # the system maps a row's neighbours along with it


class StateStore:
    """Named tables with a row, or slot, for each client that has trained.

    Slot 0 holds the initial state, which all other clients share. A call writes to spare slots,
    and accepting it swaps them in, so a rejected call costs nothing to undo. Only slots in use
    take memory, and tables that could outgrow `memory_bytes` lie in a temporary file.
    """

    def __init__(self, initial: Arrays, clients: int, memory_bytes: int) -> None:
        self.client_bytes = sum(value.nbytes for value in initial.values())
        capacity = 2 * clients + 1
        self.on_disk = capacity * self.client_bytes > memory_bytes
        self._memory_bytes, self._touched_bytes = memory_bytes, 0
        self._mappings: list[mmap.mmap] = []
        self._tables = {name: self._table(capacity, value) for name, value in initial.items()}
        self._slots = np.zeros(clients, dtype=np.int64)
        self._pending_slots = np.zeros(clients, dtype=np.int64)
        self._pending_tag: str | None = None
        self._pending = self._spare = np.zeros(0, dtype=np.int64)
        self._slots_used = 1

    def require_room(self, clients: int) -> None:
        """Refuse at once a run in which `clients` new slots would fill the disk."""
        folder = tempfile.gettempdir()
        if self.on_disk and clients * self.client_bytes > (free := shutil.disk_usage(folder).free):
            raise RunError(
                f"Client state needs {clients * self.client_bytes / 1e9:.1f} GB, but {folder} has "
                f"{free / 1e9:.1f} GB free. Point TMPDIR at a larger disk, or use fewer clients."
            )

    def read(self, positions: Indices) -> Arrays:
        """A copy of the clients' accepted state."""
        self._touch(len(positions))
        return {
            name: take_rows(table, self._slots[positions]) for name, table in self._tables.items()
        }

    def begin(self, tag: str, positions: Indices) -> None:
        """Reserve slots for the call `tag`, whose threads may then `write` at the same time."""
        if not self._tables:
            return
        fresh = max(len(positions) - len(self._spare), 0)
        self.require_room(fresh)
        spare = np.concatenate([self._spare, self._slots_used + np.arange(fresh)])
        self._slots_used += fresh
        self._pending_slots[positions] = spare[: len(positions)]
        self._spare = spare[len(positions) :]
        self._pending_tag, self._pending = tag, positions

    def write(self, positions: Indices, state: Arrays) -> None:
        """Set the pending state. Entries that `state` lacks keep their accepted values."""
        for name, rows in state.items():
            shape = (
                (len(positions), *self._tables[name].shape[1:]) if name in self._tables else None
            )
            if rows.shape != shape:
                raise InputError(
                    f"The client rule returned the state {name!r} with shape {tuple(rows.shape)}. "
                    "Declare each entry in init(), and return it with a row for each client."
                )
        self._touch(len(positions))
        for name, table in self._tables.items():
            rows = state[name] if name in state else take_rows(table, self._slots[positions])
            put_rows(table, self._pending_slots[positions], rows)

    def settle(self, accepted: str | None) -> None:
        """Make the pending state current if the server accepted its call, else drop it."""
        if self._pending_tag is None:
            return
        released = self._pending_slots[self._pending]
        if accepted == self._pending_tag:
            released, self._slots[self._pending] = self._slots[self._pending], released
        self._spare = np.concatenate([released[released > 0], self._spare])
        self._pending_tag = None

    def trained(self) -> Indices:
        """The positions of the clients that have a state of their own."""
        return np.flatnonzero(self._slots)

    def clear(self) -> None:
        """Give every client the initial state again."""
        self._slots[:] = 0
        self._spare, self._slots_used, self._pending_tag = self._spare[:0], 1, None

    def restore(self, positions: Indices, state: Arrays) -> None:
        """Set the clients' accepted state."""
        self.begin("restored", positions)
        self.write(positions, state)
        self.settle("restored")

    def _table(self, capacity: int, initial: Tensor) -> Tensor:
        shape = (capacity, *initial.shape)
        if self.on_disk and initial.is_cpu and initial.nbytes:
            # The file has no name, so not even a killed run leaves it behind.
            with tempfile.TemporaryFile(prefix="fedens-state-") as file:
                file.truncate(capacity * initial.nbytes)
                self._mappings.append(mapping := mmap.mmap(file.fileno(), 0))
            table = torch.frombuffer(mapping, dtype=initial.dtype).view(shape)
        else:
            table = initial.new_empty(shape)
        table[0] = initial
        return table

    def _touch(self, slots: int) -> None:
        """A file's pages count as this process's memory until it lets go of them."""
        if self._slots_used * self.client_bytes > self._memory_bytes:
            self._touched_bytes += slots * self.client_bytes
            if self._touched_bytes > self._memory_bytes // _RELEASES_IN_MEMORY:
                self._touched_bytes = 0
                for mapping in self._mappings:
                    mapping.madvise(mmap.MADV_DONTNEED)
