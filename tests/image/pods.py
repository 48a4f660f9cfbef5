"""Runs the manifests' pods from a built image as KubeRay would, each in namespaces of its own."""

import contextlib
import json
import os
import secrets
import shlex
import subprocess
from pathlib import Path

import httpx
import psutil

from tests.ops.manifests import container, environment
from tests.ops.ray_node import PATIENCE

HOST = "10.99.0.1"  # the bridge, in the namespace of the tests, which reaches nothing else
HEAD_SERVICE = "slotwise-head-svc"


def run(*command):
    variables = os.environ | {"STORAGE_DRIVER": "vfs"}
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, env=variables
    ).stdout.strip()


class Pod:
    def __init__(self, template, address, process, log):
        self.template, self.address, self.process, self.log = template, address, process, log
        self.url = f"http://{address}:8000"

    def passes(self, kind):
        probe = container(self.template)[f"{kind}Probe"]["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in container(self.template)["ports"]}
        url = f"http://{self.address}:{ports.get(probe['port'], probe['port'])}{probe['path']}"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, timeout=30, trust_env=False).is_success
        return False

    def terminate(self):
        """As a kubelet does: SIGTERM to the container's first process."""
        psutil.Process(self.process.pid).children()[0].terminate()

    def kill(self):
        """The end of a namespace's first process ends all the others in it."""
        if self.process.poll() is None:
            for first in psutil.Process(self.process.pid).children():
                first.kill()
        self.process.wait()


class Cluster(contextlib.ExitStack):
    """`volumes` has a folder for each volume that is no emptyDir. `more_mounts` go by their place."""

    def __init__(self, image, manifests, folder, volumes, more_mounts):
        super().__init__()
        self._manifests, self._folder, self._volumes, self._more_mounts = (
            manifests,
            folder,
            volumes,
            more_mounts,
        )
        self.token, self.pods = secrets.token_hex(32), []
        name = run("buildah", "from", "--pull-never", image)
        self.callback(run, "buildah", "rm", name)
        self._root = Path(run("buildah", "mount", name))
        self._image = json.loads(run("buildah", "inspect", "--type", "image", image))["OCIv1"]["config"]
        run("ip", "link", "add", "pods", "type", "bridge")
        self.callback(run, "ip", "link", "delete", "pods")
        run("ip", "address", "add", f"{HOST}/24", "dev", "pods")
        run("ip", "link", "set", "pods", "up")

    def start(self, group):
        number, template = len(self.pods), group["template"]
        address, own = f"10.99.0.{10 + number}", self._folder / f"pod-{number}"
        own.mkdir()
        (hosts := own / "hosts").write_text(
            f"127.0.0.1 localhost\n{address} {own.name}\n"
            f"10.99.0.10 {HEAD_SERVICE}\n{HOST} slotwise-postgres\n"
        )
        (log := own / "log").touch()
        log.chmod(0o666)
        network = self._connect(f"slotwise-{os.getpid()}-{number}", f"pod{number}", address)
        security, user = template["spec"]["securityContext"], "{runAsUser}:{runAsGroup}"
        variables = [f"{name}={value}" for name, value in self._variables(template, own.name).items()]
        command = ["bash", "-c", "--", f"ulimit -n 65536; {self._ray_start(group, is_head=not number)}"]
        as_user = f"--userspec={user.format(**security)}"
        script = [
            *self._mounts(template, own, hosts),
            ["hostname", own.name],
            ["exec", "chroot", as_user, self._root, "setpriv", "--no-new-privs",
             "env", "-i", "-C", self._image["WorkingDir"], *variables, *command],
        ]  # fmt: skip
        unshare = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "bash", "-ec"]
        lines = "\n".join(shlex.join(map(str, line)) for line in script)
        with log.open("a") as output:
            process = subprocess.Popen(
                ["nsenter", f"--net={network}", *unshare, lines],
                stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            )  # fmt: skip
        self.pods.append(Pod(template, address, process, log))
        self.callback(self.pods[-1].kill)
        return self.pods[-1]

    def _connect(self, namespace, link, address):
        run("ip", "netns", "add", namespace)
        self.callback(run, "ip", "netns", "delete", namespace)
        run(
            "ip",
            "link",
            "add",
            link,
            "master",
            "pods",
            "up",
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            namespace,
        )
        run("ip", "-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run("ip", "-n", namespace, "link", "set", device, "up")
        return f"/run/netns/{namespace}"

    def _mounts(self, template, own, hosts):
        sources = {"/etc/hosts": (hosts, True), "/dev": ("/dev", False), "/sys": ("/sys", True)}
        for mount in container(template)["volumeMounts"]:
            if (source := self._volumes.get(mount["name"])) is None:
                (source := own / mount["name"]).mkdir()
                source.chmod(0o2777)
            sources[mount["mountPath"]] = source, mount.get("readOnly", False)
        sources |= {place: (source, True) for place, source in self._more_mounts.items()}
        (self._root / "etc/hosts").touch()
        assert container(template)["securityContext"]["readOnlyRootFilesystem"]
        yield ["mount", "--bind", "-o", "ro", self._root, self._root]
        yield ["mount", "-t", "proc", "proc", self._root / "proc"]
        for place, (source, read_only) in sources.items():
            if not (target := self._root / place.lstrip("/")).exists():
                target.mkdir(parents=True)
            yield ["mount", "--bind", *["-o", "ro"] * read_only, source, target]

    def _variables(self, template, name):
        of_image = dict(each.split("=", 1) for each in self._image["Env"])
        of_kuberay = {
            "RAY_AUTH_MODE": self._manifests.cluster["authOptions"]["mode"],
            "RAY_AUTH_TOKEN": self.token,
        }
        of_kuberay |= {"RAY_CLUSTER_NAME": "slotwise", "RAY_CLOUD_INSTANCE_ID": name, "RAY_PORT": "6379"}
        of_kuberay["RAY_ADDRESS"] = f"{HEAD_SERVICE if self.pods else '127.0.0.1'}:6379"
        return of_image | environment(template) | of_kuberay | PATIENCE

    def _ray_start(self, group, *, is_head):
        parameters = {
            "metrics-export-port": 8080,
            "dashboard-agent-listen-port": 52365,
            **group["rayStartParams"],
        }
        parameters |= {"dashboard-host": "0.0.0.0"} if is_head else {"address": f"{HEAD_SERVICE}:6379"}
        # A pod has a default route, by which Ray finds its own address. These have none, so nothing leaves.
        parameters["node-ip-address"] = f"10.99.0.{10 + len(self.pods)}"
        flags = " ".join(f"--{name}={value}" for name, value in parameters.items())
        return f"ray start {'--head --no-monitor ' * is_head}--block {flags}"
