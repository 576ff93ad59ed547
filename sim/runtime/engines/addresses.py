"""Finding a cluster's head, without Ray."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from tpusim.channels.faults import InputError
from tpusim.devices.actors.liveness import Address, greet

FORM = "Give the HOST:PORT that `ray start --head` prints, or `auto` on one of the cluster's machines."
EMBEDDED_FOLDER = "/tmp/tpusim-"  # Socket paths are limited to about 100 bytes, which the user's TMPDIR may use up.
_ANSWER_SECONDS = 10


class Raylet(NamedTuple):
    head: str
    environment: Mapping[str, str]  # Empty if another user started it.


def local_raylets() -> list[Raylet]:
    """Newest first. Those of embedded instances are nobody else's to use."""
    raylets = []
    for process in psutil.process_iter(["name"]):
        if process.info["name"] == "raylet":
            with suppress(psutil.NoSuchProcess):
                raylets.append(process.as_dict(["create_time", "cmdline", "environ"], ad_value={}))
    raylets.sort(key=lambda each: -each["create_time"])
    return [
        Raylet(word.partition("=")[2], each["environ"])
        for each in raylets
        for word in each["cmdline"]
        if word.startswith("--gcs-address=") and EMBEDDED_FOLDER not in " ".join(each["cmdline"])
    ]


def find_head(address: str) -> str:
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "auto":
        return address
    if raylets := local_raylets():
        return raylets[0].head
    raise InputError(f"No Ray cluster was found on this machine. {FORM}")


def split_address(address: str) -> Address:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise InputError(f"'{address}' is not the address of a Ray cluster's head. {FORM}")


def is_loopback(address: str) -> bool:
    host, _ = split_address(address)
    return host in ("localhost", "::1") or host.startswith("127.")


def knock(address: str) -> None:
    """Ray itself would keep trying a dead or frozen head for minutes."""
    try:
        with socket.create_connection(split_address(address), _ANSWER_SECONDS) as connection:
            greet(connection)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Nothing answers at {address}: {error}. {FORM}") from None
