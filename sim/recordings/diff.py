"""Comparing two recordings, without running anything."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tpusim.channels.faults import Finding
from tpusim.channels.keys import transfer_key
from tpusim.devices.hashing import hash_arrays
from tpusim.devices.hlo.types import Array
from tpusim.recordings.comparison import INPUTS, Comparison, Diverged
from tpusim.recordings.container import Recording
from tpusim.recordings.events import Launched, Resident, ResultOf, Seen, Sent, Track, read_tracks
from tpusim.recordings.samples import Sample
from tpusim.report import Report, with_fault

_OTHER_MODEL = Finding(
    "other_cost_model",
    "The two ran under different cost models. That changes values only where they depend on the order of host "
    "events, which `tpusim explore --tolerance 0` shows.",
)


def diff_recordings(first: Recording, second: Recording, tolerance: float) -> Report:
    """Values are compared stream by stream, in the first one's order. Times are not compared."""
    comparison = Comparison(first.name, second.name, tolerance, (first.software, second.software))
    old, new = read_tracks(first), read_tracks(second)
    report = Report(tpu=first.tpu, engine="local")
    try:
        if len(old) != len(new):
            raise comparison.overall("the number of simulators", str(len(old)), str(len(new)))
        renamed = [_compare(*pair, comparison) for pair in zip(old, new, strict=True)]
        for name in ("status",) if tolerance or any(renamed) else ("status", "digest"):  # A digest covers the keys.
            before, after = (each.verdict[name] if each.verdict else "none: it was stopped" for each in (first, second))
            if before != after:
                raise comparison.overall(f"in the run's {name}", before, after)
    except Diverged as diverged:
        is_other_model = any(a.cost_model != b.cost_model for a, b in zip(old, new, strict=False))
        return with_fault(replace(report, findings=(_OTHER_MODEL,) if is_other_model else ()), diverged)
    agreement = f"to within {tolerance:g}" if tolerance else "bit for bit"
    same = Finding("same", f"{first.name} and {second.name} agree {agreement}.")
    return replace(report, findings=(same, *comparison.notes()))


def _compare(old: Track, new: Track, comparison: Comparison) -> bool:
    """Whether any channel has another key in the new one."""
    old_keys = _renamed_keys(old, new)
    streams: dict[tuple[str, int], deque[tuple[int, Seen]]] = defaultdict(deque)
    for step, event in _values(new):
        streams[old_keys.get(event.key, event.key), event.core].append((step, event))
    for step, event in _values(old):
        if not (stream := streams[event.key, event.core]):
            raise comparison.missing(event, step)
        comparison.check(event, stream.popleft()[1], step)
    if extra := [stream[0] for stream in streams.values() if stream]:
        step, event = min(extra, key=lambda each: each[0])
        raise comparison.unexpected(event, step)
    return bool(old_keys)


def _renamed_keys(old: Track, new: Track) -> dict[str, str]:
    """Old keys by new ones. A key holds its function's name, and numbers that an edit can shift.

    Keys that only one side has are paired in order of first use, among those of one direction and tensor.
    """
    before, after = (
        dict.fromkeys(
            e.channel.key if isinstance(e, Sent) else e.key for e in each.events if isinstance(e, Sent | Seen)
        )
        for each in (old, new)
    )
    gone: dict[str, deque[str]] = defaultdict(deque)
    for key in before:
        if key not in after and (suffix := key.removeprefix(transfer_key(key))):
            gone[suffix].append(key)
    candidates = ((key, gone[key.removeprefix(transfer_key(key))]) for key in after if key not in before)
    return {key: others.popleft() for key, others in candidates if others}


def _values(track: Track) -> Iterator[tuple[int, Seen]]:
    """All that crossed between host and cores, in either direction, with its step."""
    step = 0
    for event in track.events:
        if isinstance(event, Launched):
            step += 1
            for each in event.assignments:
                given = [track.blobs[a.blob] if isinstance(a, Resident) else a for a in each.arguments]
                yield (
                    step,
                    _whole(INPUTS, each.core, event.place, [None if isinstance(a, ResultOf) else a for a in given]),
                )
        elif isinstance(event, Sent):
            yield step, _whole(event.channel.key, event.channel.core, event.place, event.arrays)
        elif isinstance(event, Seen):
            yield step, event


def _whole(key: str, core: int, place: str, arrays: Sequence[Array | None]) -> Seen:
    check = hash_arrays([array for array in arrays if array is not None])
    return Seen(key, core, place, check, [None if array is None else Sample.of(array) for array in arrays])
