"""The only internal names that the pins use. When one moves, change it here and leave the fixtures alone."""

from importlib.util import find_spec

from pydantic_core import to_jsonable_python

from serve_app.cli import main
from serve_app.cli.parser import parse_arguments
from serve_app.tenants.file import load_tenants
from slotwise_kernels.cpu.cache_folder import cache_root
from tests.local_server import eventually, local_server

if find_spec("serve_app.config_sources"):  # the layout of 25ee890
    from serve_app.config_sources import load_config
else:
    from serve_app.config.sources import load_config

__all__ = ["cache_root", "config_of", "eventually", "main", "serving", "tenants_of"]


def config_of(flags, variables):
    """What `slotwise serve FLAGS` would run, as `slotwise check --print` shows it. Nothing is started."""
    arguments = parse_arguments(["serve", *flags])
    return to_jsonable_python(load_config(arguments.flags.values(), arguments.config, variables).config)


def tenants_of(path):
    return to_jsonable_python(load_tenants(path))


def serving(config_file):
    """A context manager that runs a config without Ray, and gives an object with its `url`."""
    return local_server(load_config(file=config_file, environ={}).config)
