"""fedens on Ray: a connection, a pool of actors that host workers, and the `ray` backend."""

import importlib
from typing import TYPE_CHECKING, Any

from fedens.runtime.environment import environment

if TYPE_CHECKING:
    from fedens.federation.driver import Session

with environment():
    importlib.import_module("ray")


def launch(session: "Session") -> dict[str, Any]:
    # An actor imports this package when it starts, which should not wait for torch.
    from fedens.runtime.ray import backend

    return backend.launch(session)
