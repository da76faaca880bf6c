"""FedBuff is FedAvg when clients are equal, and is sooner than FedAvg when they are not."""

import numpy as np
from common import SEEDS, draw, panels, run

from fedens import DivergedError

EQUAL = {"data": {"source": "quadratic"}, "clients": 10, "rounds": 30}
STRAGGLERS = {"clients": 40, "system": {"speed_spread": 1.0}, "local": {"lr_decay": 0}}
TARGET = 0.9
# Each keeps 20 clients training, and gets 1,000 updates.
RIVALS = {
    "fedavg": ({"clients_per_round": 20}, 50),
    "fedbuff": ({"concurrency": 20, "clients_per_round": 5}, 200),
    "fedasync": ({"concurrency": 20, "clients_per_round": 20}, 50),
}
RATES = (0.3, 1.0, 3.0)


def time_to_target(curves):
    reached = np.flatnonzero(np.array(curves["test_accuracy"]) >= TARGET)
    return curves["sim_seconds"][reached[0]] if len(reached) else np.inf


def make():
    figure, (left, right) = panels(2)
    for strategy, style in (("fedavg", "-"), ("fedbuff", "o")):
        left.plot(
            run(**EQUAL, strategy=strategy)["curves"]["distance"], style, ms=4, label=strategy
        )
    left.set(title="Equal clients, full buffer", xlabel="round", ylabel="distance to the optimum")
    left.legend()

    for strategy, (schedule, rounds) in RIVALS.items():

        def curves(lr, seed, strategy=strategy, schedule=schedule, rounds=rounds):
            settings = STRAGGLERS | {"local": STRAGGLERS["local"] | {"lr": lr}, "seed": seed}
            try:
                return run(**settings, strategy=strategy, schedule=schedule, rounds=rounds)[
                    "curves"
                ]
            except DivergedError:
                return {"test_accuracy": []}

        lr = min(RATES, key=lambda lr: time_to_target(curves(lr, seed=len(SEEDS))))
        runs = [curves(lr, seed) for seed in SEEDS]
        times = [time_to_target(found) for found in runs]
        print(f"{strategy}, lr {lr}: median {np.median(times):.1f} s of {np.round(times, 1)}")
        right.semilogx(runs[0]["sim_seconds"], runs[0]["test_accuracy"], lw=1, label=strategy)
    right.axhline(TARGET, color="0.6", lw=0.8)
    right.set(title="Stragglers on digits", xlabel="simulated seconds", ylabel="test accuracy")
    right.legend()
    return figure


draw(make)
