"""What a run of an earlier format needs, to go on as it would have.

Version 2 gave consensus's equaliser its notch and readout, and both are on by default.
"""

import tomllib
from typing import Any

import tomli_w

from fedens.federation.setup.config import read_tables
from fedens.federation.storage.folder import RunFolder

_PLAIN_EQUALISER = {"notch": 0.0, "readout": 1.0}


def upgrade_experiment(folder: RunFolder) -> None:
    """A run writes every setting, so one that its experiment.toml lacks did not exist then."""
    strategy = read_tables(folder.experiment).get("strategy", {})
    if strategy.get("name") == "consensus" and "notch" not in strategy:
        with folder.locked():
            tables = tomllib.loads(folder.experiment.read_text(encoding="utf-8"))
            tables["strategy"] = strategy | _PLAIN_EQUALISER
            folder.write(folder.experiment, tomli_w.dumps(tables).encode())


def upgraded_identity(identity: dict[str, Any]) -> dict[str, Any]:
    if identity.get("strategy.name") != "consensus":
        return identity
    return {f"strategy.{key}": value for key, value in _PLAIN_EQUALISER.items()} | identity
