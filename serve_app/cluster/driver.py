"""Deploy the application on the Ray that this process is connected to, and follow its start."""

import asyncio
import contextlib
import functools
import logging
import math
import secrets
import socket
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import replace

import ray
from ray import serve

from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve_description
from serve_app.cluster.deployments import cluster_has_gpus, compose, uses_gpu
from serve_app.cluster.embedded import ray_internals
from serve_app.cluster.settings import (
    APPLICATION,
    INGRESS,
    LEDGER,
    PROXY_ENVIRONMENT,
    DeployTarget,
    deployment_name,
)
from serve_app.cluster.start_errors import start_failure
from serve_app.cluster.versions import from_user_config
from serve_app.config.server import ModelConfig, ServerConfig
from serve_app.config.sources import listening_on
from slotwise_kernels.layers.spec import DecoderSpec
from slotwise_kernels.layers.splitting import possible_splits

logger = logging.getLogger(__name__)

_POLL_S = 0.2
_CONTROL_LOOP_S = 0.5  # once started; more frequent rounds of Serve's controller take time from the model
_STOP_TIMEOUT_S = 6


def deploy_embedded(config: ServerConfig, target: DeployTarget, check: Callable[[], None]) -> list[str]:
    """Returns the models that started. Raises StartError if none did. `check` is called while waiting."""
    _check_gpus(config, target)
    serve.start(proxy_location="Disabled", logging_config=_serve_logging(config))
    started = _deploy(config, target, check)
    ray_internals.set_control_loop_interval(_CONTROL_LOOP_S)
    return started


def stop_embedded() -> None:
    """Give open requests a moment to end. The caller then ends Ray itself."""

    async def stop() -> None:
        with contextlib.suppress(Exception):  # whatever state the ingress is in, the stop goes on
            await serve.get_deployment_handle(INGRESS, APPLICATION).stop.remote()
            await asyncio.sleep(0.5)  # replicas record the requests that were cut off

    # On a thread, since Ray blocks for good if the same signal has ended its controller.
    stopping = threading.Thread(target=asyncio.run, args=(stop(),), daemon=True)
    stopping.start()
    stopping.join(_STOP_TIMEOUT_S)


def deploy_to_cluster(config: ServerConfig) -> tuple[ServerConfig, list[str]]:
    """Returns the config with the address that Serve really listens on, and the models that started."""
    try:
        host, _, port = str(config.ray_address).removeprefix("ray://").rpartition(":")
        if port.isdecimal():  # Ray itself would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(config.ray_address, namespace="serve", log_to_driver=config.verbose, logging_level="ERROR")
    except Exception as error:  # Ray raises a different type for each kind of address
        cause = str(error).strip().split("\n")[0]
        raise StartError(f"cannot reach a Ray cluster at {config.ray_address}: {cause}") from None
    if address := ray_internals.serve_http_address():
        config = listening_on(config, *address)
    else:
        http_options = {"host": config.host, "port": config.port}
        serve.start(
            "EveryNode",
            http_options=http_options,
            logging_config=_serve_logging(config),
            controller_options={"runtime_env": {"env_vars": PROXY_ENVIRONMENT}},  # which the proxies inherit
        )
    return config, _deploy(config, DeployTarget(has_gpus=cluster_has_gpus()), check=lambda: None)


def _serve_logging(config: ServerConfig) -> dict[str, object]:
    logging.getLogger("ray.serve").setLevel(logging.INFO if config.verbose else logging.ERROR)
    return {"log_level": "INFO" if config.verbose else "WARNING", "enable_access_log": False}


def _check_gpus(config: ServerConfig, target: DeployTarget) -> None:
    """Ray would wait for ever for a GPU that this machine lacks."""
    gpus = ray.cluster_resources().get("GPU", 0)
    wanted = sum(
        max(1, model.replicas.min) * model.gpus for model in config.models if uses_gpu(model, target)
    )
    for model in config.models:
        if uses_gpu(model, target) and model.tensor_parallel_size > max(gpus, 1):
            spec = _describe(model)
            sizes = ", ".join(str(size) for size in possible_splits(spec) if size <= gpus)
            raise StartError(
                f"--tensor-parallel-size {model.tensor_parallel_size} needs as many GPUs, and this machine "
                f"has {gpus:g}; these sizes would work: {sizes}"
            )
    if round(wanted, 4) > gpus:
        raise StartError(
            f"the replicas need {math.ceil(wanted)} GPUs and this machine has {gpus:g}; "
            "lower --replicas or --gpu-fraction"
        )


