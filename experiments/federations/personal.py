"""Clustering finds planted groups, and personal models beat the global one under label skew."""

import numpy as np
from common import SEEDS, accuracy, draw, panels, run
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

CLIENTS, GROUPS = 30, 3
SKEW = {"name": "labels", "labels_per_client": 2, "clients": 20}


def planted():
    """Digits dealt to clients at random. Each group of clients names the classes its own way."""
    x, y = load_digits(return_X_y=True)
    client = np.random.default_rng(0).permutation(len(y)) % CLIENTS
    return {"x": x, "y": (y + 3 * (client % GROUPS)) % 10, "client": client}


def make():
    figure, (left, right) = panels(2)
    for strategy in ("fedavg", "ifca", "hardmax"):
        settings = {"data": planted(), "strategy": strategy, "local": {"lr": 0.3}}
        runs = [run(**settings, seed=seed) for seed in SEEDS]
        curves = np.mean([found["curves"]["test_accuracy"] for found in runs], axis=0)
        left.plot(range(1, 51), 100 * curves, label=strategy)
        agreement = [
            adjusted_rand_score([int(name) % GROUPS for name in own], list(own.values()))
            for found in runs
            if (own := found.get("clusters"))
        ]
        print(f"{strategy}: {100 * curves[-1]:.1f}%, adjusted Rand {np.round(agreement, 2)}")
    left.set(title="Three planted groups", xlabel="round", ylabel="test accuracy, %")
    left.legend()

    names = ("fedavg", "consensus", "fedper", "ditto", "ifca", "hardmax")
    scores = [accuracy(strategy=name, partition=SKEW, local={"lr": 0.3}) for name in names]
    print({name: round(score, 1) for name, score in zip(names, scores, strict=True)})
    right.bar_label(
        right.barh(names, scores, color=["0.6"] * 2 + ["C0"] * 4), fmt="%.1f", padding=2
    )
    right.set(title="Two labels a client", xlabel="accuracy on own test rows, %", xlim=(0, 110))
    right.invert_yaxis()
    return figure


draw(make)
