"""A user's strategy file: SCAFFOLD, whose workers meet an accident in the middle of a round."""

import os
import signal
import time
from pathlib import Path

import torch

import fedens
from fedens.strategies.averaging import Scaffold
from fedens.strategies.client_rules import Observer


class Tripping(Observer):
    def update(self, cohort, broadcast, state):
        update = super().update(cohort, broadcast, state)
        assert torch.get_num_threads() == 1
        if 0 in cohort.ids:
            for wire in self.wires.glob(f"{cohort.round_index + 1}.*"):
                trip(wire)
        return update


def trip(wire):
    accident, tripped = wire.suffix[1:], wire.with_name("tripped")
    wire.write_text(str(os.getpid()))
    wire.replace(tripped)
    if accident == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif accident == "stall":
        while tripped.exists():
            time.sleep(0.05)
    else:
        kinds = {"refuse": fedens.InputError, "bug": ZeroDivisionError}
        raise kinds[accident]("Ünusable “input”.")


class Tripwire(Scaffold):
    """A file ROUND.ACCIDENT in the folder `wires` strikes the worker of the first client.

    It then becomes `tripped` and holds the worker's process id. A stall lasts while that exists.
    """

    wires: str

    def client_rule(self, ensemble):
        rule = Tripping()
        object.__setattr__(rule, "wires", Path(self.wires))
        return rule
