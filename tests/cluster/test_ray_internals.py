"""What `ray_internals` assumes about Ray. No test here starts Ray or opens a connection."""

import ast
import inspect
import mmap
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray._private import accelerators, services, utils
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray.exceptions import ActorDiedError
from ray.serve import context
from ray.serve._private import controller, deployment_state, replica_result
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.router import AsyncioRouter
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import RequestRouter

from serve_app.cluster.embedded import ray_internals
from serve_app.cluster.embedded.node import EMBEDDED_ENVIRONMENT
from serve_app.cluster.router import PrefixRouter
from serve_app.cluster.start_errors import start_failure
from tests.resources import ROOT

RAY = Path(ray.__file__).parent


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Our node, with Ray's constructor replaced by one that only checks and keeps its arguments."""
    signature = inspect.signature(Node.__init__)

    def keep_arguments(self, *arguments, **options):
        self.given = signature.bind(self, *arguments, **options).arguments

    monkeypatch.setattr(Node, "__init__", keep_arguments)
    return ray_internals.EmbeddedNode(tmp_path, workers=2)


def raylet_knows(name):
    with (
        open(services.RAYLET_EXECUTABLE) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raylet,
    ):
        return raylet.find(f"RAY_{name}\0".encode()) >= 0


def test_a_node_takes_our_parameters(node):
    given = node._node.given
    assert isinstance(given["ray_params"], RayParams) and given["head"] and given["spawn_reaper"]


def test_our_parameters_decide_whether_the_monitors_start():
    assert "if not self._ray_params.no_monitor:" in inspect.getsource(Node.start_head_processes)
    assert "if self._ray_params.include_log_monitor:" in inspect.getsource(Node.start_ray_processes)


def test_the_dashboard_starts_only_through_the_method_that_we_override(node):
    launch = "services.start_api_server("
    assert (
        inspect.getsource(Node).count(launch) == inspect.getsource(Node.start_api_server).count(launch) == 1
    )
    assert type(node._node).start_api_server is not Node.start_api_server


def test_our_resources_keep_ray_from_detecting_tpus(node, monkeypatch):
    assert "TPU" in accelerators.get_all_accelerator_resource_names()
    detections = []
    detector = SimpleNamespace(
        get_current_node_num_accelerators=lambda: detections.append("TPU") or 0,
        get_current_process_visible_accelerator_ids=lambda: None,
    )
    monkeypatch.setattr(accelerators, "get_accelerator_manager_for_resource", {"TPU": detector}.get)
    ResourceAndLabelSpec._get_current_node_accelerator(0, node._node.given["ray_params"].resources)
    assert not detections
    ResourceAndLabelSpec._get_current_node_accelerator(0, {})
    assert detections


@pytest.mark.parametrize(
    "text",
    [
        '"--dashboard_agent_command={}"',
        '"--runtime_env_agent_command={}"',
        "= start_ray_process(",
        "utils.get_dashboard_dependency_error()",
    ],
)
def test_the_raylet_is_launched_through_the_names_that_we_replace(text):
    assert text in inspect.getsource(services.start_raylet)


def test_the_raylet_gets_idle_agents_and_their_ports_and_ray_is_restored(node, monkeypatch, tmp_path):
    assert all(f"self.{name} =" in inspect.getsource(Node) for name in ("_session_dir", "_node_id"))
    command, check_dashboard = [], utils.get_dashboard_dependency_error
    launch = ["raylet", "--dashboard_agent_command=python", "--runtime_env_agent_command=python"]
    monkeypatch.setattr(services, "start_ray_process", command.extend)
    monkeypatch.setattr(Node, "start_raylet", lambda self: services.start_ray_process(launch))
    bare = ray_internals.start_node(tmp_path)
    bare._session_dir, bare._node_id = str(tmp_path), ray.NodeID.from_random().hex()
    bare.start_raylet()
    assert [word.replace(ray_internals._IDLE_AGENT, "python") for word in command] == launch != command
    assert [path.read_text().strip() for path in tmp_path.glob(f"*{bare._node_id}*")] == ["-1"] * 4
    assert (services.start_ray_process, utils.get_dashboard_dependency_error) == (
        command.extend,
        check_dashboard,
    )


def test_a_node_names_its_dead_processes(node):
    node._node.all_processes = {
        name: [SimpleNamespace(process=SimpleNamespace(poll=lambda status=status: status))]
        for name, status in (("raylet", 1), ("gcs_server", None))
    }
    assert node.dead_processes() == ["raylet"]


@pytest.mark.parametrize("name", ["_node_ip_address", "_temp_dir"])
def test_init_takes_our_hidden_arguments(name):
    assert f'kwargs.pop("{name}"' in inspect.getsource(ray.init)


def test_ray_knows_each_system_setting(node):
    settings = node._node.given["ray_params"]._system_config
    assert [name for name in settings if not raylet_knows(name)] == []
    assert all(map(find_spec, settings["preload_python_modules"]))


def test_ray_reads_each_environment_variable():
    folders = (RAY / "_private", RAY / "_common", RAY / "serve" / "_private")
    code = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    unknown = [name for name in EMBEDDED_ENVIRONMENT if f'"{name}"' not in code]
    assert [name for name in unknown if not raylet_knows(name.removeprefix("RAY_"))] == []


