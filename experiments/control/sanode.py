"""A semi-autonomous Neural ODE against layered ones, on held-out trajectories."""

import numpy as np
from canvas import draw, panels

from fedens.control import systems
from fedens.control.fitting import Training
from fedens.control.flows import follow, make_flow
from fedens.control.tracking import fit_trajectories
from fedens.randomness import keyed_generator

HORIZON, STEPS, UNTIL = 5, 100, 7


def best_fit(flow, paths, full):
    """Every model tries the same rates, and keeps the one of least training loss."""
    epochs, rates = (10_000, [1e-3]) if full else (400, [3e-3, 1e-2, 3e-2])
    fits = [fit_trajectories(flow, paths, Training(epochs=epochs, lr=lr)) for lr in rates]
    return min(fits, key=lambda fit: fit.losses[-1]).model


def make(full):
    width = 1000 if full else 100
    models = {
        "SA-NODE": {"width": width, "timed": True},
        "10 layers": {"width": width * 6 // 50, "layers": 10},
        "100 layers": {"width": width, "layers": STEPS},
    }
    axis = np.linspace(-2, 2, 21)
    starts = keyed_generator(0, "starts").permutation(
        np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2)
    )
    times = np.linspace(0, UNTIL, UNTIL * STEPS // HORIZON + 1)
    figure, rows = panels(2, 2, size=(4.6, 3.3))
    for field, (left, right) in zip((systems.pendulum, systems.duffing), rows, strict=True):
        seen, held_out = np.split(systems.trajectories(field, starts, times), [220], axis=1)
        shown = held_out[: STEPS + 1, :6]
        left.plot(shown[..., 0], shown[..., 1], color="0.8", lw=4)
        for name, options in models.items():
            flow = make_flow(2, **options, horizon=HORIZON, solver="euler", steps=STEPS)
            path = follow(best_fit(flow, seen[: STEPS + 1], full), held_out[0], UNTIL)[1]
            errors = ((path - held_out) ** 2).mean(axis=(1, 2))
            label = f"{name}, {sum(p.numel() for p in flow.parameters()):,} parameters"
            right.semilogy(times[1:], errors[1:], label=label)
            print(f"{field.__name__}, {label}: held-out MSE {errors[: STEPS + 1].mean():.2g}")
            if name == "SA-NODE":
                left.plot(path[: STEPS + 1, :6, 0], path[: STEPS + 1, :6, 1], color="C0", lw=1)
        left.set(xlabel="x", ylabel="y", title=f"{field.__name__.title()}: exact (grey), SA-NODE")
        right.axvspan(HORIZON, UNTIL, color="0.92")
        right.set(xlabel="t (shaded: past the training horizon)", ylabel="held-out MSE")
        right.legend(loc="lower right")
    return figure


draw(make)
