"""A simulated slice that a script can hold."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, replace
from itertools import count
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, Unpack

from tpusim.channels.faults import Finding
from tpusim.devices.faults import InputError
from tpusim.devices.hardware.slices import Slice, find_slice
from tpusim.devices.hlo.types import Array
from tpusim.engines import Engine, Result, open_engine
from tpusim.folders import without_folders
from tpusim.graph.ir import Graph, Ref
from tpusim.harness import Harness
from tpusim.progress import showing_progress
from tpusim.recordings.container import RecordingWriter
from tpusim.report import Report
from tpusim.session import Session, Status
from tpusim.settings import Choices, Settings, refuse_unknown_keywords


@dataclass(frozen=True, eq=False)
class _Script:
    defaults: Settings
    harness: Harness
    simulators: list["Simulator"]


_SCRIPT: ContextVar[_Script | None] = ContextVar("script", default=None)
_RUNNING: list[_Script] = []  # A thread that a script starts has no context, and belongs to the latest.


class Simulator:
    """A TPU slice with its hosts. Variables, feeds and the clock last until it is closed.

    A choice that is left out comes from the command line under `tpusim run`, and is otherwise its default.
    """

    def __init__(
        self, tpu: str | None = None, *, record: str | PathLike[str] | None = None, **choices: Unpack[Choices]
    ) -> None:
        refuse_unknown_keywords(choices, Choices)
        script = _SCRIPT.get() or (_RUNNING[-1] if _RUNNING else _Script(Settings(), Harness(), []))
        settings, harness = script.defaults.override(tpu=tpu, **choices), script.harness
        self._ignored_flags = tuple(_ignored_flags(script.defaults, settings))
        self._folder, self._framework = settings.folder, ""
        if harness.estimator:  # Nothing is computed, so there is nothing to spread over actors or to record.
            settings, record = settings.override(engine="local", executor="numpy"), None
        self.slice = find_slice(settings.tpu)
        self._writer: RecordingWriter | None = None
        if record is not None:
            self._writer = RecordingWriter(Path(record))
            harness = replace(harness, tape=self._writer)
        self._engine: Engine | Report = self._open(settings, self.slice, harness)  # The last report, once closed.
        self._programs: weakref.WeakKeyDictionary[Graph, int] = weakref.WeakKeyDictionary()
        self._releases: deque[tuple[Callable[..., None], object]] = deque()  # Finalisers may append at any time.
        self._numbers = count()
        self._claimed_names: Counter[str] = Counter()  # Of traced steps and variables.
        script.simulators.append(self)

    def _open(self, settings: Settings, tpu: Slice, harness: Harness) -> Engine:
        return open_engine(settings, tpu, harness)

    def _call(self, job: Callable[..., Result], *args: Any) -> Result:
        if isinstance(self._engine, Report):
            raise InputError("The simulator is closed. Use it inside its `with` block.")
        return self._engine.call(job, *args)

    def _run_graph(
        self,
        graph: Graph,
        feeds: Mapping[str, Array],
        fetches: Sequence[Ref],
        targets: Sequence[str] = (),
        *,
        callbacks: Mapping[bytes, Callable[..., Any]] = MappingProxyType({}),
    ) -> list[Array]:
        """One step of a graph."""
        from tpusim.frontends.graphs import conform_feeds, load_program, step_program

        conformed = conform_feeds(graph, feeds)
        while self._releases:
            self._call(*self._releases.popleft())
        if graph not in self._programs:
            number = next(self._numbers)
            # A copy, so that a session in this process does not keep the script's own alive.
            self._call(load_program, number, copy(graph), dict(callbacks))
            self._programs[graph] = number
            self._release_with(graph, _forget_program, number)
        return self._call(step_program, self._programs[graph], conformed, fetches, targets)

    def _release_with(self, owner: object, job: Callable[[Session, Any], None], key: object) -> None:
        """Once the script has dropped the owner, run the job before the next step."""
        weakref.finalize(owner, self._releases.append, (job, key)).atexit = False

    def report(self) -> Report:
        """All that has happened so far. It works after closing too."""
        if isinstance(self._engine, Report):
            return self._engine
        report = self._engine.report()
        return without_folders(replace(report, findings=(*report.findings, *self._ignored_flags)), self._folder)

    def close(self) -> None:
        if not isinstance(engine := self._engine, Report):
            try:
                self._engine = self.report()
                if self._writer:
                    self._writer.finish(self._engine)
            finally:
                engine.close()
                if self._writer:
                    self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _ignored_flags(flags: Settings, own: Settings) -> Iterator[Finding]:
    for name in sorted(flags.flags):
        given, chosen = getattr(flags, name), getattr(own, name)
        if given != chosen and not (name == "tpu" and find_slice(given).name == find_slice(chosen).name):
            flag = "--fault" if name == "faults" else f"--{name.replace('_', '-')}"
            yield Finding(
                "flag_ignored",
                f"{flag} {given} had no effect on a simulator for which the script itself chooses {chosen}.\n"
                f"  fix: leave `{name}` out where the script makes the simulator.",
            )


def _forget_program(session: Session, number: int) -> None:
    del session.programs[number]


@contextmanager
def collecting_simulators(
    defaults: Settings, harness: Harness, simulators: list[Simulator], *, show_progress: bool = False
) -> Iterator[None]:
    """Simulators made in this block take the defaults, join the list, and are closed at its end."""

    def status() -> Status | None:
        engine = simulators[-1]._engine if simulators else None
        return None if engine is None or isinstance(engine, Report) else engine.status()

    def close_all() -> None:
        for simulator in simulators:
            simulator.close()

    with ExitStack() as stack:
        script = _Script(defaults, harness, simulators)
        stack.callback(_SCRIPT.reset, _SCRIPT.set(script))
        _RUNNING.append(script)
        stack.callback(_RUNNING.remove, script)
        stack.callback(close_all)
        if show_progress:
            stack.enter_context(showing_progress(status))
        yield
