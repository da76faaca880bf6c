"""The published strategies: values worked out by hand, neutral settings, and fixed points.

Unless a test says otherwise, f₁ = ½(u − 1)² and f₂ = 1.5(u + 1)², whose mean is least at −0.5.
One step of size 0.1 from z moves them by 0.1(1 − z) and −0.3(1 + z), so Δ = −0.1 − 0.2z.
"""

import math

import numpy as np
import pytest
import torch

import fedens
from fedens.federation.storage.checkpoint import Checkpoint
from fedens.federation.storage.folder import RunFolder
from fedens.strategies.admm import InexactAdaptive

PAIR = {"source": "quadratic", "curvatures": [1, 3], "optima": [1, -1]}


@pytest.fixture
def solve(run):
    def solve(name, rounds, *, data=None, local=None, schedule=None, **strategy):
        return run(
            rounds=rounds,
            data=PAIR | (data or {}),
            local={"lr": 0.1, "lr_decay": 0, "clip": 0} | (local or {}),
            strategy={"name": name, **strategy},
            schedule=schedule or {},
            evaluation={"every": 0},
            workers=1,
        )

    return solve


def model_of(finished):
    return Checkpoint.read(RunFolder(finished.folder)).progress.state["model"]


def clients_of(finished, name):
    return Checkpoint.read(RunFolder(finished.folder)).clients.arrays[f"state/{name}"].flatten()


def near(expected, tolerance=1e-6):
    return pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("name", "settings", "rounds", "expected"),
    [
        # m = −0.1, then 0.9·(−0.1) − 0.08.
        ("fedavgm", {}, 2, -0.27),
        # Round 2 starts from −0.185, where Δ = −0.063.
        ("fedacg", {}, 2, -0.1 - 0.085 - 0.063),
        # mean Δᵢ² = 0.05 and Δ² = 0.01.
        ("fedexp", {}, 1, -0.1 * 0.05 / (2 * 0.011)),
        ("fedadagrad", {"tau": 0.1}, 1, -0.01 / (math.sqrt(0.02) + 0.1)),
        ("fedadam", {"tau": 0.2}, 1, -1e-4 / (math.sqrt(0.99 * 0.04 + 0.01 * 0.01) + 0.2)),
        ("fedyogi", {"tau": 0.05}, 1, -1e-4 / (math.sqrt(0.0025 + 0.01 * 0.01) + 0.05)),
        # z = −0.16 and Δ = −0.068, so I = −0.158.
        ("pid", {}, 2, -0.16 - 0.068 - 0.079 + 0.1 * 0.032),
        # z = −0.2 and d = (−0.01, 0.03), so Δᵢ = (0.119, −0.237) and I = −0.159.
        ("feddyn", {}, 2, -0.2 - 0.059 - 0.159),
        # F = (0.5, 1.5), Δᵢ/lr = (1, −3), and h = (1 + 5, 9 + 15).
        ("qfedavg", {"q": 1}, 1, (0.5 - 4.5) / 30),
    ],
)
def test_first_rounds_by_hand(solve, name, settings, rounds, expected):
    assert model_of(solve(name, rounds, **settings)).item() == near(expected)


def test_fedexp_reports_the_mean_of_its_last_two_models(solve):
    finished = solve("fedexp", 1)
    assert finished.summary["distance"] == near(0.5 + model_of(finished).item() / 2)


@pytest.mark.parametrize(
    ("momentum", "second_delta", "second_work"), [(0.0, -0.51, 2), (0.5, -0.66, 2.5)]
)
def test_fednova_by_hand(solve, momentum, second_delta, second_work):
    local = {"batch_size": 1, "momentum": momentum}
    finished = solve("fednova", 1, data={"sizes": [1, 2]}, local=local)
    per_step = (0.1 + 2 * second_delta / second_work) / 3
    assert model_of(finished).item() == near(per_step * (1 + 2 * second_work) / 3)


def test_fednova_refuses_an_optimiser_that_it_cannot_normalise(solve):
    with pytest.raises(fedens.InputError, match="holds for SGD"):
        solve("fednova", 1, local={"optimizer": "adam"})


