"""The switches that the constructions use, against N/p and m/d."""

import numpy as np
from canvas import draw, panels

from fedens.control.construction import classify, interpolate, switches
from fedens.randomness import keyed_generator


def make(full):
    sizes = np.arange(4, 101 if full else 41, 4)
    rng = keyed_generator(0, "switches")
    figure, (left, right) = panels(1, 2)
    for k, marker in ((2, "o"), (3, "s"), (8, "^")):
        counts = [switches(interpolate(*rng.normal(size=(2, n, 3)), width=k)) for n in sizes]
        left.plot(sizes / k, counts, marker, ms=4, label=f"p = {k}")
        models = [classify(rng.random((3 * m, k)), np.arange(3 * m) < m) for m in sizes]
        right.plot(sizes / k, [switches(model) for model in models], marker, ms=4, label=f"d = {k}")
    ratios = np.arange(1, sizes[-1] // 2 + 1)
    for panel, factor, ratio in ((left, 2, "N/p"), (right, 4, "m/d")):
        bound = factor * ratios - 1
        label = f"published bound, {factor}⌈{ratio}⌉ − 1"
        panel.stairs(bound, [0, *ratios], baseline=None, color="0.5", label=label)
        panel.set(xlabel=ratio, ylabel="switches")
        panel.legend()
    left.set_title("Interpolating N points with width p")
    right.set_title("Separating m points from 2m in dimension d")
    return figure


draw(make)
