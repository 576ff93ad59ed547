"""Joining a Ray cluster that somebody else started. It may run any release, so this takes public names only."""

import logging
import os
import socket
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from importlib import import_module
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import AuthenticationError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tpusim.channels.faults import InputError
from tpusim.devices.actors.environment import environment_of
from tpusim.devices.actors.liveness import Daemon
from tpusim.devices.actors.placement import raylet_address
from tpusim.runtime.engines.addresses import FORM, find_head, knock, local_raylets, split_address
from tpusim.runtime.engines.ray_settings import for_joining
from tpusim.runtime.engines.sentry import Sentry, Vital

_RESTART_HEAD = "start the head again with `ray start --head`, have the other nodes join it, and run again."


def join(address: str, sentry: Sentry, cleanup: ExitStack) -> None:
    """`cleanup` is for after the connection has ended."""
    address = find_head(address)
    knock(address)
    if not local_raylets():
        raise InputError(
            f"No Ray node runs on this machine, so it cannot be host 0. Add it to the cluster with "
            f"`ray start --address {address}`, or send the run there with `ray job submit`."
        )
    if (mode := os.environ.get("RAY_AUTH_MODE", "")).lower() not in ("", "token", "disabled"):
        raise InputError(f"RAY_AUTH_MODE is '{mode}'. Set it to `token` or `disabled`, as the cluster has it.")
    watch_head(address, sentry, cleanup)
    with environment_of(for_joining(address)):
        try:
            sentry.wait_for(lambda: ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR))
        except (AuthenticationError, ConnectionError, RuntimeError) as error:
            raise InputError(_explain_failure(address, error.__cause__ or error)) from None


def _explain_failure(address: str, cause: BaseException) -> str:
    # Older releases only quote that error in another.
    if not isinstance(cause, AuthenticationError) and AuthenticationError.__name__ not in str(cause):
        reason = " ".join(str(cause).partition("Traceback")[0].split())
        return f"Cannot join a Ray cluster at {address}: {reason.rstrip('.')}. {FORM}"
    wants_token = "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head."
    is_off = "authentication off, so anyone who reaches it can run code on it. Set RAY_AUTH_MODE=disabled to join it."
    # Ray refuses alike whichever side wants a token, but the cluster's node on this machine shows which.
    port = split_address(address)[1]
    nodes = [each.environment for each in local_raylets() if each.environment and split_address(each.head)[1] == port]
    if _has_authentication_off(os.environ) or (nodes and not _has_authentication_off(nodes[0])):
        return f"The Ray cluster at {address} wants its token. {wants_token}"
    if nodes:
        return f"The Ray cluster at {address} has {is_off}"
    return f"The Ray cluster at {address} and this process share no token. {wants_token} Or else it has {is_off}"


def _has_authentication_off(environment: Mapping[str, str]) -> bool:
    return environment.get("RAY_AUTH_MODE", "").lower() == "disabled"


def watch_head(address: str, sentry: Sentry, cleanup: ExitStack) -> None:
    head = cleanup.enter_context(closing(Daemon(split_address(address))))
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
