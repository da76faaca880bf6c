"""Reaching Ray: the caller's own, a cluster, or a private one that lives as long as the run.

Ray has no public switch for much of this. The private names are those of the one version that
Flower pins, and tests watch what they are meant to achieve.
"""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader, Config
from ray.exceptions import RayError

from fedens.errors import InputError
from fedens.runtime.environment import environment
from fedens.runtime.ray.host import OWNERS_HOME

_SUBMITTED_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set by `ray job submit`
_CONNECT_SECONDS = 5
_DYING_SECONDS = 0.5
# A socket's path has at most 103 bytes on macOS, and Ray adds up to 68 to its folder's.
_LONGEST_FOLDER = 103 - 68 - len("/fedens-12345678")
# Larger messages go through the object store, which costs more than it saves on one machine.
_DIRECT_BYTES = 2**22


def connection(address: str | None) -> AbstractContextManager[None]:
    """A Ray that the caller has initialised is used as it is, and left running."""
    if ray.is_initialized():
        return contextlib.nullcontext()
    if address or _SUBMITTED_JOB in os.environ:
        return _cluster(address or "auto")
    return private_ray()


@contextmanager
def private_ray() -> Iterator[None]:
    """A Ray that listens on loopback only, wants a token, and calls nobody."""
    short = len(tempfile.gettempdir()) <= _LONGEST_FOLDER
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="fedens-", dir=None if short else "/tmp")
        )
        stack.callback(_reread_settings)
        stack.enter_context(
            environment(
                RAY_AUTH_MODE="token",
                RAY_AUTH_TOKEN=secrets.token_hex(32),
                RAY_USAGE_STATS_ENABLED="0",
                **{ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"},
            )
        )
        # Otherwise Ray replaces 127.0.0.1 by the machine's address on the network.
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        _reread_settings()
        processes: list[psutil.Process] = []
        stack.callback(_kill, processes)
        stack.enter_context(_disconnecting())
        with _private_home(Path(folder)), _children_ignoring_sigterm():
            _init(
                address="local",
                include_dashboard=False,
                _temp_dir=folder,
                _system_config={"max_direct_call_object_size": _DIRECT_BYTES},
            )
        processes += _take_processes()
        stack.callback(lambda: processes.extend(_descendants(processes)))
        yield


@contextmanager
def _cluster(address: str) -> Iterator[None]:
    if address != "auto":
        _require_listener(address)
    with environment(), _disconnecting():
        _reread_settings()
        try:
            # Ray would retry a refused token for minutes.
            with mock.patch.object(ray_constants, "NUM_REDIS_GET_RETRIES", 1):
                _init(address=address)
        except (ConnectionError, RuntimeError, RayError) as error:
            raise InputError(
                f"Cannot join the Ray cluster at {address}: {error.__cause__ or error}\n"
                "Run fedens on one of the cluster's nodes, with the cluster's versions of Ray and "
                "Python, and its RAY_AUTH_MODE and RAY_AUTH_TOKEN."
            ) from error
        yield


def _require_listener(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        if not parts.port or parts.path:
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at runtime.address = {address!r}: {error}. Give the HOST:PORT "
            'that `ray start --head` printed, or "auto" on one of its nodes.'
        ) from error


def _init(**options: Any) -> None:
    # Ray's own handler for SIGTERM would exit without a checkpoint.
    with (
        _keeping_sigterm_handler(),
        warnings.catch_warnings(action="ignore", category=FutureWarning),
    ):
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)


@contextmanager
def _disconnecting() -> Iterator[None]:
    logger = logging.getLogger("ray")
    level, formatters = logger.level, {handler: handler.formatter for handler in logger.handlers}
    try:
        yield
    finally:
        with _keeping_sigterm_handler():
            ray.shutdown()
        logger.setLevel(level)
        for handler, formatter in formatters.items():
            handler.setFormatter(formatter)


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _children_ignoring_sigterm() -> Iterator[None]:
    """A signal to the whole process group must spare the workers, whose state we then save.

    Ray blocks SIGINT in its children itself. They still die with this process.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _private_home(folder: Path) -> AbstractContextManager[None]:
    """Even with usage statistics off, Ray asks a cloud's metadata address where it runs, unless
    it finds this file in its home."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    owners = {OWNERS_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
    return environment(HOME=str(folder), **owners)


def _reread_settings() -> None:
    """Ray's C++ core keeps the authentication mode and token that it first saw."""
    AuthenticationTokenLoader.instance().reset_cache()
    Config.initialize("")


def _take_processes() -> list[psutil.Process]:
    """Ray would stop its processes with SIGTERM, one at a time, and not wait for their children."""
    by_kind = ray._private.worker._global_node.all_processes  # type: ignore[attr-defined]
    processes = [psutil.Process(info.process.pid) for kind in by_kind.values() for info in kind]
    by_kind.clear()
    return processes


def _descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += process.children(recursive=True)
    return found


def _kill(processes: list[psutil.Process]) -> None:
    doomed = {*processes, *_descendants(processes)}
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    # Orphans stay as zombies where, as in many containers, nothing reaps them.
    psutil.wait_procs(doomed, timeout=_DYING_SECONDS)
