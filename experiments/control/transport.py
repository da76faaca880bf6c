"""A Gaussian carried onto two moons, by maximum likelihood."""

import numpy as np
from canvas import draw, panels
from scipy.stats import multivariate_normal
from sklearn.datasets import make_moons

from fedens.control import transport
from fedens.control.fitting import Training
from fedens.control.flows import make_flow


def make(full):
    moons = make_moons(4000, noise=0.08, random_state=0)[0]
    seen, held_out = np.split((moons - moons[:2000].mean(0)) / moons[:2000].std(0), 2)
    flow = make_flow(2, 16, layers=4, activation="tanh", horizon=2, steps=12)
    training = Training(epochs=2000 if full else 100, lr=0.02, batch_size=250)
    flow = transport.fit_density(flow, seen, training).model
    gaussian = multivariate_normal(seen.mean(0), np.cov(seen.T))
    print(f"Held-out log-likelihood {transport.log_density(flow, held_out).mean():.2f}")
    print(f"The best Gaussian's {gaussian.logpdf(held_out).mean():.2f}")

    axis = np.linspace(-3, 3, 150)
    points = np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2)
    figure, axes = panels(1, 4, size=(2.7, 3.1), sharex=True, sharey=True)
    for panel, time in zip(axes, (0, 1, 2), strict=False):
        values = transport.density(flow, points, multivariate_normal([0, 0]).pdf, time)
        panel.imshow(values.reshape(150, 150), extent=(-3, 3, -3, 3), origin="lower", cmap="Blues")
        panel.set_title(f"Density at t = {time}")
    print(f"Mass within the picture {values.sum() * (axis[1] - axis[0]) ** 2:.3f}")
    axes[3].plot(*held_out[:500].T, ".", ms=2, color="C1", label="held out")
    axes[3].plot(*transport.sample(flow, 500).T, ".", ms=2, color="C0", label="drawn")
    axes[3].set(xlim=(-3, 3), ylim=(-3, 3), aspect=1, title="Samples")
    axes[3].legend(markerscale=4, ncols=2, loc="upper center")
    return figure


draw(make)
