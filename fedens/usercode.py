"""Loading an object that the user named as `file.py:Name` or `package.module:Name`."""

import hashlib
import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from fedens.errors import InputError, unknown

_MODULE_PREFIX = "fedens_user_"


def is_reference(name: str) -> bool:
    return ":" in name


def file_of(reference: str) -> Path | None:
    """The file that a `file.py:Name` reference names, or None for an importable module."""
    location = reference.rpartition(":")[0]
    return Path(location) if location.endswith(".py") else None


def module_file(reference: object) -> Path | None:
    """The source of the module that a `package.module:Name` reference has already imported."""
    if not isinstance(reference, str):
        return None
    name = reference.rpartition(":")[0]
    # A script that defines its own strategy also holds the call that resumes it, and so changes.
    file = getattr(sys.modules.get(name), "__file__", None) if name != "__main__" else None
    return Path(file) if file else None


def load_reference(reference: str) -> Any:
    location, _, name = reference.rpartition(":")
    file = file_of(reference)
    if file and not file.is_file():
        raise InputError(f"{reference}: there is no file {file.absolute()}. Check the path.")
    try:
        module = _import_file(file) if file else importlib.import_module(location)
    except Exception as error:
        raise InputError(
            f"{reference}: importing {location} failed with {type(error).__name__}: {error}. "
            "Check that Python can import it by itself, with no file beside it."
        ) from error
    if not hasattr(module, name):
        defined = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
        raise unknown(f"name in {location}:", name, defined)
    return getattr(module, name)


def fault_in_users_file(error: Exception) -> InputError | None:
    """`error` in a line, if it came out of a file that the user named."""
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        if frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX):
            place = f"{Path(frame.f_code.co_filename).name}, line {line}, in {frame.f_code.co_name}"
            return InputError(
                f"{place}: {type(error).__name__}: {error}. Fix the code, and start a new run."
            )
    return None


def _import_file(file: Path) -> ModuleType:
    # Naming the module by its content reloads an edited file, and gives every copy one name.
    source = file.read_bytes()
    name = f"{_MODULE_PREFIX}{hashlib.sha256(source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file.absolute())
        try:
            exec(compile(source, module.__file__, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
