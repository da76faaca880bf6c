"""How the kernel's functions are compiled and cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from fedens import randomness
from fedens.training import batches

# The kernel allocates nothing, so it needs no reference counts, whose atomics are slow.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

inner = numba.njit(no_cpython_wrapper=True, **_OPTIONS)
inlined = numba.njit(inline="always", **_OPTIONS)
# Sums may be reordered, so that they vectorise. Full fastmath would assume that NaN cannot occur.
reordered = numba.njit(no_cpython_wrapper=True, fastmath={"reassoc", "contract"}, **_OPTIONS)
contracted = numba.njit(no_cpython_wrapper=True, fastmath={"contract"}, **_OPTIONS)


def entry_point(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls, without the GIL, and cache it on disk.

    Numba checks only the file that defines a cached function, not those of its callees. It
    names the cache after the function, so a digest of all the sources goes into that name.
    """
    sources = sorted(Path(__file__).parent.glob("*.py"))
    sources += [Path(batches.__file__), Path(randomness.__file__)]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    function.__qualname__ += f"_{digest.hexdigest()[:12]}"
    return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)
