"""A flow trained on the running loss arrives early; one trained on the final loss does not."""

import numpy as np
from canvas import draw, panels

from fedens.control.fitting import Training
from fedens.control.flows import follow, make_flow
from fedens.control.tracking import fit_endpoints
from fedens.control.turnpike import fit_turnpike
from fedens.randomness import keyed_generator


def make(full):
    starts = keyed_generator(0, "turnpike").normal(size=(128 if full else 16, 2))
    targets = np.sign(starts) * [2, 0]
    flow = make_flow(2, 8, layers=20, activation="tanh", horizon=5, solver="euler")
    training = Training(epochs=5000 if full else 500, lr=0.02, decay=1)
    figure, axes = panels(1, 3, size=(3.4, 3.2))
    fits = {"Running loss": fit_turnpike, "Final loss": fit_endpoints}
    for index, (name, fit) in enumerate(fits.items()):
        times, path = follow(fit(flow, starts, targets, training).model, starts)
        axes[index].plot(times, path[..., 0], color=f"C{index}", lw=1)
        axes[index].set(xlabel="t", ylabel="x₁", title=name)
        axes[2].semilogy(times, ((path - targets) ** 2).mean(axis=(1, 2)), label=name)
    axes[2].set(xlabel="t", ylabel="MSE", title="Error along the way")
    axes[2].legend()
    return figure


draw(make)
