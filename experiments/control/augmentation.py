"""Two points on a line cannot swap places, until the line gains a second coordinate."""

from canvas import draw, panels

from fedens.control.fitting import Training
from fedens.control.flows import augment, follow, make_flow
from fedens.control.tracking import fit_endpoints


def make(full):
    training = Training(epochs=3000 if full else 300, lr=0.02, decay=1)
    figure, axes = panels(1, 2, sharex=True)
    for extra, panel in enumerate(axes):
        starts = augment([[-1], [1]], extra)
        flow = make_flow(1 + extra, 16, activation="tanh", steps=10)
        fit = fit_endpoints(flow, starts, [[1], [-1]], training)
        times, path = follow(fit.model, starts)
        height = path[..., 1] if extra else times[:, None].repeat(2, axis=1)
        panel.plot(path[..., 0], height, ".-", label=["−1 → 1", "1 → −1"])
        panel.plot(path[0, :, 0], height[0], "ko", label="start")
        title = f"{'Augmented' if extra else 'On the line'}: MSE {fit.losses[-1]:.2g}"
        panel.set(xlabel="x", ylabel="extra coordinate" if extra else "t", title=title)
    axes[0].legend()
    return figure


draw(make)
