"""A round of fedens as a user gets it: through `fedens.run`, with its run folder."""

import tempfile
from typing import Any

import numpy as np

from benchmarks.timing import Laps
from benchmarks.workloads import LR, Workload


def fedens_round(
    workload: Workload,
    settings: dict[str, Any] | None = None,
    client: np.ndarray | None = None,
    shape: tuple[int, ...] = (-1,),
    laps: Laps | None = None,
) -> float:
    """Seconds per round. `settings` are by dotted key, and `client` names each row's owner."""
    import fedens

    x, y = workload.data()
    if client is None:
        client = np.arange(workload.clients).repeat(workload.rows)
    data = {"x": x.reshape(len(client), *shape), "y": y.ravel(), "client": client}
    experiment = {
        "rounds": 10**6,
        "data": {"test_fraction": 0, "validation_fraction": 0, "scaling": "none"},
        "model": {"dim": workload.dim, "width": workload.width, "steps": workload.steps},
        "local": {
            "batch_size": workload.batch,
            "lr": LR,
            "lr_decay": 0,
            "clip": 0,
            "weight_decay": 0,
        },
        "strategy": {"name": "fedavg"},
        "evaluation": {"every": 0},
        "output": {"report": False},
    }
    laps = laps or Laps()
    with tempfile.TemporaryDirectory() as folder:
        fedens.run(experiment, data=data, out=folder, callback=laps, settings=settings or {})
    return laps.median()
