"""Tune strategies on federation A or B, and write their best settings to tuned/.

    python experiments/comparison/tuning.py a fedacg fedmuon

Trials are kept in runs/tuning, so an interrupted search continues.
"""

import sys
from pathlib import Path

import tomli_w

from fedens.analysis.comparing.compare import TUNING_SEED
from fedens.analysis.comparing.tune import tune
from fedens.analysis.comparing.variants import Variant
from fedens.federation.setup.config import nested
from fedens.federation.setup.request import Request

HERE = Path(__file__).parent
TRIALS = 64
# Fashion-MNIST's test images score about a point below its validation images.
VALIDATION_TARGETS = (0.85, 0.87)

federation, *names = sys.argv[1:]
folder = Path("runs/tuning")
folder.mkdir(parents=True, exist_ok=True)
for name in names:
    variant = Variant(Request.of(HERE / f"{federation}.toml", {"strategy": name}))
    best = tune(
        name, variant, trials=TRIALS, seed=TUNING_SEED, targets=VALIDATION_TARGETS, folder=folder
    )
    print(f"{federation} {name}: objective {best.objective:.4f}", flush=True)
    file = HERE / "tuned" / federation / f"{name}.toml"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(tomli_w.dumps(nested({"strategy.name": name} | best.settings)))
