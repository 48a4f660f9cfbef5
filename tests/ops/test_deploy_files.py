"""The Dockerfile, the Compose file, the examples and the scripts beside them."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path, PurePosixPath

import yaml
from sqlalchemy import make_url

from serve_app.config.sources import load_config
from serve_app.tenants.file import load_tenants
from serve_app.tenants.keys import hash_key
from tests.ops.programs import program, run
from tests.resources import ROOT

DEPLOY = ROOT / "deploy"
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())


def on_host(service: str, path) -> Path:
    """Where a path in a service's container comes from."""
    for volume in COMPOSE["services"][service]["volumes"]:
        source, target = (
            volume.split(":")[:2] if isinstance(volume, str) else (volume["source"], volume["target"])
        )
        if PurePosixPath(path).is_relative_to(target):
            return DEPLOY / source / PurePosixPath(path).relative_to(target)
    raise AssertionError(f"{service} has no volume for {path}")


def test_the_examples_pass_slotwise_check():
    examples = [*(DEPLOY / "examples").glob("*.yaml"), *ROOT.glob("k8s/overlays/*/config.yaml")]

    assert len(examples) == 6
    for path in examples:
        assert path.name in run(Path(sys.executable).with_name("slotwise"), "check", path)


def test_the_image_gets_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = [
        *project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
        project["project"]["readme"],
    ]
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    copied = {path for line in re.findall(r"^COPY ([^-].*)", dockerfile, re.M) for path in line.split()[:-1]}
    (torch,) = re.findall(r"torch==[\d.]+", dockerfile)

    assert {path.split("/")[0] for path in needed} <= copied
    assert copied == set(re.findall(r"^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.M))
    assert f"{torch}+cpu" in (ROOT / "scripts/install").read_text()


def test_the_services_of_compose_find_their_files_and_each_other(secrets):
    services = COMPOSE["services"]
    config = load_config(file=on_host("slotwise", services["slotwise"]["command"][-1]), environ={}).config
    (job,) = yaml.safe_load(on_host("prometheus", "/etc/prometheus/prometheus.yml").read_text())[
        "scrape_configs"
    ]
    (provider,) = yaml.safe_load(
        on_host("grafana", "/etc/grafana/provisioning/dashboards/slotwise.yaml").read_text()
    )["providers"]
    made = [DEPLOY / secret["file"] for secret in COMPOSE["secrets"].values()]

    for path in [on_host("slotwise", config.tenants), *made]:
        assert (secrets.folder / path.relative_to(DEPLOY / "secrets")).is_file()
    assert job["static_configs"] == [{"targets": [f"slotwise:{config.port}"]}]
    assert job["authorization"]["credentials_file"] == f"/run/secrets/{services['prometheus']['secrets'][0]}"
    assert len(list(on_host("grafana", provider["options"]["path"]).glob("*.json"))) == 3
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert all(port.startswith("127.0.0.1:") for port in ports)


def test_the_database_of_compose_is_reached_by_its_socket_alone():
    services = COMPOSE["services"]
    environ = {"SLOTWISE_DATABASE": services["slotwise"]["environment"]["SLOTWISE_DATABASE"]}
    url = make_url(load_config(file=DEPLOY / "examples/one-model.yaml", environ=environ).config.database)

    assert on_host("slotwise", url.query["host"]) == on_host("postgres", "/var/run/postgresql")
    assert url.username == url.database == services["postgres"]["environment"]["POSTGRES_USER"]
    assert services["postgres"]["network_mode"] == "none"
    assert on_host("postgres", "/var/lib/postgresql/data").name in COMPOSE["volumes"]


def test_make_secrets_makes_distinct_keys_and_never_replaces_them(secrets):
    tenants = load_tenants(secrets.tenants).tenants
    before = secrets.tenants.read_text()

    again = subprocess.run([DEPLOY / "make-secrets", secrets.folder], capture_output=True, text=True)

    assert (again.returncode, secrets.tenants.read_text()) == (1, before)
    assert "exists" in again.stderr
    assert secrets.folder.stat().st_mode & 0o077 == 0
    assert len({secrets.key(name) for name in tenants}) == 3
    assert all(tenant.keys[0].hash == hash_key(secrets.key(name)) for name, tenant in tenants.items())


def test_install_test_tools_names_what_it_cannot_install_and_succeeds(tmp_path):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/install-test-tools", tmp_path / "scripts")
    for name in ("bash", "dirname", "id"):
        (tmp_path / name).symlink_to(program(name))

    output = run("bash", script, env={"PATH": str(tmp_path)})

    assert re.findall(r"(\S+) is missing", output) == [
        "prometheus", "promtool", "chromium", "strace", "etcd", "kube-apiserver", "kubectl",
    ]  # fmt: skip
