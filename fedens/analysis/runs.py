"""One run of a comparison: made, continued or reused, and then read."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

from fedens.analysis.comparison import Metric
from fedens.errors import DivergedError
from fedens.federation.folder import RunFolder
from fedens.federation.job import Job
from fedens.runtime import launch

_warmed_up: set[str] = set()


@dataclass(frozen=True)
class Cost:
    """From the start to the end of a round. Seconds count training and evaluation only."""

    rounds: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class Outcome:
    failure: str | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    total: Cost | None = None
    to_target: Cost | None = None


def complete(job: Job, folder: RunFolder, data: Any) -> str | None:
    """Bring a run to its end, and return the cause if it diverges."""
    try:
        _warm_up(job, data)
        if folder.checkpoint.exists():
            launch.resume(job.with_code_in(folder.code), folder, data)
        else:
            # Whatever is there was cut off before its first round.
            shutil.rmtree(folder.path, ignore_errors=True)
            launch.start(job, folder, data)
    except DivergedError as error:
        return str(error)
    return None


def _warm_up(job: Job, data: Any) -> None:
    """Loading the kernels takes longer than many a run, and would count against the first label."""
    experiment = job.experiment
    kind = f"{experiment.model.name} {experiment.runtime.trainer}"
    if experiment.runtime.backend == "local" and kind not in _warmed_up:
        with tempfile.TemporaryDirectory() as scratch, suppress(DivergedError):
            launch.start(job.with_settings({"rounds": 1}), RunFolder(Path(scratch)), data)
        _warmed_up.add(kind)


def read_outcome(folder: RunFolder, metric: Metric, target: float | None) -> Outcome:
    summary, lines = folder.read_summary(), folder.read_metrics()
    sent = accumulate(line["bytes_up"] + line["bytes_down"] for line in lines)
    spent = accumulate(line["seconds"] for line in lines)
    costs = [
        Cost(line["round"], summary["setup_bytes"] + size, seconds)
        for line, size, seconds in zip(lines, sent, spent, strict=True)
    ]
    sign = 1 if metric == "test_accuracy" else -1
    reached = (
        cost
        for cost, line in zip(costs, lines, strict=True)
        if target is not None
        and line.get(metric) is not None
        and sign * line[metric] >= sign * target
    )
    return Outcome(None, summary, costs[-1], next(reached, None))