@pytest.mark.parametrize(
    ("child", "parent"),
    [
        ({"name": "fedavgm", "momentum": 0}, {"name": "fedavg"}),
        ({"name": "fedacg", "momentum": 0, "mu": 0.3}, {"name": "fedprox", "mu": 0.3}),
        ({"name": "fedexp", "epsilon": 1e9}, {"name": "fedavg"}),
        ({"name": "pid", "ki": 0, "kd": 0}, {"name": "fedavg"}),
        ({"name": "pid", "kp": 0, "ki": 1, "kd": 0, "leak": 0.9}, {"name": "fedavgm"}),
        ({"name": "fednova"}, {"name": "fedavg"}),
        ({"name": "qfedavg", "q": 0}, {"name": "fedavg", "weighting": "uniform"}),
        ({"name": "fedadagrad", "tau": 1e6, "server_lr": 2e6}, {"name": "fedavg"}),
        ({"name": "fedadam", "beta1": 0, "tau": 1e6, "server_lr": 2e6, "beta2": 1 - 1e-9}, {}),
        ({"name": "fedyogi", "beta1": 0, "tau": 1e6, "server_lr": 2e6}, {"name": "fedavg"}),
        # With everyone present, the two are the same algorithm.
        ({"name": "fedadmm", "penalty": 0.5}, {"name": "feddyn", "alpha": 0.5}),
        (
            {
                "name": "fedadmm-insa",
                "penalty": 2,
                "convexity": 1e-30,
                "damping": 0,
                "balance": 1e9,
            },
            {"name": "fedadmm", "penalty": 2},
        ),
    ],
    ids=lambda table: table.get("name", "fedavg"),
)
def test_neutral_settings_give_the_parent(solve, child, parent):
    data = {"curvatures": [[1, 2], [3, 0.5]], "optima": [[1, 2], [-1, 0]], "sizes": [1, 3]}
    first, second = (
        model_of(solve(rounds=4, data=data, local={"epochs": 3}, **{"name": "fedavg"} | table))
        for table in (child, parent)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=2e-6)


# Two steps cover the shares 1 − 0.9² and 1 − 0.7² of the way to each client's optimum.
DRIFTED = (0.19 - 0.51) / (0.19 + 0.51)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("fedavgm", {"momentum": 0.3}, DRIFTED),
        ("fedacg", {"momentum": 0.3, "mu": 0}, DRIFTED),
        ("fedexp", {"epsilon": 0.1}, DRIFTED),
        ("fedadagrad", {"server_lr": 0.3}, DRIFTED),
        ("fedadam", {"beta1": 0.3, "tau": 0.05, "server_lr": 0.1}, DRIFTED),
        ("fedyogi", {"beta1": 0.3, "tau": 0.05, "server_lr": 0.1}, DRIFTED),
        ("pid", {"leak": 0.3}, DRIFTED),
        ("feddyn", {"alpha": 2}, -0.5),
        ("fedadmm", {"penalty": 2}, -0.5),
    ],
)
def test_fixed_points(solve, name, settings, expected):
    finished = solve(name, 50, local={"epochs": 2}, **settings)
    assert model_of(finished).item() == near(expected, 1e-5)


def test_fednova_removes_the_pull_of_a_client_that_takes_more_steps(solve):
    # The clients cover 1 − 0.9 and 1 − 0.9³ of their way, and weigh 1 and 3.
    settings = {"data": {"curvatures": [1, 1], "sizes": [1, 3]}, "local": {"batch_size": 1}}
    for name, pull in (("fedavg", 3 * 0.271), ("fednova", 0.271)):
        expected = (0.1 - pull) / (0.1 + pull)
        assert model_of(solve(name, 60, **settings)).item() == near(expected, 1e-5)


def test_qfedavg_minimises_the_sum_of_squared_losses_at_q_1(solve):
    # (1 − z)³ = 9(1 + z)³
    root = 9 ** (1 / 3)
    assert model_of(solve("qfedavg", 70, q=1)).item() == near((1 - root) / (1 + root), 1e-5)


@pytest.mark.parametrize("name", ["feddyn", "fedadmm"])
def test_dual_methods_reach_the_weighted_optimum_with_one_client_a_round(solve, name):
    gain = {"alpha" if name == "feddyn" else "penalty": 2}
    turns = {"schedule": {"clients_per_round": 1}, "local": {"epochs": 4}}
    finished = solve(name, 150, data={"sizes": [2, 1]}, **turns, **gain)
    assert model_of(finished).item() == near((2 - 3) / (2 + 3), 1e-4)


EXACT = {"local": {"lr": 0.2, "epochs": 30}, "penalty": 1, "convexity": 1e-30}


def test_insa_tolerance():
    rule = InexactAdaptive(10.0, convexity=0.01, balance=5.0, factor=2.0)
    assert rule.tolerance(torch.tensor([10.0, 1.0])).tolist() == near([0.042764, 0.123775])


def test_insa_with_exact_local_solves(solve):
    first = solve("fedadmm-insa", 1, **EXACT)
    assert clients_of(first, "model").tolist() == near([0.5, -0.75])
    assert clients_of(first, "multiplier").tolist() == near([-0.5, 0.75])
    assert model_of(first).item() == near(-0.247525)
    assert model_of(solve("fedadmm-insa", 2, **EXACT)).item() == near(-0.374351)


