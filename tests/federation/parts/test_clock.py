"""The system model, the effort game and the schedule async."""

import numpy as np
import pytest

from fedens.control.effort_game import EffortGame
from fedens.federation.storage.checkpoint import Checkpoint
from fedens.federation.storage.folder import RunFolder

STEADY = {"lr": 0.5, "lr_decay": 0, "clip": 0}
FREE_LINKS = {"bandwidth": 1e12}
# f₀ = ½(θ − 1)² and f₁ = ½(θ − 3)², whose clients take 1 and 2.5 seconds.
PAIR = {
    "data": {"source": "quadratic", "curvatures": [1, 1], "optima": [1, 3]},
    "system": FREE_LINKS | {"step_seconds": [1, 2.5]},
    "local": STEADY,
}


def column(finished, name):
    return np.array([line[name] for line in finished.metrics])


def test_a_round_lasts_as_long_as_its_slowest_client(run):
    system = {"step_seconds": [1, 2.5], "bandwidth": 8e-6}  # a byte a second
    finished = run(**PAIR | {"system": system}, strategy="fedavg", rounds=3)
    np.testing.assert_allclose(column(finished, "sim_seconds"), [10.5, 21, 31.5])
    assert finished.summary["sim_seconds"] == pytest.approx(31.5)


def test_a_late_client_is_left_out_at_the_deadline(run, weights):
    system = PAIR["system"] | {"deadline": 2}
    finished = run(**PAIR | {"system": system}, strategy="fedavg", rounds=2)
    assert weights(finished) == pytest.approx([0.75])
    assert [(m["sim_seconds"], m["bytes_up"], m["bytes_down"]) for m in finished.metrics] == [
        (2, 4, 8),
        (4, 4, 8),
    ]


def test_availability_and_dropout_have_their_stated_rates(run):
    system = {"availability": 0.6, "dropout": 0.25}
    finished = run(data="quadratic", clients=400, strategy="fedavg", system=system, rounds=10)
    assert column(finished, "bytes_down").mean() / 32 == pytest.approx(240, abs=10)
    assert column(finished, "clients").mean() == pytest.approx(180, abs=10)


@pytest.mark.parametrize("strategy", ["scaffold", "hardmax", "pi-consensus"])
def test_a_round_that_nobody_attends_changes_nothing(run, strategy):
    system = {"availability": 0.3}
    lines = run(**PAIR | {"system": system}, strategy=strategy, rounds=12).metrics
    idle = [k for k in range(1, 12) if not lines[k]["clients"]]
    assert idle
    for k in idle:
        assert (lines[k]["distance"], lines[k]["train_loss"]) == (lines[k - 1]["distance"], None)
        assert lines[k]["sim_seconds"] > lines[k - 1]["sim_seconds"]


def test_clients_take_their_own_solver_steps(run):
    def line(**settings):
        return run(partition="iid", clients=4, rounds=1, **settings).metrics[0]

    one, mixed = (line(system=FREE_LINKS | {"solver_steps": steps}) for steps in (1, [1, 3]))
    assert mixed["nfe"] == 2 * one["nfe"] == 2 * line(model={"steps": 1})["nfe"]
    assert mixed["sim_seconds"] == pytest.approx(3 * one["sim_seconds"])


@pytest.mark.parametrize(("reward", "mean"), [(1.9, 1), (2.9, 15.8056), (4, 20)])
def test_the_effort_game_sets_the_epochs(run, reward, mean):
    costs = 1 + (np.arange(100) + 0.5) / 100
    effort = {"reward": reward, "cost": costs.tolist()}
    line = run(data="quadratic", clients=100, effort=effort, rounds=1).metrics[0]
    efforts = EffortGame(costs, 1, 20).equilibrium(reward).efforts
    assert line["local_batches"] == np.rint(efforts).sum() == pytest.approx(100 * mean, abs=10)


def test_fedbuff_with_equal_clients_and_a_full_buffer_is_fedavg(run, weights):
    equal = {"partition": {"name": "dirichlet", "balanced": True}, "clients": 10, "rounds": 4}
    buffered = run(**equal, strategy="fedbuff")
    plain = run(**equal, strategy={"name": "fedavg", "weighting": "uniform"})
    np.testing.assert_allclose(weights(buffered), weights(plain), atol=1e-7)
    assert not column(buffered, "staleness").any()


def test_fedbuff_follows_its_law_on_a_timeline_worked_by_hand(run, weights):
    finished = run(**PAIR, strategy="fedbuff", schedule={"clients_per_round": 1}, rounds=4)
    # Client 0 arrives at 1 and 2, client 1 at 2.5 from θ = 0, and client 0 at 3 from θ = 0.75.
    assert weights(finished) == pytest.approx([0.5 + 0.25 + 1.5 / 3**0.5 + 0.125 / 2**0.5])
    np.testing.assert_allclose(column(finished, "sim_seconds"), [1, 2, 2.5, 3])
    np.testing.assert_array_equal(column(finished, "staleness"), [0, 0, 2, 1])


@pytest.mark.parametrize("arrivals", [1, 2])
def test_fedasync_mixes_models_however_its_arrivals_are_batched(run, weights, arrivals):
    schedule = {"clients_per_round": arrivals}
    finished = run(**PAIR, strategy="fedasync", schedule=schedule, rounds=4 // arrivals)
    versions = [0.0]
    for optimum, start in ((1, 0), (1, 1), (3, 0), (1, 2)):
        a = 0.6 / (len(versions) - start) ** 0.5
        versions.append((1 - a) * versions[-1] + a * (versions[start] + optimum) / 2)
    assert weights(finished) == pytest.approx([versions[-1]])


def test_async_keeps_its_concurrency_when_clients_fail(run):
    system = FREE_LINKS | {"step_seconds": 1, "dropout": 0.5, "availability": 0.5}
    schedule = {"concurrency": 20, "clients_per_round": 10}
    settings = {"system": system, "schedule": schedule, "rounds": 40}
    finished = run(data="quadratic", clients=200, strategy="fedbuff", **settings)
    # Each second 20 clients finish, and half of them deliver.
    assert finished.summary["sim_seconds"] == pytest.approx(40, rel=0.15)
    assert column(finished, "bytes_down").sum() / 32 == pytest.approx(800, rel=0.15)


@pytest.mark.parametrize("strategy", ["fedbuff", "fedasync"])
def test_async_keeps_only_the_models_that_clients_are_training_from(run, strategy):
    system, schedule = {"speed_spread": 1.0, "dropout": 0.3}, {"concurrency": 4}
    finished = run(data="quadratic", strategy=strategy, system=system, schedule=schedule, rounds=30)
    state = Checkpoint.read(RunFolder(finished.folder)).progress.state
    assert 0 < sum(name.startswith("version/") for name in state) <= 4


def test_with_stragglers_fedbuff_reaches_the_target_sooner(run):
    def seconds(strategy, schedule):
        finished = run(
            clients=40,
            strategy=strategy,
            schedule=schedule,
            system={"speed_spread": 1.0},
            local={"lr": 0.3, "lr_decay": 0},
            rounds=400,
            callback=lambda metrics: metrics["test_accuracy"] >= 0.9,
        )
        assert finished.metrics[-1]["test_accuracy"] >= 0.9
        return finished.summary["sim_seconds"]

    buffered = seconds("fedbuff", {"concurrency": 20, "clients_per_round": 5})
    assert buffered < seconds("fedavg", {"clients_per_round": 20}) / 2
