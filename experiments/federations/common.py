"""What these scripts share: throwaway runs, and a figure's command line."""

import argparse
import sys
import tempfile
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

import fedens

GALLERY = Path(__file__).resolve().parents[2] / "docs" / "figures" / "federations"
SEEDS = range(5)


def run(**settings):
    """A run's summary, with each of its metrics as a list under "curves"."""
    with tempfile.TemporaryDirectory() as folder:
        finished = fedens.run(out=folder, workers=1, output={"report": False}, **settings)
        lines = finished.metrics
    curves = {name: [line.get(name) for line in lines] for name in lines[-1]}
    return finished.summary | {"curves": curves}


def accuracy(**settings):
    """The mean over `SEEDS` of the last round's test accuracy, in percent."""
    runs = [run(seed=seed, evaluation={"every": 0}, **settings) for seed in SEEDS]
    return 100 * sum(found["test_accuracy"] for found in runs) / len(runs)


def panels(columns):
    rcParams.update({"axes.titlesize": 11, "legend.fontsize": 9})
    figure = Figure((4.6 * columns, 3.5), layout="constrained")
    return figure, figure.subplots(1, columns)


def draw(make):
    """Save the figure that `make()` returns."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--out", type=Path, default=GALLERY / f"{Path(sys.argv[0]).stem}.png")
    out = parser.parse_args().out
    out.parent.mkdir(parents=True, exist_ok=True)
    make().savefig(out, dpi=80)
    print(f"Wrote {out}")
