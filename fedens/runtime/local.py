"""The `local` backend: one worker in this process, whose threads share out every call."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from fedens.errors import RunError
from fedens.federation.driver import Session, drive
from fedens.federation.workers.worker import Worker
from fedens.message import Message


class LocalBackend:
    workers = 1
    keeps_state = False

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def exchange(self, calls: Mapping[int, Message]) -> dict[int, Message]:
        return {index: self.worker.answer(call) for index, call in calls.items()}

    def recover(self) -> None:
        raise RunError("A worker in this process cannot be replaced. Resume the run.")


def launch(session: Session) -> dict[str, Any]:
    assert session.population
    everyone = session.population.shard(np.arange(len(session.population.names)))
    threads = session.job.experiment.runtime.workers or 1
    with closing(Worker(session.job, everyone, threads)) as worker:
        return drive(session, LocalBackend(worker))
