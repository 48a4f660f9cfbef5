"""The manifests as `kubectl apply -k` renders them."""

import functools
import os
import tempfile
from pathlib import Path

import yaml

from tests.ops.programs import run
from tests.resources import ROOT

OVERLAYS = ("cpu", "gpu", "two-gpus")
COMPONENTS = tuple(sorted(path.name for path in (ROOT / "k8s/components").iterdir()))


def write_overlay(folder: Path, overlay: str, components=(), **more) -> Path:
    """A user's own overlay, on top of one of ours."""

    def relative(path):
        return os.path.relpath(ROOT / "k8s" / path, folder.resolve())

    folder.mkdir(exist_ok=True)
    kustomization = {
        "namespace": "slotwise",
        "resources": [relative(f"overlays/{overlay}")],
        "components": [relative(f"components/{name}") for name in components],
        **more,
    }
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    return folder


class Manifests:
    def __init__(self, folder: Path):
        self.objects = list(yaml.safe_load_all(run("kubectl", "kustomize", folder)))
        self.service = self.one("RayService")["spec"]
        self.cluster = self.service["rayClusterConfig"]
        self.head = self.cluster["headGroupSpec"]
        (self.workers,) = self.cluster["workerGroupSpecs"]
        self.pods = [self.head["template"], self.workers["template"]]
        self.config_map = self.one("ConfigMap", "slotwise-config")

    def one(self, kind: str, prefix: str = "") -> dict:
        (found,) = (o for o in self.objects if o["kind"] == kind and o["metadata"]["name"].startswith(prefix))
        return found


@functools.cache
def render(overlay: str, components: tuple[str, ...] = ()) -> Manifests:
    with tempfile.TemporaryDirectory() as folder:
        return Manifests(write_overlay(Path(folder), overlay, components))


def container(pod: dict) -> dict:
    return pod["spec"]["containers"][0]


def environment(pod: dict) -> dict[str, str]:
    return {variable["name"]: variable["value"] for variable in container(pod)["env"] if "value" in variable}
