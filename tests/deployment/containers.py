"""What `docker compose` would do with this project's files, without a Docker engine.

Each service runs its own command, as its own user, in namespaces of its own: it has an interface
on each of its networks, and a root folder that holds its image and its volumes. The image is made
by the steps of its Dockerfile. This machine's system and the tests' Python packages stand in for
the base image and for the dependencies, so no step needs a network. The checkout is not visible.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.runtime.namespaces import Namespace, isolated_network, wait_for

CHECKOUT = Path(__file__).parents[2]
PATIENCE = 400  # seconds, for a machine that is busy with other work

# A user namespace has one user, who then owns everything and is shown as 1000.
_HAS_USERS = sys.platform == "linux" and Path("/proc/self/uid_map").read_text().split()[2] != "1"
_SYSTEM = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr", sys.base_prefix, sys.prefix)
_BASE_ENVIRONMENT = {
    "PATH": f"/opt/packages/bin:{sysconfig.get_path('scripts')}:/usr/bin:/usr/sbin:/bin:/sbin",
    "PYTHONPATH": "/opt/packages",
    "OMP_NUM_THREADS": "1",
    "PIP_TARGET": "/opt/packages",
    "PIP_NO_DEPS": "1",
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # which is how pip spells "on"
}


def compose_config(file, project):
    """The services as docker-compose itself reads them, with every profile."""
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not on PATH (conda-forge has it)")
    command = ["docker-compose", "--file", file, "--project-directory", project, "--profile", "*"]
    command += ["config", "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def steps_of(dockerfile):
    """A Dockerfile's instructions and their arguments."""
    lines = (CHECKOUT / dockerfile).read_text().replace("\\\n", " ").splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and not line.startswith("#")]


