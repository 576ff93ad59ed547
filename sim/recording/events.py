"""A track's records as values, checked as they are read."""

import io
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import count
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from tpusim.channels.faults import InputError
from tpusim.channels.keys import Channel, Direction
from tpusim.devices.core.protocol import Stream
from tpusim.devices.hardware.chips import Chip, builtin_chip, chip_names, custom_chip
from tpusim.devices.hardware.processes import owners_of
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.participants import Grid
from tpusim.devices.hlo.sketches import check_length
from tpusim.devices.hlo.types import Array
from tpusim.devices.machine.injection import parse_injection
from tpusim.devices.machine.observations import RESULTS
from tpusim.recording.reading import Recording, StoredTrack
from tpusim.recording.samples import CHECK_BYTES, SUMMARY_BYTES, Sample, decode_array, decode_type
from tpusim.recording.sampling import REPEATABLE_MAX
from tpusim.recording.survey import Survey
from tpusim.support.settings import Settings

_CHIPS_MAX = 1 << 16


class ResultOf(NamedTuple):
    launch: int  # From 1.
    participant: int
    position: int


@dataclass(frozen=True, eq=False)
class Resident:
    """A blob that the cores keep."""

    array: Array


@dataclass(frozen=True, eq=False)
class StoredProgram:
    module: bytes
    grid: Grid
    lockstep: bool
    uses_xla: bool


@dataclass(frozen=True)
class Assigned:
    core: int
    program: StoredProgram
    arguments: Sequence[Array | Resident | ResultOf]
    kept: frozenset[int]
    returned: frozenset[int]


@dataclass(frozen=True)
class Launched:
    assignments: Sequence[Assigned]
    scope: int
    place: str
    at: float
    stream: Stream
    cores: tuple[int, ...]
    last_uses: Sequence[StoredProgram | Resident | ResultOf]  # What no later event takes.
    awaited_upload: tuple[float, int] | None


@dataclass(frozen=True)
class Sent:
    channel: Channel
    arrays: Sequence[Array]
    place: str
    at: float


@dataclass(frozen=True)
class Dequeued:
    core: int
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
    launches: frozenset[int] | None  # By number. None stands for all.
    emptied_cores: Sequence[int]


Event: TypeAlias = Launched | Sent | Dequeued | Seen | Aborted


class Track:
    """What one simulator did."""

    def __init__(self, recording: Recording, stored: StoredTrack) -> None:
        header, self._recording, self._stored = stored.header, recording, stored
        self.survey = stored.survey
        self.cost_model: int = header.cost_model
        self.tunes_convolutions = recording.format > 1
        self.executor: str = header.executor  # Not among the settings, which insist that it is installed.
        limit = header.max_iterations if header.HasField("max_iterations") else None
        choices = {"precision": header.precision, "seed": header.seed, "faults": tuple(header.faults)}
        choices["queue_depth"] = header.queue_depth or sys.maxsize
        with recording.decoding():
            try:
                self.tpu = _slice(header)
                self.owners = owners_of(self.tpu, header.processes or 1)
                self.settings = Settings(header.tpu, max_iterations=limit, **choices)
                for text in self.settings.faults:
                    parse_injection(text, self.tpu)
            except InputError as error:
                raise recording.unusable(str(error)) from None

    def events(self) -> Iterator[Event]:
        """Read from the file as they are asked for."""
        decoder = _Decoder(self.tpu, self.survey)
        with self._recording.decoding():
            for chunk in self._recording.chunks(self._stored):
                yield from decoder.read(chunk)


