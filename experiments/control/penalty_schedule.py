"""A weight decay found by the adjoint, and the same schedule by rounds."""

import numpy as np
from canvas import draw, panels

from fedens.control.penalty import PenaltyControl, per_round


def distance_to(centre):
    return lambda theta: (theta - centre).square().sum() / 2


def make(full):
    steps = 200 if full else 20
    problem = PenaltyControl(
        distance_to(2), [distance_to(0)], distance_to(1), [0], 2 / steps, steps
    )
    best, times = problem.optimise(), np.linspace(0, 2, steps + 1)
    figure, (left, right) = panels(1, 2)
    left.stairs(-best.weights[:, 0], times, baseline=None, label="by step")
    left.stairs(
        per_round(best.weights[:, 0], 5), np.linspace(0, 2, 6), baseline=None, label="5 rounds"
    )
    left.set(xlabel="t", ylabel="−u", title="Weight decay")
    right.plot(times, best.path, label="scheduled")
    right.plot(times, problem.path(0 * best.weights), color="0.5", label="no penalty")
    right.axhline(1, color="black", ls="--", lw=1, label="best for validation")
    right.set(xlabel="t", ylabel="θ", title="The parameter")
    left.legend()
    right.legend()
    return figure


draw(make)
