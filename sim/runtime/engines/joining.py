"""Joining a Ray cluster that somebody else started."""

import logging
import os
import socket
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from importlib import import_module
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private import services
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tpusim.channels.faults import InputError
from tpusim.devices.actors.liveness import Address, Daemon, greet
from tpusim.devices.actors.placement import raylet_address
from tpusim.runtime.engines.ray_settings import (
    ON_LOOPBACK,
    environment_of,
    for_any_connection,
    reread_native_settings,
    settings_of_now,
)
from tpusim.runtime.engines.sentry import Sentry, Vital

_ANSWER_SECONDS = 10
_ONE_TRY = {"RAY_gcs_server_port_wait_time_s": "1"}
_FORM = "Give the HOST:PORT that `ray start --head` prints, or `auto` on one of the cluster's machines."
_RESTART_HEAD = "start the head again with `ray start --head`, have the other nodes join it, and run again."


def join(address: str, sentry: Sentry, cleanup: ExitStack) -> None:
    """`cleanup` is for after the connection has ended."""
    address = _find() if address == "auto" else address
    head = _knock(address)
    if not services.find_node_ids():  # type: ignore[no-untyped-call]
        raise InputError(
            f"No Ray node runs on this machine, so it cannot be host 0. Add it to the cluster with "
            f"`ray start --address {address}`, or send the run there with `ray job submit`."
        )
    if (mode := os.environ.get("RAY_AUTH_MODE", "")).lower() not in ("", "token", "disabled"):
        raise InputError(f"RAY_AUTH_MODE is '{mode}'. Set it to `token` or `disabled`, as the cluster has it.")
    watch_head(address, sentry, cleanup)
    is_loopback = head[0].startswith(("127.", "::1"))
    environment = os.environ | for_any_connection() | _ONE_TRY | (ON_LOOPBACK if is_loopback else {})
    environment.pop("RAY_RUNTIME_ENV_HOOK", None)  # A hook is the other way to have the working folder uploaded.
    with environment_of(environment):
        cleanup.enter_context(settings_of_now())
        try:
            sentry.wait_for(lambda: ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR))
        except AuthenticationError:
            raise InputError(_explain_refusal(address, sentry)) from None
        except (ConnectionError, RuntimeError) as error:
            cause = " ".join(str(error.__cause__ or error).partition("Traceback")[0].split())
            raise InputError(f"Cannot join a Ray cluster at {address}: {cause.rstrip('.')}. {_FORM}") from None


def _explain_refusal(address: str, sentry: Sentry) -> str:
    """Ray refuses alike whichever side wants a token. Only a call without one shows which."""
    token = "RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head."
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return f"The Ray cluster at {address} wants its token. Set RAY_AUTH_MODE=token, and {token}"
    with environment_of(os.environ | {"RAY_AUTH_MODE": "disabled"}), suppress(AuthenticationError):
        reread_native_settings()
        sentry.wait_for(lambda: GcsClient(address=address).internal_kv_exists(b"tpusim", None))
        return (
            f"The Ray cluster at {address} has authentication off, so anyone who reaches it can run code on it. "
            "Set RAY_AUTH_MODE=disabled to join it as it is."
        )
    return f"The Ray cluster at {address} wants its token. Set {token}"


def watch_head(address: str, sentry: Sentry, cleanup: ExitStack) -> None:
    head = cleanup.enter_context(closing(Daemon(_split(address))))
    sentry.vitals.append(Vital(f"The Ray head at {address}", head.look, _RESTART_HEAD))


def watch_own_node(sentry: Sentry, cleanup: ExitStack) -> str:
    """It gives the path of the raylet's socket."""
    context = ray.get_runtime_context()
    here, head = context.get_node_id(), context.gcs_address
    node = next(node for node in sentry.wait_for(ray.nodes) if node["NodeID"] == here)
    raylet = cleanup.enter_context(closing(Daemon(raylet_address(node))))
    if "node:__internal_head__" in node["Resources"]:
        name, remedy = f"The raylet of the Ray head at {head}, which runs host 0,", _RESTART_HEAD
    else:
        name = f"The raylet of Ray node {here[:8]}, which runs host 0,"
        remedy = f"add this machine again with `ray start --address {head}`, and run again."
    sentry.vitals.append(Vital(name, raylet.look, remedy))
    return str(node["RayletSocketName"])


def hang_up_on(path: str) -> None:
    """End this process's connection to a Unix socket, and so any call that waits for an answer on it."""
    for name in os.listdir("/dev/fd"):
        with suppress(OSError), ExitStack() as borrowed:
            connection = socket.socket(fileno=int(name))
            borrowed.callback(connection.detach)
            if connection.getpeername() == path:
                connection.shutdown(socket.SHUT_RDWR)


def _find() -> str:
    try:
        return str(services.get_ray_address_from_environment("auto", None))
    except ConnectionError:
        raise InputError(f"No Ray cluster was found on this machine. {_FORM}") from None


def _split(address: str) -> Address:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise InputError(f"'{address}' is not the address of a Ray cluster's head. {_FORM}")


def _knock(address: str) -> Address:
    """Where the address leads. Ray itself would keep trying a dead or frozen one for minutes."""
    try:
        with socket.create_connection(_split(address), _ANSWER_SECONDS) as connection:
            host, port, *_ = connection.getpeername()
            greet(connection)
            return host, port
    except (OSError, UnicodeError) as error:
        raise InputError(f"Nothing answers at {address}: {error}. {_FORM}") from None


def check_installations(nodes: Iterable[str], sentry: Sentry) -> None:
    """Actors exchange pickled objects, so every node needs the very version that runs here."""

    def installed() -> str:  # A closure travels by value, so it runs where tpusim is missing too.
        try:
            import_module("tpusim")
            return f"tpusim {version('tpusim')}"
        except ImportError as error:
            return f"no working tpusim ({error})"

    probe: Any = ray.remote(num_cpus=0, max_retries=0)(installed)

    def ask(node: str) -> Any:
        return probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()

    answers = sentry.wait_for(lambda: {node: ask(node) for node in nodes})
    for node, answer in answers.items():
        try:
            found = sentry.get(answer)
        except RayError as error:
            found = f"no worker that starts ({str(error).splitlines()[0]})"
        if found != installed():
            raise InputError(
                f"Ray node {node[:8]} has {found}, and this process has {installed()}. "
                "Install the same version on every node, or list it in the job's runtime environment."
            )
