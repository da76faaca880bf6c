"""Four digits, rebuilt from one update: as it is, clipped, and clipped with noise."""

from common import draw
from matplotlib.figure import Figure
from torch.nn.functional import pad

import fedens


def make():
    found = fedens.audit(rows=4, partition="iid", settings={"data.scaling": "none"}, iterations=400)
    errors, rows = found.summary()["attacks"], {"the client's rows": found.truth, **found.guesses}
    figure = Figure((9.2, 2.3), layout="constrained")
    for axis, (name, images) in zip(figure.subplots(1, len(rows)), rows.items(), strict=True):
        tiles = pad(images, (1, 1, 1, 1)).reshape(2, 2, 10, 10).transpose(1, 2).reshape(20, 20)
        axis.imshow(tiles, cmap="gray_r", vmin=0, vmax=1)
        axis.set_title(name, fontsize=10)
        axis.set(xticks=[], yticks=[])
        if name in errors:
            axis.set_xlabel(f"PSNR {errors[name]['psnr']:.1f} dB")
    return figure


draw(make)
