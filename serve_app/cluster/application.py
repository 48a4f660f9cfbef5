"""The Ray Serve builder that a Serve config or a RayService names."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from serve_app.cluster.deployments import cluster_has_gpus, compose
from serve_app.cluster.settings import DeployTarget
from serve_app.cluster.watching import ConfigWatch
from serve_app.config.server import ServerConfig
from serve_app.config.sources import listening_on, load_mapping

logger = logging.getLogger(__name__)


def build(args: dict[str, Any]) -> Any:
    """`args` is a config, or `{"config": PATH}`. Such a file is then watched, in the ledger's process."""
    watch = ConfigWatch(Path(args["config"]), partial(_load, args)) if "config" in args else None
    return compose(_load(args), DeployTarget(has_gpus=cluster_has_gpus(), watch=watch))


def _load(args: dict[str, Any]) -> ServerConfig:
    loaded = load_mapping(args)
    for notice in loaded.notices:
        logger.warning(notice)
    # The cluster decides where its proxy listens, so assume the widest.
    return listening_on(loaded.config, "0.0.0.0", loaded.config.port)