@pytest.mark.parametrize("clients", [2, 1])
def test_insa_limit(solve, clients):
    settings = {"local": {"lr": 0.1, "epochs": 4}, "schedule": {"clients_per_round": clients}}
    finished = solve("fedadmm-insa", 240 // clients**2, penalty=1, **settings)
    assert model_of(finished).item() == near(-0.5, 1e-4)
    assert clients_of(finished, "multiplier").tolist() == near([-1.5, 1.5], 1e-3)


def test_insa_stops_early_and_pays_for_its_checks(solve):
    finished = solve("fedadmm-insa", 1, local={"lr": 0.2, "epochs": 10}, penalty=1)
    assert clients_of(finished, "model").tolist() == near([0.46112, -0.72])
    assert model_of(finished).item() == near(-0.256317)
    # 5 and 2 epochs, a check after each, and one at the start.
    assert finished.metrics[0]["local_batches"] == 7 + 7 + 2


def test_insa_with_the_papers_defaults(solve):
    local = {"lr": 0.01, "epochs": 10}
    first = solve("fedadmm-insa", 1, local=local)
    assert model_of(first).item() == near(-0.109781)
    assert clients_of(first, "penalty").tolist() == [5, 5]

    last = solve("fedadmm-insa", 200, local=local)
    assert model_of(last).item() == near(-0.5, 1e-4)
    assert {line["local_batches"] for line in last.metrics[:20]} == {2 * (10 + 10)}


def test_admm_warns_once_of_a_stiff_penalty_and_names_a_client_that_diverges(solve, caplog):
    solve("fedadmm", 3, penalty=9)
    assert "penalty" not in caplog.text
    solve("fedadmm", 3, penalty=10)
    assert caplog.text.count("times a client's penalty") == 1
    with pytest.raises(fedens.DivergedError, match=r"client '[01]'"):
        solve("fedadmm", 3, penalty=1e4, local={"epochs": 20})


@pytest.mark.parametrize(
    "setting", [{"penalty": 0}, {"convexity": 0}, {"damping": -1}, {"balance": 1}, {"factor": 1}]
)
def test_insa_refuses_settings_outside_its_theory(solve, setting):
    with pytest.raises(fedens.InputError, match=next(iter(setting))):
        solve("fedadmm-insa", 1, **setting)


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("FedAvgM", {"server_lr": 0.7}, {"server_momentum": 0.9, "server_learning_rate": 0.7}),
        # Flower starts v at 0 and not at τ², which a tiny τ hides.
        ("FedAdagrad", {"tau": 1e-9}, {"eta": 0.1, "tau": 1e-9}),
        ("FedYogi", {"tau": 1e-9}, {"eta": 0.01, "tau": 1e-9}),
        ("FedAdam", {"tau": 1e-9}, {"tau": 1e-9}),
        ("QFedAvg", {"q": 0.7}, {"q": 0.7, "client_learning_rate": 0.1}),
    ],
)
def test_agrees_with_flower(solve, monkeypatch, name, ours, theirs):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    from flwr import app
    from flwr.serverapp import strategy as stock
    from flwr.supercore.task_identity import TaskIdentity

    for key in ("run_id", "task_id", "node_id"):
        monkeypatch.setattr(TaskIdentity, f"_{key}", 1)
    curvatures, optima = np.array([[1, 2], [3, 0.5]]), np.array([[1, 2], [-1, 0.0]])
    sizes, flower = [1, 3], getattr(stock, name)(**theirs)

    class Nodes:
        def get_node_ids(self):
            return [10, 11]

    def reply(message):
        node, z = (
            message.metadata.dst_node_id - 10,
            message.content["arrays"].to_numpy_ndarrays()[0],
        )
        gap = z - optima[node]
        metrics = {"num-examples": sizes[node], "train_loss": float(curvatures[node] @ gap**2 / 2)}
        arrays = app.ArrayRecord([z - 0.1 * curvatures[node] * gap])
        content = app.RecordDict({"arrays": arrays, "metrics": app.MetricRecord(metrics)})
        return app.Message(content, reply_to=message)

    arrays = app.ArrayRecord([np.zeros(2)])
    for number in range(1, 6):
        if name == "FedAdam":  # undo Flower's bias correction, which the paper does not have
            flower.eta = 0.01 * (1 - 0.9 ** (number + 1)) / math.sqrt(1 - 0.99 ** (number + 1))
        messages = flower.configure_train(number, arrays, app.ConfigRecord(), Nodes())
        arrays, _ = flower.aggregate_train(number, [reply(message) for message in messages])

    data = {"curvatures": curvatures.tolist(), "optima": optima.tolist(), "sizes": sizes}
    model = model_of(solve(name.lower(), 5, data=data, **ours))
    assert model.tolist() == near(arrays.to_numpy_ndarrays()[0].tolist())
