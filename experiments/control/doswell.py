"""Doswell's front, carried by learned characteristics, beside the exact one."""

from functools import partial

import numpy as np
from canvas import draw, panels

from fedens.control import systems, transport
from fedens.control.fitting import Training
from fedens.control.flows import make_flow
from fedens.control.tracking import fit_trajectories, fit_velocities


def square(n):
    axis = np.linspace(-5, 5, n)
    return np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2)


def make(full):
    paths = systems.trajectories(systems.doswell, square(31), np.linspace(0, 5, 51))
    flow = make_flow(
        2, 200, timed=True, activation="sigmoid", horizon=5, solver="midpoint", steps=50
    )
    flow = fit_velocities(
        flow, paths, Training(epochs=200, lr=0.03, decay=0.6, batch_size=256)
    ).model
    polish = Training(epochs=10_000 if full else 50, lr=1e-4, batch_size=128)
    flow = fit_trajectories(flow, paths, polish, penalty=0).model

    side = 150
    points = square(side)
    figure, axes = panels(2, 3, size=(2.9, 2.7), sharex=True, sharey=True)
    for column, (time, thickness) in zip(axes.T, [(2, 1), (5, 1), (5, 0.1)], strict=True):
        front = partial(systems.doswell_front, thickness=thickness)
        exact, learned = front(points, time), transport.density(flow, points, front, time)
        error = f"mean error {np.abs(learned - exact).mean():.3f}"
        titles = f"Exact, t = {time}, δ = {thickness}", f"SA-NODE, {error}"
        print(*titles, sep=": ")
        for panel, values, title in zip(column, (exact, learned), titles, strict=True):
            style = {"extent": (-5, 5, -5, 5), "origin": "lower", "vmin": -1, "vmax": 1}
            image = panel.imshow(values.reshape(side, side), cmap="RdBu_r", **style)
            panel.set_title(title)
    figure.colorbar(image, ax=axes, label="ρ", shrink=0.7)
    return figure


draw(make)
