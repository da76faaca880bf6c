"""Trained flows match 16 random pairs of points, with their neurons in one layer or in many."""

import numpy as np
from canvas import draw, panels

from fedens.control.fitting import Training
from fedens.control.flows import make_flow
from fedens.control.tracking import fit_endpoints
from fedens.randomness import keyed_generator

NEURONS = [16, 64, 256]


def final_error(neurons, layers, seed, epochs):
    starts, targets = keyed_generator(seed, "pairs").normal(size=(2, 16, 3))
    flow = make_flow(3, neurons // layers, layers=layers, solver="midpoint", steps=16, seed=seed)
    trainings = [Training(epochs=epochs, lr=lr) for lr in (0.01, 0.03, 0.1)]
    return min(fit_endpoints(flow, starts, targets, each).losses[-1] for each in trainings)


def make(full):
    seeds, epochs = (10, 3000) if full else (3, 400)
    figure, axes = panels(1, 1, size=(6, 3.8))
    for layers, label in ((1, "1 layer (autonomous)"), (4, "4 layers"), (16, "16 layers")):
        errors = [[final_error(n, layers, seed, epochs) for seed in range(seeds)] for n in NEURONS]
        axes.loglog(NEURONS, np.median(errors, axis=1), "o-", label=label)
        axes.fill_between(NEURONS, np.min(errors, axis=1), np.max(errors, axis=1), alpha=0.15)
    axes.set(
        xlabel="neurons in all", ylabel="training MSE", title=f"Median and range of {seeds} draws"
    )
    axes.set_xticks(NEURONS, NEURONS)
    axes.set_xticks([], minor=True)
    axes.legend()
    return figure


draw(make)
