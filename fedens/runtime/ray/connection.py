"""Reaching Ray: the caller's own, a cluster, or a private one that lives as long as the run.

Ray has no public switch for much of this. The private names are those of the one version that
Flower pins, and tests watch what they are meant to achieve.
"""

import contextlib
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.exceptions import RayError

from fedens.errors import InputError
from fedens.runtime.environment import environment
from fedens.runtime.ray import sweeper

_SUBMITTED_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set by `ray job submit`
_CONNECT_SECONDS = 5
# A socket's path has at most 103 bytes on macOS, and Ray adds up to 68 to its folder's.
_LONGEST_FOLDER = 103 - 68 - len("/fedens-12345678/r")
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
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Otherwise Ray replaces 127.0.0.1 by the machine's address on the network.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    }
    with contextlib.ExitStack() as stack:
        stack.callback(_reread_settings)
        stack.enter_context(environment(**variables))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        _reread_settings()
        reaping = stack.enter_context(contextlib.ExitStack())
        folder = stack.enter_context(_swept_folder())
        stack.enter_context(_disconnecting())
        # Without SPT_NOENV, a process that renames itself overwrites its environment.
        marked = environment(SPT_NOENV="1", **{sweeper.MARK: folder})
        with marked, _without_services(), _children_ignoring_sigterm():
            _init(
                address="local",
                include_dashboard=False,
                _temp_dir=f"{folder}/r",  # Ray opens this one to all users
                _system_config={"max_direct_call_object_size": _DIRECT_BYTES},
            )
        for child in _take_children():
            reaping.callback(child.wait)
            reaping.callback(child.kill)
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
    # Ray prints a page on standard output for each lost actor. The run says so in a line.
    quiet = mock.patch("ray._private.worker.print_to_stdstream", _log_rays_report)
    try:
        with quiet:
            yield
    finally:
        with _keeping_sigterm_handler():
            ray.shutdown()
        logger.setLevel(level)
        for handler, formatter in formatters.items():
            handler.setFormatter(formatter)


def _log_rays_report(report: dict[str, Any], ignore_prefix: bool) -> None:
    logging.getLogger(__name__).debug("\n".join(report["lines"]))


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


def _without_services() -> AbstractContextManager[Any]:
    """Ray starts its dashboard's process even when told not to, and that asks a cloud's metadata
    address where it runs, even with usage statistics off. The two monitors only cost time."""
    services = ("start_api_server", "start_monitor", "start_log_monitor")
    return mock.patch.multiple(Node, **dict.fromkeys(services, mock.DEFAULT))


@contextmanager
def _swept_folder() -> Iterator[str]:
    short = len(tempfile.gettempdir()) <= _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="fedens-", dir=None if short else "/tmp")
    command = [sys.executable, "-P", sweeper.__file__, folder]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield folder
    finally:
        process.communicate(b"\n")


def _reread_settings() -> None:
    """Ray's C++ core keeps the authentication mode and token that it first saw."""
    AuthenticationTokenLoader.instance().reset_cache()
    Config.initialize("")


def _take_children() -> list[subprocess.Popen[bytes]]:
    """Ray would stop its processes with SIGTERM, and wait a second for each."""
    by_kind = ray._private.worker._global_node.all_processes  # type: ignore[attr-defined]
    children = [info.process for kind in by_kind.values() for info in kind]
    by_kind.clear()
    return children
