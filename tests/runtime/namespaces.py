"""Several hosts on one machine: network namespaces joined by a bridge that leads nowhere.

    from tests.runtime.namespaces import network  # noqa: F401

    def test_it(network):
        head, worker = network.add_host(), network.add_host()
        head.start(["python", "-m", "http.server"], log=tmp_path / "head.log")
        worker.run(["curl", head.address + ":8000"])
        worker.cut_link()

The bridge lies in a namespace of its own, so the machine's interfaces are never touched, and no
host has a route beyond its subnet. Namespaces are unnamed and end with their last process.
"""

import contextlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest

SUBNET = "10.77.0"
INTERFACE = "eth0"


def wait_for(condition, what, seconds=90):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


class Namespace:
    def __init__(self):
        # The holder ends when its input closes, so even a killed test leaves none behind.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo ready && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid, self._children = self._holder.pid, []
        self._identity = Path(f"/proc/{self.pid}/ns/net").readlink()
        self.ip("link set lo up")

    def command(self, arguments):
        """`arguments` as a command line that runs in here, under the process id that it starts."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, arguments)]

    def run(self, arguments, timeout=180, **options):
        return subprocess.run(
            self.command(arguments), capture_output=True, text=True, timeout=timeout, **options
        )

    def start(self, arguments, log=os.devnull, **options):
        """Start a process in a group of its own, with all its output appended to the file `log`."""
        with Path(log).open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            child = subprocess.Popen(
                self.command(arguments), start_new_session=True, **streams | options
            )
        self._children.append(child)
        return child

    def ip(self, arguments):
        return self.run(["ip", *arguments.split()], check=True).stdout

    def processes(self):
        """The living processes in here, orphans included. Only this test can have started them."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self._identity:
                    found.append(process)
        return [process for process in found if process.pid != self.pid]

    def listeners(self):
        """The addresses on which anything in here accepts TCP connections."""
        lines = self.run(["ss", "--listening", "--tcp", "--numeric", "--no-header"]).stdout
        addresses = (line.split()[3].rpartition(":")[0] for line in lines.splitlines())
        return {address.strip("[]").removeprefix("::ffff:") for address in addresses}

    def kill(self):
        """Pull the plug: SIGKILL for every process in here. More can be started afterwards."""
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        for child in self._children:
            child.wait()

    def close(self):
        self.kill()
        self._holder.communicate()


class Host(Namespace):
    def __init__(self, switch, number):
        super().__init__()
        self.address, self._switch, self._port = f"{SUBNET}.{number}", switch, f"port{number}"
        switch.ip(f"link add {self._port} type veth peer name {INTERFACE} netns {self.pid}")
        switch.ip(f"link set {self._port} up")
        self.restore_link()
        self.ip(f"address add {self.address}/24 dev {INTERFACE}")
        # Without an IPv6 address, an idle host sends nothing.
        self.ip(f"link set {INTERFACE} addrgenmode none")
        self.ip(f"link set {INTERFACE} up")

    def cut_link(self):
        """Packets vanish, and neither end is told."""
        self._switch.ip(f"link set {self._port} nomaster")

    def restore_link(self):
        self._switch.ip(f"link set {self._port} master bridge0")

    def traffic(self):
        """The bytes that this host has received and sent so far."""
        [link] = json.loads(self.ip(f"-json -statistics link show {INTERFACE}"))
        return link["stats64"]["rx"]["bytes"], link["stats64"]["tx"]["bytes"]


class Network:
    def __init__(self):
        self.hosts, self._switch = [], Namespace()
        self._switch.ip("link add bridge0 up type bridge")

    def add_host(self):
        self.hosts.append(Host(self._switch, len(self.hosts) + 1))
        return self.hosts[-1]

    def close(self):
        for namespace in (*self.hosts, self._switch):
            namespace.close()


@contextlib.contextmanager
def isolated_network():
    """A `Network`, for a fixture of any scope. Skips the test where none can be made."""
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {', '.join(missing)} (iproute2, util-linux)")
    trial = "ip link add bridge0 type bridge && ip link add near type veth peer name far"
    tried = subprocess.run(["unshare", "--net", "sh", "-c", trial], capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"network namespaces are not permitted here: {tried.stderr.strip()}")
    with contextlib.closing(Network()) as made:
        yield made


@pytest.fixture
def network():
    with isolated_network() as made:
        yield made
