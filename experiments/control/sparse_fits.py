"""Noisy samples fitted by the three linear programs, and by descent and sparsification."""

import numpy as np
from canvas import draw, panels
from curve_error import curve

from fedens.control import sparse, sparse_sgd
from fedens.control.fitting import Training
from fedens.randomness import keyed_generator


def make(full):
    n, fidelity = 60 if full else 20, 300
    x = np.linspace(-1, 1, n)[:, None]
    y = curve(x[:, 0]) + keyed_generator(0, "sparse").normal(0, 0.15, n)
    grid = sparse.neuron_grid(1, per_axis=129 if full else 65)
    wide = sparse_sgd.train(x, y, 10 * n, fidelity, Training(epochs=4000, lr=0.03, decay=0.6))
    networks = {
        "Exact": sparse.fit_exact(x, y, grid).network,
        "Within 0.2": sparse.fit_within(x, y, 0.2, grid).network,
        f"Regularised, λ = {fidelity}": sparse.fit_regularised(x, y, fidelity, grid).network,
        f"Descent on {10 * n}, sparsified": sparse.sparsify(wide, x),
    }
    line = np.linspace(-1, 1, 400)[:, None]
    figure, axes = panels(1, 4, size=(2.7, 3), sharey=True)
    for panel, (name, network) in zip(axes, networks.items(), strict=True):
        panel.plot(line, curve(line), color="0.85", lw=4)
        panel.plot(line, network(line))
        panel.plot(x, y, "k.", ms=4)
        title = f"{name}\n{len(network.weights)} neurons, ‖ω‖₁ = {network.norm:.1f}"
        panel.set(xlabel="x", title=title)
    return figure


draw(make)
