"""What the readers of compressed and binary formats share."""

import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from fedens.errors import InputError

# What the libraries behind the readers raise on a broken file.
_DAMAGE = (
    OSError,
    EOFError,
    LookupError,
    NotImplementedError,
    SyntaxError,
    ValueError,
    SafetensorError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def reading(path: Path, remedy: str = "Fetch or export it again.") -> Iterator[None]:
    """Report a library's failure to read `path` as bad input."""
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} cannot be read: {str(error).rstrip('.')}. {remedy}") from None


def unpacked_size(path: Path) -> int:
    """The bytes that a zip file holds, from its directory alone."""
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
