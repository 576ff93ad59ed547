"""What watches or steers a simulation from outside."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from tpusim.devices.hardware.slices import Slice
from tpusim.devices.protocol import Cores
from tpusim.devices.scheduler import Scheduler
from tpusim.settings import Settings

if TYPE_CHECKING:
    from tpusim.estimating.scripts import ScriptEstimator
    from tpusim.recordings.recorder import Recorder

Track: TypeAlias = Callable[[bytes, bool], None]  # Takes serialized records, and whether they are worth compressing.


class Tape(Protocol):
    """Where recordings go. Each simulator of a script has a track."""

    def open_track(self) -> Track: ...


@dataclass(frozen=True)
class Harness:
    run_tape: Tape | None = None  # For all the simulators of a run.
    tape: Tape | None = None  # For one that was asked to record itself.
    observer: "Recorder | None" = None  # Of one session.
    make_scheduler: Callable[[], Scheduler] = Scheduler
    on_result: Callable[[Any, Any], None] | None = None  # Told the session, and what each of its steps gave.
    estimator: "ScriptEstimator | None" = None  # Its cores price launches, and compute nothing.

    @property
    def is_recorded(self) -> bool:
        return bool(self.run_tape or self.tape)

    def open_track(self) -> Track:
        tracks = [tape.open_track() for tape in (self.run_tape, self.tape) if tape]

        def write(data: bytes, compress: bool) -> None:
            for track in tracks:
                track(data, compress)

        return write

    def for_session(self, settings: Settings, tpu: Slice, cores: Cores) -> "Harness":
        if not self.is_recorded:
            return self
        from tpusim.recordings.recorder import Recorder

        return replace(self, observer=Recorder(self.open_track(), settings, tpu, cores))
