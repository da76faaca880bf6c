"""The JSON layout of the LEAF benchmarks (Caldas et al. 2018): rows by user."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedens.data.limits import MAX_TEXT_BYTES, require_size
from fedens.data.readers.arrays import from_arrays, to_numpy
from fedens.data.records import Source
from fedens.data.settings import DataSettings
from fedens.data.wording import listed
from fedens.errors import InputError


def read_leaf(path: Path, data: DataSettings) -> Source:
    """`user_data` maps each user to lists `x` and `y`. With data.image_size, x holds pictures."""
    require_size(path.name, path.stat().st_size, MAX_TEXT_BYTES)
    try:
        users = json.loads(path.read_bytes())["user_data"]
        sizes = {user: (len(rows["x"]), len(rows["y"])) for user, rows in users.items()}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid JSON: {error}. Correct it.") from None
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f"{path.name} is not in LEAF's layout, in which 'user_data' maps each user to lists "
            "'x' and 'y'. Give other tables as CSV or Parquet."
        ) from None
    if uneven := [user for user, (inputs, labels) in sizes.items() if inputs != labels]:
        raise InputError(
            f"In {path.name}, 'x' and 'y' differ in length for {listed(uneven)}. Give one label "
            "for each row."
        )
    x = to_numpy([row for rows in users.values() for row in rows["x"]], f"'x' in {path.name}")
    if size := data.image_size:
        if x.ndim != 2 or x.shape[1] != size**2:
            raise InputError(
                f"data.image_size is {size}, but the rows of {path.name} do not hold {size**2} "
                "pixels each. Correct or remove it."
            )
        x = x.reshape(-1, 1, size, size)
    y = [label for rows in users.values() for label in rows["y"]]
    owners = np.repeat(list(sizes), [inputs for inputs, _ in sizes.values()])
    empty = [user for user, (inputs, _) in sizes.items() if inputs == 0]
    notes = (f"Left out, having no rows: the users {listed(empty)}.",) * bool(empty)
    return replace(from_arrays({"x": x, "y": y, "client": owners}), notes=notes)
