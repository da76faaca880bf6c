"""Figure 2 of the ensemble paper: the polynomials that a gradient flow passes through."""

import numpy as np
from canvas import draw, panels
from curve_error import noisy_fit, powers
from matplotlib import colormaps


def make(full):
    samples, flow = noisy_fit()
    x = np.linspace(-1, 1, 200)
    figure, axes = panels(1, 1, size=(6, 3.8))
    for t in range(10, 101, 10):
        label = f"t = {t}" if t in (10, 50, 100) else None
        axes.plot(x, powers(x) @ flow(t), color=colormaps["viridis_r"](t / 100), label=label)
    axes.plot(x, powers(x) @ flow.limit, "r--", label="least squares")
    axes.plot(samples, flow.targets, "k.", label="samples")
    axes.set(xlabel="x", ylabel="y", title="The fit at t = 10, 20, …, 100")
    axes.legend()
    return figure


draw(make)
