"""A track's records as values, checked as they are read."""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tpusim.channels.keys import Channel, Direction
from tpusim.devices.faults import InputError
from tpusim.devices.hardware.chips import Chip, builtin_chip, chip_names, custom_chip
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.types import Array
from tpusim.devices.injection import parse_injection
from tpusim.devices.observations import RESULTS
from tpusim.recordings.container import Recording
from tpusim.recordings.samples import CHECK_BYTES, SUMMARY_BYTES, Sample, decode_array, decode_type
from tpusim.settings import Settings

_CHIPS_MAX = 1 << 16


class ResultOf(NamedTuple):
    launch: int  # From 1.
    participant: int
    position: int


class Resident(NamedTuple):
    """A blob that the cores keep."""

    blob: int


@dataclass(frozen=True)
class Assigned:
    core: int
    program: int
    arguments: Sequence[Array | Resident | ResultOf]
    kept: frozenset[int]
    returned: frozenset[int]


@dataclass(frozen=True)
class Launched:
    assignments: Sequence[Assigned]
    scope: int
    place: str
    at: float
    is_sparse: bool = False


@dataclass(frozen=True)
class Sent:
    channel: Channel
    arrays: Sequence[Array]
    place: str
    at: float


@dataclass(frozen=True)
class Seen:
    key: str
    core: int
    place: str
    check: bytes
    samples: Sequence[Sample | None]
    at: float = 0.0


@dataclass(frozen=True)
class Aborted:
    status: str
    raised_by_core: bool


Event: TypeAlias = Launched | Sent | Seen | Aborted


class Track:
    """What one simulator did."""

    def __init__(self, track: Any) -> None:
        records, header = track.records, track.records[0].header
        self._literals, self._times = io.BytesIO(track.literals), list(reversed(track.times))
        self.cost_model: int = header.cost_model
        self.tpu = _slice(header)
        self.executor: str = header.executor  # Not among the settings, which insist that it is installed.
        limit = header.max_iterations if header.HasField("max_iterations") else None
        self.settings = Settings(
            header.tpu, precision=header.precision, seed=header.seed, faults=tuple(header.faults), max_iterations=limit
        )
        for text in self.settings.faults:
            parse_injection(text, self.tpu)
        self.programs: list[Any] = []
        self.blobs: list[Array] = []
        self._names: list[str] = []
        self._scope = self._launches = 0
        self.events = list(self._read(records[1:]))

    def _read(self, records: Sequence[Any]) -> Iterator[Event]:
        for record in records:
            match record.WhichOneof("kind"):
                case "name":
                    self._names.append(record.name)
                case "program":
                    self.programs.append(record.program)
                case "blob":
                    self.blobs.append(decode_array(record.blob))
                case "launch":
                    yield self._launch(record.launch)
                case "put":
                    yield self._put(record.put)
                case "seen":
                    yield self._seen(record.seen)
                case "abort":
                    yield Aborted(record.abort.status, record.abort.raised_by_core)

    def _launch(self, launch: Any) -> Launched:
        self._launches += 1
        self._scope += launch.scope_step
        assignments = [
            Assigned(
                self.tpu.devices[each.core].id,
                range(len(self.programs))[each.program],
                list(map(self._argument, each.arguments)),
                frozenset(each.kept),
                frozenset(each.returned),
            )
            for each in launch.assignments
        ]
        return Launched(assignments, self._scope, self._names[launch.place], self._times.pop(), launch.is_sparse)

    def _put(self, put: Any) -> Sent:
        self._scope += put.scope_step
        channel = Channel(self._names[put.key], self.tpu.devices[put.core].id, Direction.TO_CORE)
        channel = channel if channel.is_feed else channel._replace(scope=self._scope)
        return Sent(channel, list(map(self._array, put.values)), self._names[put.place], self._times.pop())

    def _seen(self, seen: Any) -> Seen:
        key, check = self._names[seen.key], self._take(CHECK_BYTES)
        samples = [self._sample(sample) if sample.HasField("type") else None for sample in seen.samples]
        return Seen(
            key, seen.core, self._names[seen.place], check, samples, self._times.pop() if key == RESULTS else 0.0
        )

    def _sample(self, sample: Any) -> Sample:
        if sample.whole:
            return Sample.of(self._literal(sample.type))
        return Sample(decode_type(sample.type), None, self._take(SUMMARY_BYTES))

    def _literal(self, declared: Any) -> Array:
        type_ = decode_type(declared)
        return np.frombuffer(self._take(type_.nbytes), type_.dtype).reshape(type_.shape)

    def _take(self, size: int) -> bytes:
        if len(data := self._literals.read(size)) < size:
            raise ValueError("too few literals")
        return data

    def _argument(self, value: Any) -> Array | Resident | ResultOf:
        if value.HasField("result"):
            return ResultOf(self._launches - value.result.launches_ago, value.result.participant, value.result.index)
        return Resident(range(len(self.blobs))[value.blob]) if value.stays else self._array(value)

    def _array(self, value: Any) -> Array:
        return self._literal(value.small) if value.HasField("small") else self.blobs[value.blob]


def read_tracks(recording: Recording) -> list[Track]:
    try:
        return [Track(track) for track in recording.tracks]
    except InputError as error:
        raise recording.unusable(str(error)) from None
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError):
        raise recording.unusable("its records do not fit together") from None


def _slice(header: Any) -> Slice:
    """With the recorded constants, as far as today's model still has them."""
    known = {field.name for field in fields(Chip)}
    constants = {name: value for name, value in json.loads(header.chip_constants).items() if name in known}
    base = builtin_chip(header.chip if header.chip in chip_names() else chip_names()[0])
    x, y, z = header.grid
    if not 0 < x * y * z <= _CHIPS_MAX:
        raise ValueError("no such slice")
    return Slice(header.tpu, custom_chip(header.chip, base, constants, "recorded"), (x, y, z))
