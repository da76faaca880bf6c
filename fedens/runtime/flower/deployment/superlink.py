"""The server's dealings with the SuperLink: registering sites, and starting a run."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import tomli_w
from flwr.app.user_config import UserConfig
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import Status
from flwr.common.serde import context_from_proto, run_from_proto, user_config_to_proto
from flwr.proto import control_pb2 as control
from flwr.proto.fab_pb2 import Fab
from flwr.proto.runtime_pb2 import PullTaskInputRequest
from flwr.supercore.constant import NodeStatus, TaskType
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from fedens.errors import InputError, RunError
from fedens.federation.storage.folder import RunFolder
from fedens.runtime.flower.deployment import keys, tasks

log = logging.getLogger(__name__)

# Every Flower run has an app bundle. Ours holds no code, and only names the installed apps.
_BUNDLE = {
    "project": {"name": "fedens", "version": "1.0.0"},
    "tool": {
        "flwr": {
            "app": {
                "publisher": "fedens",
                "config": {"folder": "", "out": ""},
                "components": {
                    "serverapp": f"{__package__}.server_app:app",
                    "clientapp": f"{__package__}.client_app:app",
                },
            }
        }
    },
}


def register(folder: Path, address: str) -> None:
    """Make the SuperLink admit exactly the sites that `folder` lists."""
    names = keys.read_nodes(folder)
    with _control(folder, address) as client:
        known = {n.public_key: n for n in client.ListNodes(control.ListNodesRequest()).nodes_info}
        for key, node in known.items():
            if key not in names and node.status != NodeStatus.UNREGISTERED:
                client.UnregisterNode(control.UnregisterNodeRequest(node_id=node.node_id))
                log.info(f"Revoked the key of node {node.node_id}.")
        for key, name in names.items():
            if key not in known:
                client.RegisterNode(control.RegisterNodeRequest(public_key=key))
                log.info(f"Registered {name!r}.")
            elif known[key].status == NodeStatus.UNREGISTERED:
                raise InputError(f"The key of {name!r} was revoked for good. Make it a new one.")


def serve(folder: Path, out: Path, address: str) -> None:
    """Start a Flower run, and be its `ServerApp` in this process, so that its errors are ours."""
    from fedens.runtime.flower.deployment.server_app import app

    authority = keys.require(folder, keys.AUTHORITY).read_bytes()
    bundle, _ = build_fab_from_files({"pyproject.toml": tomli_w.dumps(_BUNDLE).encode()})
    fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
    config: UserConfig = {"folder": str(folder), "out": str(out)}
    with _control(folder, address) as client, closing(tasks.connect(address, authority)) as runtime:
        with RunFolder(out).locked():
            _stop_runs_into(out, client)
        client.StartRun(
            control.StartRunRequest(fab=fab, override_config=user_config_to_proto(config))
        )
        if not (token := tasks.acquire(runtime, TaskType.SERVER_APP)):
            raise RunError(
                "A SuperExec took the run. Start the SuperLink with --isolation process."
            )
        with (
            tasks.working_on(address, authority, token) as task,
            closing(HttpGrid(address, root_certificates=authority, token=token)) as grid,
        ):
            given = task.PullTaskInput(PullTaskInputRequest())
            TaskIdentity.task_id, TaskIdentity.run_id = given.task_id, given.run.run_id
            TaskIdentity.node_id = given.context.node_id
            grid.set_run(run_from_proto(given.run))
            context = context_from_proto(given.context)
            context.run_config = config
            app(grid, context)


def _stop_runs_into(out: Path, client: ControlHttpClient) -> None:
    """End what a killed server left running, or nodes may wait a minute for its last message."""
    for run in map(run_from_proto, client.ListRuns(control.ListRunsRequest()).run_dict.values()):
        if run.status.status != Status.FINISHED and run.override_config.get("out") == str(out):
            client.StopRun(control.StopRunRequest(run_id=run.run_id))


@contextmanager
def _control(folder: Path, address: str) -> Iterator[ControlHttpClient]:
    authority = keys.require(folder, keys.AUTHORITY).read_bytes()
    try:
        with closing(
            ControlHttpClient.from_server_address(address, False, authority, [])
        ) as client:
            yield client
    except httpx.HTTPError as error:
        raise RunError(
            f"The SuperLink at {address} cannot be used: {error}. Check that it runs, and that "
            "--superlink names it and not the proxy."
        ) from error
