"""Gossip mixes at the rate that its graph predicts, and two of its three rules are exact."""

import numpy as np
from common import draw, panels, run

QUADRATICS = {"data": "quadratic", "clients": 16}


def make():
    figure, (left, right) = panels(2)
    # The first round scatters the models. After it the rate is 10⁻³⁰, and they only mix.
    scatter = {"lr": 0.5, "lr_decay": 1e30, "clip": 0}
    for colour, graph in enumerate(("ring", "torus", "random")):
        found = run(**QUADRATICS, strategy="dpsgd", schedule={"graph": graph}, local=scatter)
        measured, gap = np.array(found["curves"]["disagreement"]), found["spectral_gap"]
        last = min(np.flatnonzero(measured > 1e-5)[-1], 49)
        rounds = np.arange(last + 1)
        left.semilogy(
            rounds, measured[rounds], f"C{colour}o", ms=3, label=f"{graph}, gap {gap:.3f}"
        )
        left.semilogy(rounds, measured[last] * (1 - gap) ** (rounds - last), f"C{colour}", lw=1)
        print(f"{graph}: factor {measured[last] / measured[last - 1]:.4f}, predicted {1 - gap:.4f}")
    left.set(title="Mixing alone; lines have slope 1 − gap", xlabel="round", ylabel="disagreement")
    left.legend()

    steady = {"lr": 0.1, "lr_decay": 0, "clip": 0}
    for strategy in ("dpsgd", "gradient-tracking", "pi-consensus"):
        curves = run(**QUADRATICS, strategy=strategy, local=steady, rounds=1000)["curves"]
        errors = np.hypot(curves["distance"], curves["disagreement"])
        right.semilogy(errors, label=strategy)
        print(f"{strategy}: {errors[-1]:.1e} from the optimum")
    right.set(
        title="Unlike quadratics on a ring", xlabel="round", ylabel="RMS distance to the optimum"
    )
    right.legend()
    return figure


draw(make)
