"""Reading the rows that a trained model is asked about."""

from pathlib import Path
from typing import Any

from fedens.data.arrays import as_inputs, read_npz


def read_inputs(source: Any, shape: tuple[int, ...], schema: Any, reading: Any) -> Any:
    return as_inputs(read_npz(Path(source))["x"] if isinstance(source, str | Path) else source)
