"""Taking tasks from a SuperLink or a SuperNode, in place of Flower's SuperExec.

The SuperExec unpacks and runs whatever code came with a run, so whoever controls the server could
read every site's rows. We take the same tasks over the same Runtime API, and give them to the apps
that are installed here. That API is not public: this is why flwr is pinned to one minor version.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PushTaskOutputRequest
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient


def connect(address: str, authority: bytes | None, token: str = "") -> RuntimeHttpClient:
    """A client of the Runtime API, without TLS where there is no `authority`."""
    interceptors = [RuntimeTokenHttpInterceptor(token)] if token else []
    return RuntimeHttpClient.from_server_address(address, not authority, authority, interceptors)


def acquire(client: RuntimeHttpClient, task_type: str) -> str:
    """The token of a pending task, which is then ours, or "" if there is none."""
    return client.AcquireTask(AcquireTaskRequest(supported_task_types=[task_type])).token


@contextmanager
def working_on(address: str, authority: bytes | None, token: str) -> Iterator[RuntimeHttpClient]:
    """Keep a task alive, and report how it ended."""
    with closing(connect(address, authority, token)) as client:
        heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
        heartbeat.start()
        outcome = SubStatus.FAILED
        try:
            yield client
            outcome = SubStatus.COMPLETED
        finally:
            heartbeat.stop()
            client.PushTaskOutput(PushTaskOutputRequest(sub_status=outcome))
