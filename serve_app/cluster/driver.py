"""Deploy the application on the Ray that this process is connected to, and follow its start."""

import contextlib
import logging
import math
import time
import warnings
from collections.abc import Callable

import ray
from ray import serve
from ray.serve.api import RunTarget
from ray.serve.context import _get_global_client

from model_runtime.options import StartError
from serve_app.cluster.application import cluster_has_gpus, compose, deployment_name, uses_gpu
from serve_app.cluster.settings import APPLICATION, INGRESS, Site, start_failure
from serve_app.config import ServerConfig
from serve_app.config_sources import listening_on

logger = logging.getLogger(__name__)

_POLL_S = 0.2
_STOP_TIMEOUT_S = 5


def deploy_embedded(config: ServerConfig, site: Site, check: Callable[[], None]) -> list[str]:
    """Returns the models that started. Raises StartError if none did. `check` is called while waiting."""
    _check_gpus(config, site)
    serve.start(proxy_location="Disabled", logging_config=_serve_logging(config))
    return _deploy(config, site, check)


def stop_embedded() -> None:
    """Let open requests end, briefly. Ray itself is ended by its owner."""
    with contextlib.suppress(Exception):  # whatever state the ingress is in, the stop goes on
        ingress = serve.get_deployment_handle(INGRESS, APPLICATION)
        ingress.stop.remote().result(timeout_s=_STOP_TIMEOUT_S)
        time.sleep(0.5)  # replicas record the requests that were cut off


def deploy_to_cluster(config: ServerConfig) -> tuple[ServerConfig, list[str]]:
    """Returns the config with the address that Serve really listens on, and the models that started."""
    try:
        ray.init(config.ray_address, namespace="serve", log_to_driver=config.verbose, logging_level="ERROR")
    except Exception as error:  # Ray raises a different type for each kind of address
        cause = str(error).strip().split("\n")[0]
        raise StartError(f"cannot reach a Ray cluster at {config.ray_address}: {cause}") from None
    if client := _get_global_client(raise_if_no_controller_running=False):
        config = listening_on(config, client.http_config.host, client.http_config.port)
    else:
        http_options = {"host": config.host, "port": config.port}
        serve.start("EveryNode", http_options=http_options, logging_config=_serve_logging(config))
    return config, _deploy(config, Site(has_gpus=cluster_has_gpus()), check=lambda: None)


def _serve_logging(config: ServerConfig) -> dict[str, object]:
    logging.getLogger("ray.serve").setLevel(logging.INFO if config.verbose else logging.ERROR)
    return {"log_level": "INFO" if config.verbose else "WARNING", "enable_access_log": False}


def _check_gpus(config: ServerConfig, site: Site) -> None:
    """Ray would wait for ever for a GPU that this machine lacks."""
    gpus = ray.cluster_resources().get("GPU", 0)
    wanted = sum(
        max(1, model.replicas.min) * model.gpu_fraction for model in config.models if uses_gpu(model, site)
    )
    if round(wanted, 4) > gpus:
        raise StartError(
            f"the replicas need {math.ceil(wanted)} GPUs and this machine has {gpus:g}; "
            "lower --replicas or --gpu-fraction"
        )


def _deploy(config: ServerConfig, site: Site, check: Callable[[], None]) -> list[str]:
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", DeprecationWarning
        )  # `metrics_interval_s`, which has no successor yet
        target = RunTarget(compose(config, site), name=APPLICATION, route_prefix="/")
        serve.run_many([target], wait_for_applications_running=False)
    names = {deployment_name(model): model.name for model in config.models}
    failures = _wait_for_start(names, check)
    if len(failures) == len(names):
        raise StartError("; ".join(failures.values()))
    for failure in failures.values():
        logger.error("%s; the other models are served", failure)
    return [model for name, model in names.items() if name not in failures]


def _wait_for_start(models: dict[str, str], check: Callable[[], None]) -> dict[str, str]:
    """Why each model that failed did so, by deployment. Any other deployment's failure raises StartError."""
    told: set[str] = set()
    while True:
        check()
        application = serve.status().applications[APPLICATION]
        deployments = application.deployments
        failures, starting = {}, not {*models, INGRESS} <= set(deployments)
        if starting and application.status == "DEPLOY_FAILED":
            raise StartError(start_failure(application.message))
        for name, deployment in deployments.items():
            if deployment.status == "DEPLOY_FAILED":
                if name not in models:
                    raise StartError(start_failure(deployment.message))
                failures[name] = f"{models[name]}: {start_failure(deployment.message)}"
            elif deployment.status == "UPDATING":
                starting = True
                if "to be scheduled" in deployment.message and name not in told:
                    told.add(name)
                    logger.warning("Ray says: %s", deployment.message)
        if not starting or len(failures) == len(models):
            return failures
        time.sleep(_POLL_S)