def test_serves_client_gives_its_http_address(monkeypatch):
    client = object.__new__(ServeControllerClient)
    client._http_config = ray.serve.HTTPOptions(host="127.0.0.1", port=8123)
    for found, address in ((client, ("127.0.0.1", 8123)), (None, None)):
        monkeypatch.setattr(context, "_cached_client_from_current_session", lambda: True)
        monkeypatch.setattr(context, "_global_client", found)
        assert ray_internals.serve_http_address() == address


def test_the_controller_reads_its_interval_from_the_names_that_we_set(monkeypatch):
    assert "await asyncio.sleep(CONTROL_LOOP_INTERVAL_S)" in inspect.getsource(controller)
    assert "max(CONTROL_LOOP_INTERVAL_S" in inspect.getsource(deployment_state)
    assert "self._controller: " in inspect.getsource(ServeControllerClient.__init__)
    assert "__ray_call__" in inspect.getsource(ray.actor)
    handle = SimpleNamespace(__ray_call__=SimpleNamespace(remote=lambda function: function(None)))
    monkeypatch.setattr(context, "_get_global_client", lambda: SimpleNamespace(_controller=handle))
    for module in controller, deployment_state:
        monkeypatch.setattr(module, "CONTROL_LOOP_INTERVAL_S", 0.05)
    ray_internals.set_control_loop_interval(7)
    assert controller.CONTROL_LOOP_INTERVAL_S == deployment_state.CONTROL_LOOP_INTERVAL_S == 7


def test_a_handle_takes_the_options_for_grpc():
    options = ray_internals.grpc_method(SimpleNamespace(options=dict), "generate")
    assert options.keys() <= inspect.signature(DeploymentHandle.options).parameters.keys()


def test_a_call_is_sent_as_soon_as_the_method_that_we_hook_returns():
    assert inspect.iscoroutinefunction(RequestRouter._choose_replica_for_request)
    assert PrefixRouter._choose_replica_for_request is ray_internals.RoutingHooks._choose_replica_for_request
    code = inspect.getsource(AsyncioRouter)
    between = code[code.index("._choose_replica_for_request(") : code.index(".try_send_request(")]
    assert between and "await " not in between


def test_a_probe_that_fails_is_reported_by_the_method_that_we_hook():
    assert "result.append((replica, None))" in inspect.getsource(RequestRouter._probe_queue_lens)


def test_a_call_that_breaks_early_raises_the_message_that_we_look_for():
    assert f'RuntimeError(f"{ray_internals.CALL_BROKE}' in inspect.getsource(replica_result)


def test_serves_messages_hold_the_phrases_that_we_look_for():
    code = inspect.getsource(deployment_state)
    assert f"s {ray_internals.WAITS_FOR_NODE}. " in code
    assert f"A replica {ray_internals.REPLICA_FAILED} with" in code
    assert "lack of memory" in start_failure(ActorDiedError.BASE_ERROR_MSG)


def test_importing_the_embedded_node_leaves_ray_unimported_until_its_settings_are_made():
    code = "import sys, serve_app.cluster.embedded.node; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def private_names(code):
    """Private names in a module that may be Ray's: all but its own, and its own that override Ray's."""
    tree = ast.parse(code)
    nodes = list(ast.walk(tree))
    imported = {
        alias.asname or alias.name: (each.module, alias.name)
        for each in nodes
        if isinstance(each, ast.ImportFrom) and each.module.split(".")[0] == "ray"
        for alias in each.names
    }
    bases = [
        getattr(import_module(imported[base.id][0]), imported[base.id][1])
        for each in nodes
        if isinstance(each, ast.ClassDef)
        for base in each.bases
        if isinstance(base, ast.Name) and base.id in imported
    ]
    own = {each.name for each in nodes if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)}
    own |= {
        each.attr for each in nodes if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
    }
    names = [name for name in own if any(hasattr(base, name) for base in bases)]
    names += [part for module, name in imported.values() for part in (*module.split("."), name)]
    names += re.findall(r"\bray(?:\.\w+)*\.(_\w+)", code)
    names += [each.arg for each in nodes if isinstance(each, ast.keyword) and each.arg]
    names += [each.attr for each in nodes if isinstance(each, ast.Attribute) and each.attr not in own]
    return {name for name in names if re.match("_[a-z]", name)} - {"_exit"}  # `os._exit` is public


@pytest.mark.parametrize(
    "code",
    [
        "from ray._private import services",
        "from ray.serve.context import _get_global_client",
        "import_module('ray._raylet')",
        "handle.options(_by_reference=False)",
        "response._request_metadata",
        "from ray.serve.request_router import RequestRouter\n"
        "class Router(RequestRouter):\n    def _choose_replica_for_request(self): ...",
    ],
)
def test_the_search_for_private_names_finds_each_kind(code):
    assert len(private_names(code)) == 1


def test_no_other_module_uses_a_private_name_of_ray():
    """import-linter keeps Ray out of every other package."""
    paths = set((ROOT / "serve_app/cluster").rglob("*.py")) - {
        ROOT / "serve_app/cluster/embedded/ray_internals.py"
    }
    assert paths and {path.name: found for path in paths if (found := private_names(path.read_text()))} == {}


def test_the_product_does_not_use_mock():
    paths = [path for top in ("serve_app", "model_runtime", "kernels") for path in (ROOT / top).rglob("*.py")]
    assert [path for path in paths if re.search(r"^\s*(from|import) unittest", path.read_text(), re.M)] == []
