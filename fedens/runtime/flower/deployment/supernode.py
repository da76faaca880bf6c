"""A site's process: Flower's SuperNode, and a fork of this one for each message."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import filelock
import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.proto.fleet_pb2 import DeactivateNodeRequest
from flwr.supercore.constant import TaskType
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message

from fedens.errors import InputError, RunError
from fedens.federation.storage.folder import write_atomically
from fedens.runtime.flower.deployment import keys, policy, tasks
from fedens.runtime.flower.deployment.client_app import app
from fedens.runtime.flower.deployment.node import STATE

_NODE_ID = f"{STATE}/node-id"
_POLL_SECONDS = 0.2
_QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}


def run_node(folder: Path, proxy: str, port: int) -> None:
    """Answer the server until SIGTERM or SIGINT. `port` is the SuperNode's own, on loopback."""
    authority, key = (keys.require(folder, file) for file in (keys.AUTHORITY, keys.NODE_KEY))
    policy.read_job(folder)
    try:
        lock = filelock.FileLock(folder / STATE / ".lock", blocking=False).acquire()
    except filelock.Timeout:
        raise InputError(f"Another node is running in {folder}. Stop it first.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder / STATE}: {error.strerror}.") from None

    command = [sys.executable, "-c", "from flwr.supernode.cli import flower_supernode as m; m()"]
    command += ["--superlink", proxy, "--isolation", "process", "--port", str(port)]
    command += ["--root-certificates", str(authority), "--auth-supernode-private-key", str(key)]
    with lock:
        _end_old_session(folder, proxy)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with subprocess.Popen(command, env=_QUIET | os.environ) as supernode:
            try:
                _take_messages(supernode, folder, f"127.0.0.1:{port}")
            finally:
                supernode.terminate()
    raise RunError(
        f"The SuperNode has stopped, and says why above. Check that {proxy} is the server's proxy, "
        f"and that its {keys.NODES} holds this site's key."
    )


def _take_messages(supernode: subprocess.Popen[bytes], folder: Path, address: str) -> None:
    # A fork has torch imported already, which saves seconds, and frees its memory when it ends.
    processes = multiprocessing.get_context("fork")
    with closing(tasks.connect(address, None)) as runtime:
        while supernode.poll() is None:
            try:
                token = tasks.acquire(runtime, TaskType.CLIENT_APP)
            except httpx.TransportError:  # it is still starting, or has just stopped
                token = ""
            # It is not waited for: a message that a killed server half sent never arrives whole.
            if token:
                processes.Process(
                    target=_answer, args=(folder, address, token), daemon=True
                ).start()
            processes.active_children()  # which reaps those that have ended
            time.sleep(_POLL_SECONDS)


def _answer(folder: Path, address: str, token: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with tasks.working_on(address, None, token) as client:
        message, context, _, _ = pull_task_input(client)
        write_atomically(folder / _NODE_ID, str(context.node_id).encode())
        context.node_config = {"site": str(folder)}
        push_message(client, app(message, context), context)


def _end_old_session(folder: Path, proxy: str) -> None:
    """Sign off a killed predecessor. Else the SuperLink takes it for alive for up to a minute,
    refuses this node, and leaves the server waiting for a reply that will never come."""
    key = load_ssh_private_key((folder / keys.NODE_KEY).read_bytes(), None)
    if not (isinstance(key, ec.EllipticCurvePrivateKey) and (folder / _NODE_ID).exists()):
        return
    signer = NodeAuthHttpInterceptor(key, key.public_key())
    authority = (folder / keys.AUTHORITY).read_bytes()
    # This fails, and need not succeed, when the predecessor has signed off already.
    with (
        suppress(httpx.HTTPError),
        closing(FleetHttpClient.from_server_address(proxy, False, authority, [signer])) as client,
    ):
        client.DeactivateNode(DeactivateNodeRequest(node_id=int((folder / _NODE_ID).read_text())))
