"""What can be seen of a run from the host, in a form that no engine, planner or scheduler changes."""

import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import xxhash

from tpusim.channels.messages import Message
from tpusim.devices.hlo.types import Array
from tpusim.devices.machine.mirrors import Mirror
from tpusim.devices.machine.work import Submission

RESULTS = "results"  # Stands in for the key where a core finishes a program.


class Observation(NamedTuple):
    """A message in either direction, or the end of a core's program. Each key and core has a stream of them."""

    key: str
    core: int
    digest: bytes
    seconds: float
    arrays: Sequence[Array | None]  # None for a result that stays on the core.
    place: str


class Abort(NamedTuple):
    """What a fault ended."""

    status: str
    raised_by_core: bool
    launches: Sequence[int]  # By number.
    emptied_cores: Sequence[int]  # They lost their queued messages.


class Observer(Protocol):
    def launched(self, submission: Submission) -> None: ...

    def host_sent(self, message: Message, at: float, observation: Observation) -> None: ...

    def core_sent(self, observation: Observation) -> None: ...

    def core_finished(self, results: Sequence[Mirror], observation: Observation) -> None: ...

    def aborted(self, abort: Abort) -> None: ...

    def waited(self) -> None:
        """A host has what it waited for."""


class Digests:
    """Each stream is hashed by itself, so the order of events between streams leaves the digests alone."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, int], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        self._times: dict[tuple[str, int], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def add(self, observation: Observation) -> None:
        stream = observation.key, observation.core
        self._values[stream].update(observation.digest)
        self._times[stream].update(struct.pack("<d", observation.seconds))

    @property
    def of_values(self) -> str:
        return _combined(self._values)

    @property
    def of_times(self) -> str:
        return _combined(self._times)


def _combined(streams: Mapping[tuple[str, int], xxhash.xxh3_128]) -> str:
    parts = (f"{key} {core}".encode() + streams[key, core].digest() for key, core in sorted(streams))
    return xxhash.xxh3_128_hexdigest(b"".join(parts))