class _Decoder:
    """It holds a blob or a program up to its last use."""

    def __init__(self, tpu: Slice, survey: Survey) -> None:
        self._tpu, self._survey = tpu, survey
        self._programs: dict[int, StoredProgram] = {}
        self._blobs: dict[int, Resident] = {}
        self._program_numbers, self._blob_numbers = count(), count()
        self._names: list[str] = []
        self._repeatable: list[Sample] = []
        self._scope = self._launches = self._use = 0

    def read(self, chunk: Any) -> Iterator[Event]:
        self._literals, self._times = io.BytesIO(chunk.literals), list(reversed(chunk.times))
        for record in chunk.records:
            match record.WhichOneof("kind"):
                case "seen":
                    yield self._seen(record.seen)
                case "put":
                    yield self._put(record.put)
                case "dequeue":
                    yield Dequeued(self._tpu.devices[record.dequeue.core].id, self._times.pop())
                case "launch":
                    yield self._launch(record.launch)
                case "abort":
                    yield self._abort(record.abort)
                case "name":
                    self._names.append(record.name)
                case "program":
                    each = record.program
                    program = StoredProgram(
                        each.module, Grid(each.replicas, each.partitions), each.lockstep, each.uses_xla
                    )
                    self._programs[next(self._program_numbers)] = program
                case "blob":
                    self._blobs[next(self._blob_numbers)] = Resident(decode_array(record.blob))

    def _launch(self, launch: Any) -> Launched:
        self._launches += 1
        self._use += 1
        self._scope += launch.scope_step
        self._repeatable = []
        assignments = [
            Assigned(
                self._tpu.devices[each.core].id,
                self._programs[each.program],
                list(map(self._argument, each.arguments)),
                frozenset(each.kept),
                frozenset(each.returned),
            )
            for each in launch.assignments
        ]
        survey, last_uses = self._survey, list[StoredProgram | Resident | ResultOf]()
        for stored, each in zip(launch.assignments, assignments, strict=True):
            if survey.last_program_uses[stored.program] == self._use:
                last_uses.append(self._programs.pop(stored.program, each.program))
            for value, argument in zip(stored.arguments, each.arguments, strict=True):
                is_result = isinstance(argument, ResultOf) and survey.last_result_use(*argument) == self._use
                if is_result or (value.stays and survey.last_resident_uses[value.blob] == self._use):
                    last_uses.append(cast(Resident | ResultOf, argument))
            self._drop_blobs(stored.arguments)
        place = self._names[launch.place]
        cores = tuple(self._tpu.devices[core].id for core in launch.cores)
        awaited = (self._times.pop(), launch.awaited_bytes) if launch.HasField("awaited_bytes") else None
        at, stream = self._times.pop(), Stream(launch.stream)
        return Launched(assignments, self._scope, place, at, stream, cores, last_uses, awaited)

    def _abort(self, abort: Any) -> Aborted:
        if not abort.HasField("extent"):
            return Aborted(abort.status, abort.raised_by_core, None, range(self._tpu.num_devices))
        launches = frozenset(self._launches - ago for ago in abort.extent.launches_ago)
        cores = [self._tpu.devices[core].id for core in abort.extent.emptied_cores]
        return Aborted(abort.status, abort.raised_by_core, launches, cores)

    def _put(self, put: Any) -> Sent:
        self._use += 1
        self._scope += put.scope_step
        channel = Channel(self._names[put.key], self._tpu.devices[put.core].id, Direction.TO_CORE)
        channel = channel if channel.is_feed else channel._replace(scope=self._scope)
        arrays = list(map(self._array, put.values))
        self._drop_blobs(put.values)
        return Sent(channel, arrays, self._names[put.place], self._times.pop())

    def _drop_blobs(self, values: Any) -> None:
        for value in values:
            if value.HasField("blob") and self._survey.last_blob_uses[value.blob] == self._use:
                self._blobs.pop(value.blob, None)

    def _seen(self, seen: Any) -> Seen:
        key, check = self._names[seen.key], self._take(CHECK_BYTES)
        samples = list(map(self._sample, seen.samples))
        return Seen(
            key, seen.core, self._names[seen.place], check, samples, self._times.pop() if key == RESULTS else 0.0
        )

    def _sample(self, stored: Any) -> Sample | None:
        if not stored.HasField("type"):
            return self._repeatable[-stored.repeats] if stored.repeats else None
        if stored.whole:
            sample = Sample.of(self._literal(stored.type))
        elif stored.sketch_bytes:
            sample = Sample(decode_type(stored.type), sketch=self._take(stored.sketch_bytes))
            check_length(sample.sketch, sample.type)
        else:
            sample = Sample(decode_type(stored.type), summary=self._take(SUMMARY_BYTES))
        if len(self._repeatable) == REPEATABLE_MAX:
            self._repeatable = []
        self._repeatable.append(sample)
        return sample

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
        return self._blobs[value.blob] if value.stays else self._array(value)

    def _array(self, value: Any) -> Array:
        return self._literal(value.small) if value.HasField("small") else self._blobs[value.blob].array


def read_tracks(recording: Recording) -> list[Track]:
    return [Track(recording, stored) for stored in recording.tracks]


def _slice(header: Any) -> Slice:
    """With the recorded constants, as far as today's model still has them."""
    known = {field.name for field in fields(Chip)}
    constants = {name: value for name, value in json.loads(header.chip_constants).items() if name in known}
    base = builtin_chip(header.chip if header.chip in chip_names() else chip_names()[0])
    (x, y, z), count = header.grid, header.slices or 1
    if not 0 < x * y * z * count <= _CHIPS_MAX:
        raise ValueError("no such slice")
    return Slice(header.tpu, custom_chip(header.chip, base, constants, "recorded"), (x, y, z), count, header.twisted)
