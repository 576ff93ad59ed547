"""The command line's verbs as functions.

A fault of the program is in the report. InputError means that a file or an argument could not be used.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, cast

from tpusim.devices.faults import InputError
from tpusim.devices.hardware.slices import find_slice
from tpusim.devices.injection import parse_injection
from tpusim.estimating.report import Estimate
from tpusim.files import check_writable
from tpusim.harness import Harness
from tpusim.pictures import Pictures
from tpusim.programs import PathLike, ProgramOptions, Purpose, Runnable, listed, load
from tpusim.report import Report
from tpusim.settings import Choices, Settings, refuse_unknown_keywords


class Options(Choices, ProgramOptions, total=False):
    """The keywords of the verbs that take a program."""

    tpu: str


def run(
    program: PathLike,
    *,
    record: PathLike | None = None,
    trace: PathLike | None = None,
    html: PathLike | None = None,
    **options: Unpack[Options],
) -> Report:
    """Run a GraphDef, an HLO module, a script or a bundled scenario.

    `record`, `trace` and `html` are files for a recording, a Perfetto trace and a page.
    """
    pictures = Pictures(trace=trace, html=html)
    runnable = _load(program, options, keeps_timeline=pictures.wanted)
    if record is None:
        return pictures.draw(runnable(Harness()))
    from tpusim.recordings.container import recorded

    return pictures.draw(recorded(Path(record), runnable))


def compile(
    program: PathLike, *, dump: PathLike | None = None, html: PathLike | None = None, **options: Unpack[Options]
) -> Report:
    """Report a program's split between host and cores, its channels and its compile errors.

    `dump` is a folder for each stage. A script is run, since only that shows what it compiles.
    """
    folder = None if dump is None else Path(dump).absolute()
    return Pictures(html=html).draw(_load(program, options, purpose="compile", dump=folder)(Harness()))


def estimate(
    program: PathLike | Callable[..., Any],
    *arguments: Any,
    tpu: str | Sequence[str] = Settings.tpu,
    precision: str = Settings.precision,
    cache: PathLike | None = None,
    max_launches: int = 10_000,
    html: PathLike | None = None,
    **options: Unpack[ProgramOptions],
) -> Estimate:
    """Work out time and memory from shapes alone, for a program, or for a JAX function and its abstract arguments.

    Several slices, in a list or with commas between them, are compared. A script is stopped after `max_launches`.
    """
    from tpusim.estimating.verb import estimate_on_each

    refuse_unknown_keywords(options, ProgramOptions)
    pictures, settings = Pictures(html=html), Settings(executor="numpy").override(precision=precision, cache=cache)
    return pictures.draw(estimate_on_each(program, arguments, listed(tpu), settings, options, max_launches))


def explore(
    program: PathLike,
    *,
    schedules: int = 200,
    tolerance: float = 1e-4,
    record: PathLike | None = None,
    **options: Unpack[Options],
) -> Report:
    """Look for an order of host events that hangs the program or changes its result, in at most `schedules` runs.

    The default tolerance passes over the rounding of a sum taken in another order.
    """
    from tpusim.exploration.search import Explorer

    if schedules < 1 or not tolerance >= 0:
        raise InputError("Exploring takes at least 1 schedule, and a tolerance of 0 or more.")
    if options.get("engine", "local") != "local" or options.get("address") or options.get("cores_per_actor"):
        raise InputError("Exploring needs the local engine. What it records replays on either.")
    if record is not None:
        check_writable(Path(record))
    explorer = Explorer(_load(program, options), schedules, options.get("seed", 0), tolerance)
    return explorer.explore(None if record is None else Path(record))


def replay(
    recording: PathLike,
    *,
    engine: str | None = None,
    address: str | None = None,
    cores_per_actor: int | None = None,
    executor: str | None = None,
    tolerance: float | None = None,
    trace: PathLike | None = None,
    html: PathLike | None = None,
) -> Report:
    """Run a recording's programs again and check them. The status is the recorded run's, or `diverged`."""
    from tpusim.recordings.container import read_recording
    from tpusim.recordings.replayer import replay_recording

    pictures = Pictures(trace=trace, html=html)
    choices = Settings().override(
        engine=engine,
        address=address,
        cores_per_actor=cores_per_actor,
        executor=executor,
        keeps_timeline=pictures.wanted,
    )
    return pictures.draw(replay_recording(read_recording(Path(recording)), choices, executor, tolerance))


def diff(first: PathLike, second: PathLike, *, tolerance: float = 0.0) -> Report:
    """Compare two recordings. The status is `ok` if they agree, and otherwise `diverged`."""
    from tpusim.recordings.container import read_recording
    from tpusim.recordings.diff import diff_recordings

    return diff_recordings(read_recording(Path(first)), read_recording(Path(second)), tolerance)


def _load(program: PathLike, options: Mapping[str, Any], *, purpose: Purpose = "run", **internal: Any) -> Runnable:
    refuse_unknown_keywords(options, Options)
    return load(program, *_split({**options, **internal}), purpose=purpose)


def _split(options: Mapping[str, Any]) -> tuple[Settings, ProgramOptions]:
    own = {name: value for name, value in options.items() if name in ProgramOptions.__annotations__}
    settings = Settings().override(**{name: value for name, value in options.items() if name not in own})
    tpu = find_slice(settings.tpu)
    for text in settings.faults:
        parse_injection(text, tpu)
    return settings, cast(ProgramOptions, own)
