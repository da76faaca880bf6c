"""Figure 1 of the ensemble paper: a gradient flow nears the least-squares fit."""

import numpy as np
from canvas import draw, panels

from fedens.control.gradient_flow import LeastSquaresFlow
from fedens.randomness import keyed_generator


def curve(x):
    return np.cos(1.15 * np.pi * x) + np.sin(1.15 * np.pi * x)


def powers(x):
    return np.vander(x, 5, increasing=True)


def noisy_fit():
    rng = keyed_generator(0, "curve fit")
    x = rng.uniform(-1, 1, 20)
    return x, LeastSquaresFlow(powers(x), curve(x) + rng.normal(0, 0.05**0.5, 20))


def make(full):
    _, flow = noisy_fit()
    times = np.linspace(0, 100, 1001)
    thetas = flow(times)
    figure, (left, right) = panels(1, 2)
    left.plot(times, np.linalg.norm(thetas - flow.limit, axis=1))
    left.set(xlabel="t", ylabel="‖θ(t) − θ*‖", title="Distance from the least-squares fit", ylim=0)
    right.plot(times, flow.loss(thetas), label="L(θ(t))")
    right.axhline(flow.loss(flow.limit), color="black", ls="--", lw=1, label="L(θ*)")
    right.set(xlabel="t", ylabel="L", title="Loss", ylim=0)
    right.legend()
    return figure


if __name__ == "__main__":
    draw(make)
