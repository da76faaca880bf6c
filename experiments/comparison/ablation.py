"""Untuned consensus on federations A and B, with one part switched off at a time.

python experiments/comparison/ablation.py
"""

from pathlib import Path
from statistics import median

import fedens
from fedens.analysis.comparing.tables import Table
from fedens.analysis.report.formats import as_markdown

TARGET = 0.86
SWITCHES = {
    "nothing": {},
    "predictor": {"lookahead": 0},
    "client feedback": {"proximal": 0},
    "observer": {"correction": 0},
    "equaliser": {"equaliser": 0},
    "its notch": {"notch": 0},
    "its readout gain": {"readout": 1},
    "integrator": {"momentum": 0},
    "scheduled gain": {"max_gain": 1},
    "output filter": {"output_filter": 0},
}
VARIANTS = {part: {"strategy": {"name": "consensus", **off}} for part, off in SWITCHES.items()}

header, rows = ["without"], {part: [part] for part in SWITCHES}
for federation in "ab":
    record = fedens.compare(
        Path(__file__).with_name(f"{federation}.toml"),
        strategies=list(VARIANTS),
        target=TARGET,
        out=f"runs/ablation/{federation}",
        compare=VARIANTS,
        output={"report": False},
    ).record
    header += [f"{federation.upper()}: rounds to {TARGET:.0%}", "final accuracy (%)"]
    for part, entry in record.strategies.items():
        rounds = median(count or float("inf") for count in entry.rounds_to_target)
        rows[part] += [f"{rounds:g}".replace("inf", "never"), f"{100 * entry.score.mean:.1f}"]
print(as_markdown(Table("", "", header, list(rows.values()))))
