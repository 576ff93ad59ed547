"""How data travels between actors."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import ray

from tpusim.devices.core.collectives import Payload

_INLINE_BYTES_MAX = 1 << 16
_RIDING_BYTES_MAX = 64  # A reference to so little would be larger than the data.

# Ray passes plain bytes several times as fast as it pickles objects.
Envelope: TypeAlias = bytes | tuple[bytes, list[Any], Any]


def seal(contents: Any, references: Any = None) -> Envelope:
    """Large arrays stay out of the pickle, for Ray's object store. So does whatever holds object references."""
    large: list[Any] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes > _INLINE_BYTES_MAX:
            large.append(np.frombuffer(buffer.raw(), np.uint8))
        return not is_large

    data = pickle.dumps(contents, 5, buffer_callback=stays_inside)
    return (data, large, references) if large or references else data


def unseal(envelope: Envelope) -> tuple[Any, Any]:
    """Arrays are copied out of the store, which a weight would pin for the whole run and a result would outlive."""
    if isinstance(envelope, bytes):
        return pickle.loads(envelope), {}
    data, large, references = envelope
    return pickle.loads(data, buffers=[array.copy() for array in large]), references or {}


class Ticket(NamedTuple):
    """It stands for a collective's payload, which waits in the object store until another core's actor fetches it."""

    parcel: Any
    key: int


def stow(payloads: Mapping[int, Payload]) -> dict[int, Ticket]:
    """One object for them all."""
    is_tiny = all(sum(array.nbytes for array in payload) <= _RIDING_BYTES_MAX for payload in payloads.values())
    parcel = seal(payloads) if is_tiny else ray.put(seal(payloads))
    return {key: Ticket(parcel, key) for key in payloads}


def fetch(tickets: Mapping[Any, Ticket]) -> dict[Any, Payload]:
    """Each object is fetched once, and all of them side by side."""
    parcels = dict.fromkeys(ticket.parcel for ticket in tickets.values())
    stored = [parcel for parcel in parcels if isinstance(parcel, ray.ObjectRef)]
    envelopes = dict(zip(stored, ray.get(stored), strict=True)) if stored else {}
    opened = {parcel: unseal(envelopes.get(parcel, parcel))[0] for parcel in parcels}
    return {name: opened[ticket.parcel][ticket.key] for name, ticket in tickets.items()}
