"""Untuned consensus on unlike federations, against FedAvg at the best of four rates.

FedAvg's rate is picked on the reported test scores, which can only flatter it.

python experiments/comparison/untuned.py
"""

from sklearn.datasets import load_breast_cancer

import fedens
from fedens.analysis.comparing.statistics import paired
from fedens.analysis.comparing.tables import Table
from fedens.analysis.report.formats import as_markdown

RATES = (0.03, 0.1, 0.3, 1.0)  # for a round, divided among its epochs
FASHION = {"data.source": "fashion-mnist", "evaluation.every": 10}
FEDERATIONS = {
    "digits, 20 clients": {},
    "digits, 4 clients, 20 epochs": {"clients": 4, "local.epochs": 20, "rounds": 30},
    "digits, 1 of 100 clients": {"clients": 100, "schedule.clients_per_round": 1, "rounds": 200},
    "digits, `cnn`": {"model": "cnn", "evaluation.every": 5},
    "spirals, 5 epochs": {"data.source": "spirals", "local.epochs": 5, "rounds": 100},
    "breast-cancer table, 8 clients": {"clients": 8, "data": load_breast_cancer(return_X_y=True)},
    "Fashion-MNIST, 10 of 1,000 clients": FASHION
    | {"clients": 1000, "schedule.clients_per_round": 10, "rounds": 100},
    "Fashion-MNIST, `cnn`, 5 of 200 clients": FASHION
    | {"clients": 200, "schedule.clients_per_round": 5, "model": "cnn"},
}

rows = []
for number, (name, settings) in enumerate(FEDERATIONS.items()):
    epochs = settings.get("local.epochs", 1)
    variants = {
        f"fedavg-{rate}": {"strategy": {"name": "fedavg"}, "local": {"lr": rate / epochs}}
        for rate in RATES
    }
    entries = fedens.compare(
        {"seed": 200, "compare": variants, "output.report": False},
        strategies=["consensus", *variants],
        out=f"runs/untuned/{number}",
        settings=settings,
    ).record.strategies
    ours = entries.pop("consensus")
    assert not any(ours.failures), ours.failures
    finished = [label for label, entry in entries.items() if not any(entry.failures)]
    best = max(finished, key=lambda label: entries[label].score.mean)
    gain = paired(ours.scores, entries[best].scores)
    rows.append(
        [
            name,
            f"{100 * ours.score.mean:.1f}",
            f"{100 * entries[best].score.mean:.1f} ({best.removeprefix('fedavg-')})",
            f"{100 * gain.mean:+.1f} ± {100 * (gain.high - gain.mean):.1f}",
        ]
    )
header = ["federation", "consensus (%)", "FedAvg (%, rate)", "difference"]
print(as_markdown(Table("", "", header, rows)))
