"""A round's evaluation beside the bare forward kernel, in CPU time on one core."""

import statistics
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks.features import request
from benchmarks.timing import Laps
from benchmarks.workloads import Workload
from fedens.federation.coordinator.judge import Judge
from fedens.federation.coordinator.server import Server
from fedens.federation.workers.worker import Worker
from fedens.runtime.local import LocalBackend

HELD_OUT = {"data.test_fraction": 0.2, "data.validation_fraction": 0.2}


def scoring(
    workload: Workload, settings: dict[str, Any], central_rows: int
) -> tuple[int, float, float]:
    """The rows that a round scores, the seconds that takes, and those of one call of the kernel."""
    torch.set_num_threads(1)
    asked = request(workload, {"settings": HELD_OUT | settings})
    job, data = asked.job(), asked.data
    if central_rows:
        x_test, y_test = replace(workload, rows=central_rows).client_data(workload.clients)
        data = data | {"x_test": x_test, "y_test": y_test}
    population = job.population(data)
    worker = Worker(job, population.shard(np.arange(workload.clients)))
    judge = Judge(Server(job, LocalBackend(worker)), population, worker.threads)

    learner, splits = judge.learner, worker.site.splits
    x = torch.cat([splits["validation"].x, splits["test"].x, *judge.central[:1]])
    laps, ours, bare = Laps(), [], []
    while not laps():  # in turns, so that a busy machine slows both alike
        began = time.process_time()
        judge.round_scores(learner.params, learner.buffers)
        between = time.process_time()
        learner.trainer.predict(x, learner.params, learner.buffers)
        ours.append(between - began)
        bare.append(time.process_time() - between)
    return len(x), statistics.median(ours[1:]), statistics.median(bare[1:])
