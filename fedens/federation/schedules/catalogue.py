"""What the driver needs of a schedule, and the schedules by name."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from fedens.errors import InputError
from fedens.federation.coordinator.server import Output, Server
from fedens.federation.schedules.asynchronous import asynchronous
from fedens.federation.schedules.gossip import Gossip
from fedens.federation.schedules.rounds import Rounds
from fedens.message import Arrays


class Schedule(Protocol):
    """All that a schedule remembers is in the state that it returns, which is checkpointed."""

    def init(self, params: Tensor, buffers: Tensor) -> Arrays: ...

    def step(self, state: Arrays, round_index: int) -> tuple[Arrays, dict[str, Any]]:
        """The state after one more round, counted from 0, and that round's metrics."""

    def output(self, state: Arrays) -> Output: ...

    def summary(self, state: Arrays) -> dict[str, Any]:
        """What it adds to the run's summary."""


def _plain_rounds(server: Server) -> Schedule:
    # Only the driver holds a ledger. Anybody else would train a private run without its noise.
    if server.experiment.privacy:
        raise InputError(
            "Settings cannot be tuned under [privacy]: each trial would spend an ε that no run "
            "accounts for. Tune on data that is no secret, without that table."
        )
    return Rounds(server)


SCHEDULES: dict[str, Callable[[Server], Schedule]] = {
    "rounds": _plain_rounds,
    "async": asynchronous,
    "gossip": Gossip,
}
