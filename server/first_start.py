"""first_start.py EXPERIMENT DIR: `fedens split` into DIR, unless an earlier start has done so."""

import sys
from pathlib import Path

from fedens.cli import main

experiment, out = sys.argv[1:]
if not Path(out, "docker-compose.yml").exists():
    sys.exit(main(["split", experiment, "--out", out]))
