"""Comparing strategies: the same seeds, settings and tuning budget for all."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fedens.analysis.comparison import FILE_NAME, Comparison, Metric, Tuning
from fedens.analysis.entries import Series, differing_settings, entries_of
from fedens.analysis.identity import work_name
from fedens.analysis.processes import Processes
from fedens.analysis.runs import Outcome, complete, read_outcome
from fedens.analysis.variants import Choices, Variant, variants_of
from fedens.data import load
from fedens.errors import InputError
from fedens.federation.experiment import available_cores
from fedens.federation.folder import RunFolder
from fedens.federation.job import Job
from fedens.federation.request import Request

log = logging.getLogger(__name__)

TUNING_SEED = 999_999
MAX_SEEDS = 1000
MAX_TRIALS = 10_000
_MARKER = ".comparison"
_METRICS: dict[str, Metric] = {"classification": "test_accuracy", "quadratic": "distance"}


@dataclass(frozen=True)
class _Dealt:
    """What a comparison needs to know of the data under one seed."""

    fingerprint: str
    natural: bool
    metric: Metric


@dataclass(frozen=True)
class _Planned:
    job: Job
    data: Any
    dealt: _Dealt
    folder: RunFolder


def compare(
    request: Request,
    out: Path,
    *,
    strategies: Choices | None,
    seeds: int,
    trials: int,
    target: float | None,
    sweep: Mapping[str, Sequence[Any]],
) -> Comparison:
    """Tune if `trials` is above 0, run every label on every seed, and write the record to `out`."""
    _require_count("seeds", seeds, 1, MAX_SEEDS)
    _require_count("tune", trials, 0, MAX_TRIALS)
    experiment, variants = request.job().experiment, variants_of(request, strategies, sweep)
    reported = list(range(experiment.seed, experiment.seed + seeds))
    tuning_seed = reported[-1] + 1 if TUNING_SEED in reported else TUNING_SEED
    dealer, folder, first = _Dealer(), RunFolder(out), next(iter(variants))
    metric = dealer.deal(variants[first].job(reported[0]), request.data).metric
    _check_target(target, metric)
    _require_own(folder)

    # A backend with processes of its own is given the whole machine, one run at a time.
    is_local = all(v.job(0).experiment.runtime.backend == "local" for v in variants.values())
    count = min(experiment.runtime.workers or available_cores(), len(variants) * seeds)
    with folder.locked(), Processes(count if is_local else 1) as processes:
        folder.write(folder.path / _MARKER, b"")
        tunings: dict[str, Tuning] = {}
        if trials:
            tunings = _tune(processes, variants, trials, tuning_seed, target, folder.path)
            variants = {k: v.with_settings(tunings[k].settings) for k, v in variants.items()}
        plan = {
            (label, seed): _planned(label, variant, seed, dealer, folder.path)
            for seed in reported
            for label, variant in variants.items()
        }
        failures = _run(processes, plan)

        labels = {}
        for label, variant in variants.items():
            own = [plan[label, seed] for seed in reported]
            tables = variant.job(0).experiment.tables()
            labels[label] = Series(
                {key: value for key, value in tables.items() if key not in ("seed", "output")},
                tunings.get(label),
                [run.folder.path.relative_to(folder.path).as_posix() for run in own],
                [run.dealt.fingerprint for run in own],
                own[0].dealt.natural,
                [
                    Outcome(failure)
                    if (failure := failures.get((label, seed)))
                    else read_outcome(run.folder, metric, target)
                    for seed, run in zip(reported, own, strict=True)
                ],
            )
        comparison = Comparison(
            seeds=reported,
            metric=metric,
            target=target,
            baseline=first,
            trials=trials,
            tuning_seed=tuning_seed if trials else None,
            differences=differing_settings(labels),
            strategies=entries_of(labels, reported, metric),
        )
        folder.write_json(folder.path / FILE_NAME, comparison.model_dump(mode="json"))
    return comparison


class _Dealer:
    """Reads the data once for each seed and partition, however many labels share them."""

    def __init__(self) -> None:
        self._known: dict[str, _Dealt] = {}

    def deal(self, job: Job, given: Any) -> _Dealt:
        experiment = job.experiment
        data, partition, seed = experiment.data, experiment.partition, experiment.seed
        key = json.dumps([data.model_dump(exclude={"scaling"}), partition.model_dump(), seed])
        if key not in self._known:
            population = load(data, partition, seed, given)
            metric = _METRICS.get(population.source.records.kind, "test_loss")
            if metric != "distance" and not data.test_fraction and population.central_test is None:
                raise InputError("A comparison needs test rows. Set data.test_fraction above 0.")
            natural = population.partition.name == "natural"
            self._known[key] = _Dealt(population.fingerprint, natural, metric)
        return self._known[key]


def _tune(
    processes: Processes,
    variants: dict[str, Variant],
    trials: int,
    seed: int,
    target: float | None,
    out: Path,
) -> dict[str, Tuning]:
    from fedens.analysis.tune import tune  # which imports Optuna

    targets = () if target is None else (target,)
    search = partial(tune, trials=trials, seed=seed, targets=targets, folder=out / "tuning")
    log.info(f"Tuning {len(variants)} labels, with {trials} trials each.")
    tunings = {}
    for label, tuning in processes.results({k: partial(search, k, v) for k, v in variants.items()}):
        tunings[label] = tuning
        log.info(f"tuned {len(tunings)}/{len(variants)}  {label}")
    return tunings


def _planned(label: str, variant: Variant, seed: int, dealer: _Dealer, out: Path) -> _Planned:
    job = variant.job(seed).with_settings({"output": {"report": False}})
    if job.experiment.runtime.backend == "local":
        job = job.with_settings({"runtime": {"workers": 1}})
    dealt = dealer.deal(job, variant.request.data)
    name = work_name(f"{label} seed {seed}", job, dealt.fingerprint)
    return _Planned(job, variant.request.data, dealt, RunFolder(out / "runs" / name))


def _run(
    processes: Processes, plan: dict[tuple[str, int], _Planned]
) -> dict[tuple[str, int], str | None]:
    """Finish the runs that are not finished, and return the causes of their failures."""
    work = {
        key: partial(complete, run.job, run.folder, run.data)
        for key, run in plan.items()
        if not run.folder.summary.exists()
    }
    if len(work) < len(plan):
        log.info(f"Reusing {len(plan) - len(work)} of {len(plan)} runs.")
    failures = {}
    for (label, seed), failure in processes.results(work):
        failures[label, seed] = failure
        log.info(f"run {len(failures)}/{len(work)}  {label}, seed {seed}  {failure or ''}".rstrip())
    return failures


def _require_count(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{name} is {value!r}. Give a whole number from {least} to {most:,}.")


def _check_target(target: float | None, metric: Metric) -> None:
    if target is None:
        return
    if not (isinstance(target, int | float) and math.isfinite(target) and target > 0):
        raise InputError(f"The target is {target!r}. Give a number above 0.")
    if metric == "test_accuracy" and target > 1:
        raise InputError(f"The target is {target:g}. Give an accuracy as a fraction, such as 0.9.")


def _require_own(folder: RunFolder) -> None:
    if not (folder.path / _MARKER).exists():
        folder.require_empty()
