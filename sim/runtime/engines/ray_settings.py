"""Which settings Ray takes from the environment, and undoing what it does to the caller's process.

Ray reads the environment when it is imported and again while it connects, so this module comes before it.
"""

import faulthandler
import logging
import os
import random
import re
import resource
import secrets
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from tpusim.devices.actors.environment import environment_of
from tpusim.runtime.engines.addresses import find_head, is_loopback

# Ray's own families of variables, those of the libraries inside it, and the few that it reads under other names.
_READ_BY_RAY = re.compile(
    r"_*(RAY|RAYLET|GCS_CHECK|AGENT_GRPC|DASHBOARD|(BAD_)?RUNTIME_ENV|FUNCTION_SIZE|REMOTE_PDB|PERFTOOLS|TEST_RAY)_.*"
    r"|(GRPC|OTEL|REDIS|KUBERNETES|TPU)_.*|.*_PROXY|CPUPROFILE|SSLKEYLOGFILE",
    re.IGNORECASE,
)
NEVER = str(10**9)
# Despite its name, this keeps Ray on loopback on Linux too, where it would find its address by way of a public one.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def _outliving_the_raylet() -> dict[str, str]:
    """Ray would end this process once a call to the raylet fails and this process, or else its parent, is gone."""
    return {"RAY_RAYLET_PID": str(os.getpid())}


def for_any_connection() -> dict[str, str]:
    return _outliving_the_raylet() | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the working folder.
        # Ray would end this process once the head has been away for a minute.
        "RAY_gcs_rpc_server_reconnect_timeout_s": NEVER,
    }


def for_joining(address: str) -> dict[str, str]:
    """The whole environment."""
    environment = os.environ | for_any_connection() | (ON_LOOPBACK if is_loopback(address) else {})
    environment.pop("RAY_RUNTIME_ENV_HOOK", None)  # A hook is the other way to have the working folder uploaded.
    return environment | {
        "RAY_CLIENT_MODE": "0",
        # A call that outlived the connection would start a default Ray, which asks the network where it is.
        "RAY_ENABLE_AUTO_CONNECT": "0",
        "RAY_gcs_server_port_wait_time_s": "1",  # One try.
    }


def quiet_environment(home: Path) -> dict[str, str]:
    """For Ray's daemons. Without this file in their HOME, they ask the cloud metadata servers where they are."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return ON_LOOPBACK | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        "RAY_AUTH_MODE": "token",
        # Left to itself, Ray makes a token and announces it on the user's terminal.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def without_rays(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _READ_BY_RAY.fullmatch(name)}


def import_ray(address: str | None) -> None:
    """For joining `address`, or else for an embedded instance, which can change its settings afterwards."""
    if "ray" in sys.modules:
        return
    path, hook, factory = sys.path.copy(), sys.excepthook, logging.getLogRecordFactory()
    environment = os.environ | _outliving_the_raylet() if address is None else for_joining(find_head(address))
    try:
        with environment_of(environment):
            import_module("ray")
    finally:
        sys.path[:] = path
        sys.excepthook = hook  # Ray's sends the exception to the head, and waits for a lost one.
        logging.setLogRecordFactory(factory)


@contextmanager
def undoing_init() -> Iterator[None]:
    """What `ray.init` changes, and `ray.shutdown` leaves changed."""
    logger = logging.getLogger("ray")
    level, files, had_handler = logger.level, resource.getrlimit(resource.RLIMIT_NOFILE), faulthandler.is_enabled()
    try:
        yield
    finally:
        logger.setLevel(level)
        if resource.getrlimit(resource.RLIMIT_NOFILE)[1] == files[1]:  # A lowered hard limit is the user's doing.
            resource.setrlimit(resource.RLIMIT_NOFILE, files)
        if not had_handler:
            faulthandler.disable()


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Ray draws from `random` as it starts and stops, which would change the numbers of a seeded caller."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
