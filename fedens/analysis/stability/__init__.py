"""Whether a strategy's feedback loop is stable on given clients, found without training."""

from contextlib import closing
from pathlib import PurePath
from typing import Any

import numpy as np

from fedens.analysis.stability.curvature import Curvature, estimate_curvature
from fedens.analysis.stability.linearisation import Linearisation, NotLinearError
from fedens.analysis.stability.poles import LinearRound
from fedens.analysis.stability.result import Direction, Stability
from fedens.analysis.stability.surrogate import Surrogate
from fedens.data import load
from fedens.errors import InputError
from fedens.federation.experiment import Experiment
from fedens.federation.job import Job
from fedens.federation.server import Server
from fedens.federation.threads import single_threaded_torch
from fedens.federation.worker import Worker
from fedens.runtime.local import LocalBackend
from fedens.strategies.parts import Ensemble

__all__ = ["Stability", "analyse"]


def analyse(job: Job, data: Any = None) -> Stability:
    """Linearise a round of `job`'s strategy. `data` is a source in memory."""
    name = PurePath(job.experiment.strategy["name"]).name
    try:
        _require_linear_rounds(job.experiment)
        with single_threaded_torch():
            return _analyse(name, job, data)
    except NotLinearError as reason:
        raise InputError(
            f"{name} cannot be linearised: {reason}. Try its settings with `fedens run`, or "
            "analyse a linear relative such as fedavgm. A strategy of your own can name its "
            "linear part in the method `linearised`."
        ) from reason.__cause__


def _analyse(name: str, job: Job, data: Any) -> Stability:
    experiment, ensemble, curvature = _survey(job, data)
    strategy, left_out = job.strategy.linearised()
    lr, last = experiment.local.rate(0), max(experiment.rounds - 1, 1)
    sharpest = float(curvature.values.max())
    try:
        surrogate = Surrogate(strategy, ensemble, experiment.local, curvature)
        # Linearity is checked at a rate at which local training cannot overflow.
        trial = Linearisation(surrogate, last, min(lr, 1 / max(sharpest, 1e-30)))
    except Exception as error:  # the strategy is a user's code, and has run on the real model
        raise NotLinearError(
            f"it does not run on a small quadratic stand-in for the model ({error!r})"
        ) from error
    trial.verify()
    actual = trial if trial.lr == lr else Linearisation(surrogate, last, lr)
    if not np.isfinite(actual.jacobians).all():
        raise InputError(
            f"Local training overflows within one round: local.lr = {lr:g}, and a client has the "
            f"curvature {sharpest:.3g}. Lower local.lr below {2 / sharpest:.3g}."
        )
    loop = actual.linear_round()
    if last > 1 and _differ(loop, Linearisation(surrogate, 1, lr).linear_round()):
        left_out.append(f"The settings of earlier rounds. These are those of round {last + 1}.")
    if experiment.local.lr_decay:
        late = Linearisation(surrogate, last, experiment.local.rate(last))
        left_out.append(
            f"The decay of local.lr from {lr:.3g}. At round {last + 1}'s {late.lr:.3g}, the "
            f"spectral radius is {late.linear_round().radius():.4g}."
        )

    weights = surrogate.controller.weights(curvature.sizes)
    columns = zip(curvature.values.T, loop.poles(), strict=True)
    directions = [
        Direction(float(np.average(values, weights=weights)), float(values.max()), poles)
        for values, poles in columns
    ]
    return Stability(
        strategy=name,
        lr=lr,
        directions=sorted(directions, key=lambda direction: -direction.curvature),
        spectral_radius=loop.radius(),
        gain_margin=loop.gain_margin(),
        predicted_rate=loop.radius(among=loop.reported),
        left_out=[*left_out, *_left_out(experiment, ensemble), *curvature.left_out],
        loop=loop,
    )


def _survey(job: Job, data: Any) -> tuple[Experiment, Ensemble, Curvature]:
    """Set the federation up as a run would, in this process, and measure its clients."""
    experiment = job.experiment
    population = load(experiment.data, experiment.partition, experiment.seed, data)
    with closing(Worker(job, population.shard(np.arange(len(population.names))))) as worker:
        server = Server(job, LocalBackend(worker))
        return server.experiment, server.learner.ensemble, estimate_curvature(worker.site)


def _require_linear_rounds(experiment: Experiment) -> None:
    if experiment.schedule.name != "rounds":
        raise NotLinearError(
            f"the schedule {experiment.schedule.name!r} has no synchronous round through a server"
        )
    if experiment.local.optimizer != "sgd":
        raise NotLinearError(
            f"the local optimiser {experiment.local.optimizer!r} normalises its steps, so it has "
            "no finite gain at a minimum"
        )


def _left_out(experiment: Experiment, ensemble: Ensemble) -> list[str]:
    notes = []
    if experiment.local.clip:
        notes.append(
            f"The clipping of gradients at {experiment.local.clip:g}. With it, an unstable loop "
            "may oscillate and not blow up."
        )
    if ensemble.clients_per_round < ensemble.clients:
        notes.append(
            f"The sampling of {ensemble.clients_per_round:,} of {ensemble.clients:,} clients a "
            "round. Here all take part, so there is no sampling noise and no stale state."
        )
    return notes


def _differ(one: LinearRound, other: LinearRound) -> bool:
    first, second = (loop.A[1][:, loop.looped][:, :, loop.looped] for loop in (one, other))
    return first.shape != second.shape or not np.allclose(first, second, rtol=1e-4, atol=1e-6)
