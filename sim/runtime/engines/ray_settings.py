"""Deciding which settings Ray takes in this process, whenever it was imported.

Ray reads the environment at three times: at import, into Python constants; on first use, into its C++ configuration
and its token; and while it connects. It has no public way to undo the first two.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import module_from_spec
from typing import Any

import ray
from ray._private import client_mode_hook, ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from tpusim.devices.actors.relay import set_environment

# Ray's own families of variables, those of the libraries inside it, and the few that it reads under other names.
_READ_BY_RAY = re.compile(
    r"_*(RAY|RAYLET|GCS_CHECK|AGENT_GRPC|DASHBOARD|(BAD_)?RUNTIME_ENV|FUNCTION_SIZE|REMOTE_PDB|PERFTOOLS|TEST_RAY)_.*"
    r"|(GRPC|OTEL|REDIS|KUBERNETES|TPU)_.*|.*_PROXY|CPUPROFILE|SSLKEYLOGFILE",
    re.IGNORECASE,
)
NEVER = str(10**9)
# Despite its name, this keeps Ray on loopback on Linux too, where it would find its address by way of a public one.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def for_any_connection() -> dict[str, str]:
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the working folder.
        # Ray would end this process once the head has been away for a minute,
        "RAY_gcs_rpc_server_reconnect_timeout_s": NEVER,
        # or once a call to the raylet fails and this process, or else its parent, is gone.
        "RAY_RAYLET_PID": str(os.getpid()),
    }


def without_rays(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _READ_BY_RAY.fullmatch(name)}


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def environment_of(environment: Mapping[str, str]) -> Iterator[None]:
    original = dict(os.environ)
    set_environment(environment)
    try:
        yield
    finally:
        set_environment(original)


def reread_native_settings() -> None:
    ray._config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def settings_of_now() -> Iterator[None]:
    """Until the block ends, Ray is set up as if it had been imported under the environment that the block began in."""
    spec: Any = ray_constants.__spec__
    fresh = module_from_spec(spec)
    spec.loader.exec_module(fresh)
    with ExitStack() as undo:
        for name, value in vars(fresh).items():
            if name.isupper() and value != (stale := getattr(ray_constants, name)):
                for module in _holders(name, stale):
                    undo.enter_context(replaced(module, name, value))
        undo.callback(reread_native_settings)
        reread_native_settings()
        yield


@contextmanager
def without_client_mode() -> Iterator[None]:
    """RAY_CLIENT_MODE would send every call to a client server. A client that the user connected is left alone."""
    with ExitStack() as undo:
        if client_mode_hook.is_client_mode_enabled_by_default:
            for name in ("is_client_mode_enabled", "is_client_mode_enabled_by_default"):
                undo.enter_context(replaced(client_mode_hook, name, False))
        yield


def _holders(name: str, value: object) -> list[Any]:
    """Some of Ray's modules import a constant by name."""
    modules = [module for path, module in sys.modules.copy().items() if path.startswith("ray.") and module]
    return [module for module in modules if name in vars(module) and vars(module)[name] is value]
