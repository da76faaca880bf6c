"""FedMuon against the paper's algorithm, written out step by step."""

import math

import numpy as np
import pytest
import torch

from fedens.federation.storage.checkpoint import Checkpoint
from fedens.federation.storage.folder import RunFolder
from fedens.training.polar import polar_factor

ROWS, FEATURES, CLASSES, LR = 12, 5, 3, 0.01
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(2, ROWS, FEATURES, generator=GENERATOR) + torch.tensor([[[0.5]], [[-0.5]]])
Y = torch.arange(2 * ROWS).view(2, ROWS) % CLASSES
START = 0.1 * torch.randn(CLASSES, FEATURES, generator=GENERATOR)


def papers_algorithm(rounds, steps, alignment, beta):
    z, last_delta, shared = START, torch.zeros_like(START), torch.zeros_like(START)
    for _ in range(rounds):
        ends, momenta = [], []
        for x, labels in zip(X, Y, strict=True):
            y, momentum = z, shared
            for _ in range(steps):
                errors = (x @ y.T).softmax(dim=1) - torch.eye(CLASSES)[labels]
                gradient = errors.T @ x / ROWS
                momentum = momentum.lerp(gradient, 1 - beta)
                direction = 0.2 * math.sqrt(FEATURES) * polar_factor(gradient.lerp(momentum, beta))
                y = y - LR * (1 - alignment) * direction + alignment * last_delta / steps
            ends.append(y)
            momenta.append(momentum)
        last_delta, shared = torch.stack(ends).mean(dim=0) - z, torch.stack(momenta).mean(dim=0)
        z = z + last_delta
    return z


def ours(run, rounds, steps, alignment, beta):
    model = torch.nn.Linear(FEATURES, CLASSES, bias=False)
    model.weight.data = START.clone()
    finished = run(
        data={
            "x": X.flatten(0, 1).numpy(),
            "y": Y.flatten().numpy(),
            "client": np.arange(24) // 12,
        },
        model=model,
        rounds=rounds,
        strategy={"name": "fedmuon", "alignment": alignment, "momentum": beta},
        local={"lr": LR, "lr_decay": 0, "clip": 0, "weight_decay": 0, "epochs": steps},
        settings={"data.test_fraction": 0, "data.validation_fraction": 0, "data.scaling": "none"},
    )
    return Checkpoint.read(RunFolder(finished.folder)).progress.state["model"].view_as(START)


def test_one_local_step_is_the_papers_algorithm(run):
    settings = (6, 1, 0.4, 0.8)
    torch.testing.assert_close(ours(run, *settings), papers_algorithm(*settings), rtol=0, atol=1e-6)


def test_several_steps_stay_close_to_it(run):
    exact = papers_algorithm(10, 5, 0.5, 0.9)
    uncoupled = papers_algorithm(10, 5, 0.0, 1e-6)
    error = (ours(run, 10, 5, 0.5, 0.9) - exact).norm()
    assert error < 0.05 * (exact - START).norm()
    assert error < 0.2 * (uncoupled - exact).norm()


def test_its_first_round_without_alignment_is_fedavg_with_muon(run):
    fedmuon = run(rounds=1, strategy={"name": "fedmuon", "alignment": 0})
    fedavg = run(rounds=1, strategy="fedavg", local={"optimizer": "muon", "momentum": 0.98})
    assert fedmuon.summary["trainer"] == "fused"
    assert fedmuon.summary["test_loss"] == pytest.approx(fedavg.summary["test_loss"], abs=1e-6)