def _describe(model: ModelConfig) -> DecoderSpec:
    from model_runtime.models.loading import describe_checkpoint  # imports PyTorch

    return describe_checkpoint(resolve_description(model.model, model.revision))


def has_started() -> bool:
    """Whether the application is no longer on its way up, so that another change may begin."""
    return bool(serve.status().applications[APPLICATION].status != "DEPLOYING")


def running_config() -> ServerConfig:
    config: ServerConfig = from_user_config(
        ray_internals.running_deployment(INGRESS, APPLICATION).user_config
    )
    return config


def update(config: ServerConfig, before: ServerConfig, target: DeployTarget) -> None:
    """If what has changed does not start, go back to `before`, and raise StartError."""
    if target.embedded:
        _check_gpus(config, target)
    changed = {deployment_name(model) for model in config.models if model not in before.models}
    try:
        _submit(config, target)
        failures = _wait_for_start(
            {deployment_name(each): each.name for each in config.models}, target, lambda: None
        )
        if causes := [cause for name, cause in failures.items() if name in changed]:
            raise StartError("; ".join(causes))
    except StartError:
        _submit(before, target)
        raise


def _submit(config: ServerConfig, target: DeployTarget) -> None:
    application = serve.status().applications.get(APPLICATION)
    running = {}
    for name, state in (application.deployments if application else {}).items():
        running[name] = ray_internals.running_deployment(name, APPLICATION)
        if state.status == "DEPLOY_FAILED" and not state.replica_states.get("RUNNING"):  # try it again
            running[name] = replace(running[name], version=secrets.token_hex(8))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # `metrics_interval_s` has no successor yet
        run_target = serve.RunTarget(compose(config, target, running), name=APPLICATION, route_prefix="/")
        serve.run_many([run_target], wait_for_applications_running=False)


def _deploy(config: ServerConfig, target: DeployTarget, check: Callable[[], None]) -> list[str]:
    _submit(config, target)
    names = {deployment_name(model): model.name for model in config.models}
    failures = _wait_for_start(names, target, check)
    if len(failures) == len(names):
        raise StartError("; ".join(failures.values()))
    for failure in failures.values():
        logger.error("%s; the other models are served", failure)
    return [model for name, model in names.items() if name not in failures]


def _wait_for_start(
    models: dict[str, str], target: DeployTarget, check: Callable[[], None]
) -> dict[str, str]:
    """Return the cause for each model deployment that failed. Raises StartError if any other one fails."""
    warn_once = functools.cache(logger.warning)
    while True:
        time.sleep(_POLL_S)
        check()
        application = serve.status().applications[APPLICATION]
        # Until the controller has taken up an update, its deployments show how the last one ended.
        starting, has_failed = application.status == "DEPLOYING", application.status == "DEPLOY_FAILED"
        failures = {}
        for name in (*models, INGRESS, LEDGER):
            deployment = application.deployments.get(name)
            if deployment is None:
                if has_failed:
                    raise StartError(start_failure(application.message))
            elif deployment.status == "DEPLOY_FAILED" and has_failed:
                if name not in models:
                    raise StartError(start_failure(deployment.message))
                failures[name] = f"{models[name]}: {start_failure(deployment.message)}"
            elif deployment.status == "UPDATING":
                starting = True
                has_replica = deployment.replica_states.get("RUNNING")
                if ray_internals.WAITS_FOR_NODE in deployment.message and not target.embedded:
                    warn_once("%s waits for a node with the resources that it asks for", name)
                elif ray_internals.REPLICA_FAILED in deployment.message and has_replica:
                    warn_once("A replica of %s failed to start: %s", name, start_failure(deployment.message))
        if not starting or len(failures) == len(models):
            return failures
