"""FedAvg on Fashion-MNIST under the protocol of NIID-Bench (Li et al. 2022, arXiv 2102.02079).

Prints the best test accuracy over the rounds, beside that of Flower's `niid_bench` baseline.
A run is 470,000 steps of LeNet, about eight minutes of one core.
"""

import argparse
import tempfile

import numpy as np

import fedens
from fedens.data import DataSettings, PartitionSettings, load

CLIENTS = 10
FLOWER = {"iid": 89.23, "dirichlet": 88.09}
PROTOCOL = {
    "rounds": 50,
    "model": {"name": "cnn"},
    "strategy": {"name": "fedavg"},
    "data": {"scaling": "none", "validation_fraction": 0},
    "local": {
        "epochs": 10,
        "batch_size": 64,
        "lr": 0.01,
        "lr_decay": 0,
        "momentum": 0.9,
        "weight_decay": 1e-5,
        "clip": 0,
    },
    "output": {"report": False},
}


def capped_dirichlet(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's client. Unlike our `dirichlet`, a client with its even share gets no more."""
    while True:
        owners = np.full(len(labels), -1)
        for label in np.unique(labels):
            sizes = np.bincount(owners[owners >= 0], minlength=CLIENTS)
            shares = rng.dirichlet([0.5] * CLIENTS) * (sizes < len(labels) / CLIENTS)
            rows = rng.permutation(np.flatnonzero(labels == label))
            ends = np.cumsum(shares) / shares.sum() * len(rows)
            owners[rows] = np.searchsorted(ends, np.arange(len(rows)), side="right")
        if np.bincount(owners, minlength=CLIENTS).min() >= 10:
            return owners


def best_accuracy(split: str, seed: int, workers: int | None) -> float:
    source = load(DataSettings(source="fashion-mnist"), PartitionSettings(), seed).source
    train, test, rng = source.records, source.test, np.random.default_rng(seed)
    labels = train.y.codes
    client = (
        rng.permutation(len(labels)) % CLIENTS if split == "iid" else capped_dirichlet(labels, rng)
    )
    data = {"x": train.x, "y": labels, "client": client, "x_test": test.x, "y_test": test.y.codes}
    with tempfile.TemporaryDirectory() as folder:
        run = fedens.run(PROTOCOL, data=data, seed=seed, workers=workers, out=folder, progress=True)
        return 100 * max(line["test_accuracy"] for line in run.metrics)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--splits", nargs="+", choices=FLOWER, default=list(FLOWER))
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for split in arguments.splits:
            ours = best_accuracy(split, seed, arguments.workers)
            print(f"{split}, seed {seed}: {ours:.2f}% (Flower: {FLOWER[split]:.2f}%)", flush=True)
