"""Fetching a benchmark's files once, checked against their published checksums."""

import hashlib
import http.client
import logging
import os
import shutil
import tempfile
import urllib.request
from pathlib import Path

from fedens.errors import InputError

_TIMEOUT_SECONDS = 30


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedens"


def download(url: str, checksum: str, path: Path) -> None:
    """Fetch `url` to `path`, which appears only if it matches `checksum`, "algorithm:digest"."""
    algorithm, expected = checksum.split(":")
    remedy = f"Fetch it another way and put it in {path.parent}, or set data.folder to a copy."
    logging.getLogger(__name__).warning("Downloading %s to %s", url, path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch) / path.name
            with (
                urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
                partial.open("w+b") as file,
            ):
                shutil.copyfileobj(response, file)
                file.seek(0)
                found = hashlib.file_digest(file, algorithm).hexdigest()
            if found != expected:
                raise InputError(
                    f"The download of {url} has the {algorithm} checksum {found}, not {expected}, "
                    f"and was discarded. {remedy}"
                )
            partial.replace(path)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"Could not download {url}: {error}. {remedy}") from None
