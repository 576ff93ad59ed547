"""Comparing two recordings, without running anything."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tpusim.channels.findings import Finding
from tpusim.channels.keys import transfer_key
from tpusim.devices.hlo.hashing import hash_arrays
from tpusim.devices.hlo.types import Array
from tpusim.recording.events import Launched, Resident, ResultOf, Seen, Sent, Track, read_tracks
from tpusim.recording.reading import Recording, open_recording
from tpusim.recording.samples import Sample
from tpusim.recording.survey import INPUTS
from tpusim.report.folders import shown_path
from tpusim.report.report import Report, with_fault
from tpusim.verbs.replay.comparison import Comparison, Diverged

_OTHER_MODEL = Finding(
    "other_cost_model",
    "The two ran under different cost models. That changes values only where they depend on the order of host "
    "events, which `tpusim explore --tolerance 0` shows.",
)


def diff_files(first: Path, second: Path, tolerance: float) -> Report:
    names = [shown_path(path, Path.cwd()) for path in (first, second)]
    if names[0] == names[1] and first != second:
        names = [f"the first {names[0]}", "the second"]
    with open_recording(first) as old, open_recording(second) as new:
        return diff_recordings(old, new, tolerance, *names)


def diff_recordings(first: Recording, second: Recording, tolerance: float, old_name: str, new_name: str) -> Report:
    """Values are compared stream by stream, in the first one's order. Times are not compared."""
    has_sketches = first.has_sketches and second.has_sketches
    comparison = Comparison(old_name, new_name, tolerance, (first.software, second.software), has_sketches)
    old, new = read_tracks(first), read_tracks(second)
    report = Report(tpu=first.tpu, engine="local")
    try:
        if len(old) != len(new):
            raise comparison.overall("the number of simulators", str(len(old)), str(len(new)))
        renamed = [_compare(*pair, comparison) for pair in zip(old, new, strict=True)]
        if first.status != second.status:
            raise comparison.overall("in the run's status", first.status, second.status)
        if first.verdict and second.verdict and not any(renamed):  # A digest covers the keys.
            comparison.check_digests(str(first.verdict["digest"]), str(second.verdict["digest"]))
    except Diverged as diverged:
        is_other_model = any(a.cost_model != b.cost_model for a, b in zip(old, new, strict=False))
        return with_fault(replace(report, findings=(_OTHER_MODEL,) if is_other_model else ()), diverged)
    if not (report := comparison.conclude(report)).ok:
        return report
    agreement = f"to within {tolerance:g}" if tolerance else "bit for bit"
    return replace(report, findings=(Finding("same", f"{old_name} and {new_name} agree {agreement}."),))


def _compare(old: Track, new: Track, comparison: Comparison) -> bool:
    """Whether any channel has another key in the new one. Only events that it has in another order are held."""
    old_keys = _renamed_keys(old, new)
    wanted = old.survey.counts.copy()
    coming = Counter({(old_keys.get(key, key), core): count for (key, core), count in new.survey.counts.items()})
    held: dict[tuple[str, int], deque[Seen]] = defaultdict(deque)
    extra: list[tuple[int, Seen]] = []  # The first that the old one lacks.
    events = _values(new)

    def read_on() -> None:
        step, event = next(events)
        stream = old_keys.get(event.key, event.key), event.core
        coming[stream] -= 1
        wanted[stream] -= 1
        if wanted[stream] >= 0:
            held[stream].append(event)
        elif not extra:
            extra.append((step, event))

    for step, event in _values(old):
        stream = event.key, event.core
        while not held[stream] and coming[stream] > 0:
            read_on()
        if not held[stream]:
            raise comparison.missing(event, step)
        comparison.check(event, held[stream].popleft(), step)
    if not extra and coming.total():
        read_on()
    if extra:
        raise comparison.unexpected(extra[0][1], extra[0][0])
    return bool(old_keys)


def _renamed_keys(old: Track, new: Track) -> dict[str, str]:
    """Old keys by new ones. A key holds its function's name, and numbers that an edit can shift.

    Keys that only one side has are paired in order of first use, among those of one direction and tensor.
    """
    before, after = (dict.fromkeys(key for key, _ in each.survey.counts) for each in (old, new))
    gone: dict[str, deque[str]] = defaultdict(deque)
    for key in before:
        if key not in after and (suffix := key.removeprefix(transfer_key(key))):
            gone[suffix].append(key)
    candidates = ((key, gone[key.removeprefix(transfer_key(key))]) for key in after if key not in before)
    return {key: others.popleft() for key, others in candidates if others}


def _values(track: Track) -> Iterator[tuple[int, Seen]]:
    """All that crossed between host and cores, in either direction, with its step."""
    step = 0
    for event in track.events():
        if isinstance(event, Launched):
            step += 1
            for each in event.assignments:
                given = [a.array if isinstance(a, Resident) else a for a in each.arguments]
                arrays = [None if isinstance(a, ResultOf) else a for a in given]
                yield step, _whole(INPUTS, each.core, event.place, arrays)
        elif isinstance(event, Sent):
            yield step, _whole(event.channel.key, event.channel.core, event.place, event.arrays)
        elif isinstance(event, Seen):
            yield step, event


def _whole(key: str, core: int, place: str, arrays: Sequence[Array | None]) -> Seen:
    check = hash_arrays([array for array in arrays if array is not None])
    return Seen(key, core, place, check, [None if array is None else Sample.of(array) for array in arrays])