class Images:
    """The images share one root folder, as they share their layers, and each has its own /app."""

    def __init__(self, folder, services):
        self.folder, self.root, self.environments, self._done = folder, folder / "root", {}, set()
        self.root.mkdir()
        for service in services.values():
            if "build" in service:
                self._build(service["image"], service["build"]["dockerfile"])

    def entering(self, image, arguments, user="0:0", environment=()):
        """`arguments` as a command line that runs in `image`, once its mounts are made."""
        variables = _BASE_ENVIRONMENT | self.environments[image] | dict(environment)
        chroot = ["chroot", f"--userspec={user}", str(self.root)]
        if not _HAS_USERS:
            chroot = ["unshare", "--map-user=1000", "--map-group=1000", f"--root={self.root}"]
        return [*chroot, "env", "-i", *(f"{n}={v}" for n, v in variables.items()), *arguments]

    def container(self, image, inside, *, scratch, mounts=(), hostname="build"):
        """A command line that makes a container of `image`, and runs `inside` in it."""
        scratch.mkdir(exist_ok=True)
        scratch.chmod(0o1777)
        script, system = ["set -e", f"hostname {hostname}"], [(scratch, "/tmp", False)]
        system += [(path, path, True) for path in _SYSTEM if Path(path).exists()]
        system += [(path, path, False) for path in ("/dev", "/proc", "/sys")]
        for source, target, read_only in (*system, (self.folder / image, "/app", True), *mounts):
            place = shlex.quote(f"{self.root}{target}")
            script.append(f"[ -e {place} ] || mkdir -p {place}")
            script.append(f"mount --rbind {shlex.quote(str(source))} {place}")
            script += [f"mount -o remount,bind,ro {place}"] * read_only
        # The shell stays as process 1, so the container ends with it, and it with the tests.
        script += [shlex.join(inside), "exit"]
        unshare = ["unshare", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
        return ["setpriv", "--pdeathsig=KILL", *unshare, "sh", "-c", "\n".join(script)]

    def _build(self, image, dockerfile):
        self.environments[image] = {}
        (self.folder / image).mkdir()
        for instruction, text in steps_of(dockerfile):
            if instruction == "ENV":
                self.environments[image] |= dict(pair.split("=", 1) for pair in text.split())
            elif instruction == "COPY":
                self._copy(image, *text.split())
            elif instruction == "RUN" and text not in self._done:
                self._done.add(text)
                self._run(image, text)

    def _copy(self, image, *paths):
        *sources, target = paths
        place = self.folder / image if target == "/app/" else Path(f"{self.root}{target}")
        place.mkdir(parents=True, exist_ok=True)
        for source in map(CHECKOUT.joinpath, sources):
            if source.is_file():
                shutil.copy(source, place)
            elif not any(place.iterdir()):
                unwanted = shutil.ignore_patterns("__pycache__")
                shutil.copytree(source, place, symlinks=True, ignore=unwanted, dirs_exist_ok=True)

    def _run(self, image, text):
        if "download.pytorch.org" in text:
            return
        if text.startswith("useradd"):  # /etc is this machine's, and stays as it is
            text = "chown -R 1000:1000 /home/fedens" if _HAS_USERS else "true"
        inside = self.entering(image, ["sh", "-c", text])
        command = ["unshare", "--net", *self.container(image, inside, scratch=self.folder / "tmp")]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, f"RUN {text}\n{done.stdout}{done.stderr}"


class Container(Namespace):
    def __init__(self, project, name, service):
        super().__init__()
        self.project, self.name, self.service, self.process = project, name, service, None
        self.log, self.addresses = project.folder / f"{name}.log", {}

    def start_service(self):
        self.process = self.start(self._container(self.service["command"]), log=self.log)

    def execute(self, *arguments):
        """`docker compose exec` while the service runs, and else `docker compose run`."""
        if self.process.poll() is not None:
            return self.run(self._container(arguments), timeout=PATIENCE)
        [first] = wait_for(psutil.Process(self.process.pid).children, "the container to start")
        join = ["nsenter", f"--target={first.pid}", "--mount", "--uts", "--pid"]
        return self.run([*join, *self._entering(arguments)], timeout=PATIENCE)

    def exit_status(self):
        return self.process.wait(PATIENCE)

    def await_condition(self, condition):
        if condition == "service_completed_successfully":
            assert self.exit_status() == 0, self.log.read_text()
            return

        def is_healthy():
            assert self.process.poll() is None, self.log.read_text()
            return self.execute(*self.service["healthcheck"]["test"][1:]).returncode == 0

        wait_for(is_healthy, f"{self.name} to be healthy", PATIENCE)

    def traffic(self):
        """The bytes received and sent so far, on its first network."""
        [link] = json.loads(self.ip("-json -statistics link show eth0"))
        return link["stats64"]["rx"]["bytes"], link["stats64"]["tx"]["bytes"]

    def _entering(self, arguments):
        image, user = self.service["image"], self.service["user"]
        return self.project.images.entering(
            image, arguments, user, self.service.get("environment", {})
        )

    def _container(self, arguments):
        own = self.project.folder / f"{self.name}.hosts"
        peers = [
            f"{address} {other.name}\n"
            for other in self.project.containers.values()
            for network, address in other.addresses.items()
            if network in self.addresses
        ]
        own.write_text("".join(["127.0.0.1 localhost\n", *peers]))
        mounts = [(own, "/etc/hosts", False), *map(self._mount, self.service.get("volumes", ()))]
        return self.project.images.container(
            self.service["image"],
            self._entering(arguments),
            scratch=self.project.folder / f"{self.name}.tmp",
            mounts=mounts,
            hostname=self.name,
        )

    def _mount(self, volume):
        source = self.project.folder / volume["source"]
        if not source.exists():
            source.mkdir(parents=True)
            if volume["type"] == "volume":  # which takes its owner from the image
                like = Path(f"{self.project.images.root}{volume['target']}").stat()
                os.chown(source, like.st_uid, like.st_gid)
        return source, volume["target"], volume.get("read_only", False)


class Project:
    """The services of a compose file. Restart policies are left to the test."""

    def __init__(self, folder, services, images):
        self.folder, self.services, self.images = folder, services, images
        self.containers, self._switch, self._networks = {}, Namespace(), []

    def __getitem__(self, name):
        return self.containers[name]

    def create(self, name, service=None):
        container = Container(self, name, service or self.services[name])
        self.containers[name], number = container, len(self.containers) + 2
        for index, network in enumerate(container.service.get("networks", ())):
            if network not in self._networks:
                self._networks.append(network)
                self._switch.ip(f"link add {network} up type bridge")
            port, link = f"port{number}-{index}", f"eth{index}"
            self._switch.ip(f"link add {port} type veth peer name {link} netns {container.pid}")
            self._switch.ip(f"link set {port} master {network} up")
            container.addresses[network] = f"10.78.{self._networks.index(network)}.{number}"
            container.ip(f"address add {container.addresses[network]}/24 dev {link}")
            container.ip(f"link set {link} up")
        return container

    def up(self, *names):
        """Start the services that have not been started, each after those that it depends on."""
        for name in names:
            if name not in self.containers:
                for other, need in self.services[name].get("depends_on", {}).items():
                    self.up(other)
                    self[other].await_condition(need["condition"])
                self.create(name).start_service()

    def close(self):
        for namespace in (*self.containers.values(), self._switch):
            namespace.close()


@contextlib.contextmanager
def project_in(folder):
    """The checkout's docker-compose.yml, with its images built and its volumes under `folder`."""
    for tool in ("nginx", "curl", "setpriv"):
        if not shutil.which(tool, path=_BASE_ENVIRONMENT["PATH"]):
            pytest.skip(f"{tool} is not installed (Debian: nginx-light, curl, util-linux)")
    services = compose_config(CHECKOUT / "docker-compose.yml", folder)["services"]
    (folder / "images").mkdir()
    with isolated_network():
        images = Images(folder / "images", services)
        with contextlib.closing(Project(folder, services, images)) as project:
            yield project
