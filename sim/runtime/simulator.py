"""A simulated slice that a script can hold."""

from os import PathLike
from pathlib import Path
from typing import Self, Unpack

from tpusim.devices.hardware.slices import Slice
from tpusim.report.report import Report
from tpusim.runtime.engines import Engine, open_engine
from tpusim.runtime.harness import Harness
from tpusim.runtime.script_run import current_run
from tpusim.runtime.simulation import Simulation
from tpusim.support.settings import Choices, Settings, refuse_unknown_keywords


class Simulator:
    """A TPU slice with its hosts. Variables, feeds and the clock last until it is closed.

    A choice that is left out comes from the command line under `tpusim run`, and is otherwise its default.
    """

    def __init__(
        self, tpu: str | None = None, *, record: str | PathLike[str] | None = None, **choices: Unpack[Choices]
    ) -> None:
        refuse_unknown_keywords(choices, Choices)
        run = current_run()
        flags, harness = (run.defaults, run.harness) if run else (Settings(), Harness())
        path = None if record is None else Path(record)
        self._simulation = Simulation(flags, flags.override(tpu=tpu, **choices), harness, path, self._open)
        self.slice = self._simulation.slice
        if run:
            run.add(self._simulation, self)

    def _open(self, settings: Settings, tpu: Slice, harness: Harness) -> Engine:
        return open_engine(settings, tpu, harness)

    def report(self) -> Report:
        """All that has happened so far. It works after closing too."""
        return self._simulation.report()

    def close(self) -> None:
        self._simulation.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
