"""The Ray Serve application: an ingress, a ledger, and a deployment for each model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingPolicy, RequestRouterConfig

from serve_app.cluster import scaling
from serve_app.cluster.embedded.ray_internals import Running, with_version
from serve_app.cluster.ingress import Ingress, ListeningIngress
from serve_app.cluster.ledger_replica import LedgerReplica
from serve_app.cluster.model_replica import ModelReplica
from serve_app.cluster.router import PrefixRouter
from serve_app.cluster.settings import (
    INGRESS,
    LEDGER,
    PROXY_ENVIRONMENT,
    REPLICA_ENVIRONMENT,
    DeployTarget,
    deployment_name,
)
from serve_app.cluster.versions import INGRESS_KEYS, LEDGER_KEYS, as_user_config, model_key, server_key
from serve_app.config.server import ModelConfig, Replicas, ServerConfig
from serve_app.tenants.keys import as_hash

# Ray's own queues are first come, first served. With this limit nothing waits in them while a replica is up;
# the engine's fair scheduler queues, and refuses.
_NO_LIMIT = 100_000
_MAX_UNROUTED = 1024  # requests that one ingress holds for a model with no replica
_DRAIN_MARGIN_S = 10
_HEALTH_PERIOD_S = 2  # also how soon Ray notices that a process has died


def cluster_has_gpus() -> bool:
    return bool(ray.is_initialized() and ray.cluster_resources().get("GPU"))


def with_hashed_keys(config: ServerConfig) -> ServerConfig:
    """Ray keeps a deployment's arguments in its store, so keys go there as hashes."""
    return replace(config, api_keys=tuple(map(as_hash, config.api_keys)))


def compose(config: ServerConfig, target: DeployTarget, running: Mapping[str, Running] | None = None) -> Any:
    """A deployment that is `running` keeps its replicas, unless its key has changed.

    Its version is that key, unless a Serve config has deployed it under one of Ray's own.
    """
    config = with_hashed_keys(config)

    def keyed(deployment: Any, key: str, given: ServerConfig | ModelConfig | None) -> Any:
        old = (running or {}).get(deployment.name)
        deployment = deployment.options(user_config=as_user_config(key, given) if given else {"key": key})
        if old and deployment.name == INGRESS:  # a Serve config may have set this
            deployment = deployment.options(max_replicas_per_node=old.max_replicas_per_node)
        if old and old.user_config.get("key") == key:
            return with_version(deployment, old.version)
        return with_version(deployment, key)

    ledger = serve.deployment(LedgerReplica, name=LEDGER, **_common(config, target))
    ledger = keyed(ledger, server_key(config, LEDGER_KEYS), None).bind(config, target)
    models = [
        keyed(_model(config, model, target), model_key(config, model), model).bind(
            config, model, target, ledger
        )
        for model in config.models
    ]

    longest = max(config.models, key=lambda model: model.request_timeout)
    options = _common(config, target) | {
        "graceful_shutdown_timeout_s": longest.request_timeout + _DRAIN_MARGIN_S
    }
    options |= _scaling(
        config.ingress_replicas, longest, target_ongoing_requests=config.ingress_target_requests
    )
    ingress = ListeningIngress if target.embedded else serve.ingress()(Ingress)
    deployment = keyed(
        serve.deployment(ingress, name=INGRESS, **options), server_key(config, INGRESS_KEYS), config
    )
    return deployment.bind(config, target, ledger, models)


def uses_gpu(model: ModelConfig, target: DeployTarget) -> bool:
    if target.embedded:  # no GPU can arrive later, so `gpu` without one is left for the runtime to explain
        return target.has_gpus and model.kernels in ("auto", "gpu")
    return model.kernels == "gpu" or (model.kernels == "auto" and target.has_gpus)


def _common(config: ServerConfig, target: DeployTarget, **resources: float) -> dict[str, Any]:
    actor: dict[str, Any] = {"num_cpus": 0, **resources}
    if not target.embedded:  # embedded Ray has them already, and starts faster without a runtime environment
        actor["runtime_env"] = {"env_vars": REPLICA_ENVIRONMENT | PROXY_ENVIRONMENT}
    return {
        "ray_actor_options": actor,
        "max_ongoing_requests": _NO_LIMIT,
        "health_check_period_s": _HEALTH_PERIOD_S,
        "graceful_shutdown_wait_loop_s": 0.5,
        # In embedded mode a user is watching the start, and a second try would fail in the same way.
        "max_constructor_retry_count": 1 if target.embedded else 3,
        "logging_config": {"enable_access_log": False, "log_level": "INFO" if config.verbose else "WARNING"},
    }


def _model(config: ServerConfig, model: ModelConfig, target: DeployTarget) -> Any:
    resources: dict[str, float] = (
        {} if target.embedded else {"num_cpus": model.threads or model.tensor_parallel_size}
    )
    if uses_gpu(model, target):
        resources["num_gpus"] = model.gpus
    options = _common(config, target, **resources)
    if uses_gpu(model, target) and model.tensor_parallel_size > 1:
        # One bundle, so that a group lies on one node, and Ray's autoscaler asks for all of it or nothing.
        options["placement_group_bundles"] = [{"GPU": model.gpus, "CPU": resources.get("num_cpus", 0)}]
    if not target.embedded and not uses_gpu(model, target) and model.threads is None:
        options["max_replicas_per_node"] = 1  # it takes every core there
    options |= _scaling(
        model.replicas, model, policy=AutoscalingPolicy(policy_function=scaling.replicas_for_demand)
    )
    deployment = serve.deployment(
        ModelReplica,
        name=deployment_name(model),
        max_queued_requests=_MAX_UNROUTED,
        graceful_shutdown_timeout_s=model.request_timeout + _DRAIN_MARGIN_S,
        request_router_config=RequestRouterConfig(
            request_router_class=PrefixRouter,
            request_routing_stats_period_s=2 if model.replicas.max > 1 else 60,
        ),
        **options,
    )
    # Only here is there surely room for a new replica before the old one has gone.
    return (
        deployment.options(max_surge_percent=1)
        if target.embedded and not uses_gpu(model, target)
        else deployment
    )


def _scaling(replicas: Replicas, delays: ModelConfig, **policy: object) -> dict[str, Any]:
    if replicas.min == replicas.max:
        return {"num_replicas": replicas.min}
    autoscaling = {
        "min_replicas": replicas.min,
        "max_replicas": replicas.max,
        # Also with a minimum of zero: a model that cannot load then fails the start, not the first request.
        "initial_replicas": max(1, replicas.min),
        "upscale_delay_s": delays.upscale_delay,
        "downscale_delay_s": delays.downscale_delay,
        "metrics_interval_s": scaling.SAMPLE_INTERVAL_S,
        "look_back_period_s": 3 * scaling.SAMPLE_INTERVAL_S,
    }
    return {"autoscaling_config": autoscaling | policy}
