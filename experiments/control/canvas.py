"""The command line and the saving that these scripts share."""

import argparse
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

GALLERY = Path(__file__).resolve().parents[2] / "docs" / "figures" / "control"


def draw(make) -> None:
    """Save the figure that `make(full)` returns."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--full", action="store_true", help="the size that docs/gallery.md gives")
    parser.add_argument("--out", type=Path, help="default: the gallery's folder")
    options = parser.parse_args()
    name = Path(sys.argv[0]).stem + ("-full" if options.full else "")
    out = options.out or GALLERY / f"{name}.png"
    out.parent.mkdir(parents=True, exist_ok=True)
    make(options.full).savefig(out, dpi=80)
    print(f"Wrote {out}")


def panels(rows: int, columns: int, size=(4.2, 3.3), **options):
    rcParams.update({"axes.titlesize": 11, "legend.fontsize": 9})
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)
