"""Estimating a script: it runs, on cores that price each launch and give back zeros."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tpusim.channels.findings import Finding
from tpusim.channels.keys import OUTFEED, Channel, Direction
from tpusim.channels.messages import Message
from tpusim.devices.compiler.executable import Executable
from tpusim.devices.core.clock import CoreClock
from tpusim.devices.core.core import CoreOptions
from tpusim.devices.core.protocol import Advancing, Cores, Finished, Order, Process, Progress, Start
from tpusim.devices.cost.estimate import Prices
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.blank import blank
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.report.estimate import Estimate
from tpusim.report.report import Report
from tpusim.runtime.engines.local import LocalCores
from tpusim.runtime.harness import Harness
from tpusim.support.settings import Settings
from tpusim.tf.graph.ir import Graph
from tpusim.verbs.estimate.accounts import explained
from tpusim.verbs.estimate.exchanges import answer_seconds, without_exchanges
from tpusim.verbs.estimate.priced import Assumed, Launches, Priced

_ZEROS = Finding(
    "values_are_zeros",
    "The cores computed nothing: every result that the script saw was zero, and no host callback ran. What it printed "
    "of them means nothing, and where it chose by them, the estimate is of the path that zeros take.",
    remedy="count steps in Python, and use `tpusim run` for values.",
)


class ScriptEstimator:
    """Stands in for the cores of every simulator that one run of a script makes."""

    def __init__(self, max_launches: int) -> None:
        self.launches = Launches()
        self.assumed = Assumed()
        self.graphs: list[Graph] = []
        self._launches_left = self._max_launches = max_launches

    def open_cores(self, settings: Settings, tpu: Slice) -> AbstractContextManager[Cores]:
        return closing(_PricingCores(tpu, self))

    def count_launch(self) -> None:
        """A script that waits for a value to grow would never end."""
        self._launches_left -= 1
        if self._launches_left < 0:
            raise SystemExit(0)

    def conclude(self, report: Report, tpu: Slice) -> Estimate:
        findings = [*report.findings, _ZEROS] if self.launches else [*report.findings]
        if self._launches_left < 0:
            findings.append(
                Finding(
                    "stopped",
                    f"The script was stopped after {self._max_launches:,} launches, and the totals cover only those.",
                    remedy="give it fewer steps, or raise --max-launches.",
                )
            )
        report = replace(report, findings=tuple(findings), launches=min(report.launches, self._max_launches))
        return explained(report, self.launches, next((priced.chip for priced in self.launches), tpu.chip), self.assumed)


@dataclass(frozen=True, kw_only=True)
class PricingHarness(Harness):
    """Nothing is computed, so there is nothing to spread over actors, to record, or for the host to answer."""

    estimator: ScriptEstimator

    def settings_for(self, chosen: Settings) -> Settings:
        return chosen.override(engine="local", executor="numpy")

    def writer_for(self, path: Path) -> None:
        return None

    def host_side(self, program: Any) -> Any:
        self.estimator.graphs.append(program)
        return without_exchanges(program)


class _PricingCores(LocalCores):
    """A program is priced once for all its cores, which do not stop until it ends."""

    def __init__(self, tpu: Slice, estimator: ScriptEstimator) -> None:
        super().__init__(CoreOptions(tpu.chip))
        self._tpu, self._estimator = tpu, estimator
        self._loaded: dict[int, tuple[Executable, Sequence[int]]] = {}
        self._priced: dict[int, Priced] = {}
        self._counted: dict[int, int] = {}  # The latest launch of each executable.
        self._latest = 0
        self._clocks: dict[int, CoreClock] = defaultdict(partial(CoreClock, tpu.chip))
        self._types: dict[int, ArrayType] = {}  # Of the buffers on all cores, by handle.

    def load(self, cores: Sequence[int], number: int, executable: Executable) -> None:
        self._loaded.setdefault(number, (executable, cores))

    def unload(self, cores: Sequence[int], number: int) -> None:
        for table in (self._loaded, self._priced, self._counted):
            table.pop(number, None)

    def advance(self, core: int, order: Order, ticket: Any, heavy: bool) -> Advancing:
        assert order.start is not None
        progress = self._launch(core, order.start)
        progress.received = [message.channel for message in order.messages]
        for handle in order.released:
            self._types.pop(handle, None)
        return lambda: (progress, None)

    def read(self, core: int, handles: Sequence[int]) -> list[Array]:
        return [blank(self._types[handle]) for handle in handles]

    def core_processes(self) -> dict[int, Process]:
        return dict.fromkeys(self._clocks, self.host_processes()[0])

    def _launch(self, core: int, start: Start) -> Progress:
        priced, types = self._count(start), self._loaded[start.executable][0].result_types
        self._types.update(
            (to.handle, t) for to, t in zip(start.destinations, types, strict=True) if to.handle is not None
        )
        values = tuple(blank(t) if to.returns else None for to, t in zip(start.destinations, types, strict=True))
        clock = self._clocks[core]
        clock.begin(start.stream, start.place, start.issued_at, start.uploads)
        priced.run_on(clock)
        progress = clock.take_progress()
        progress.state = Finished(values, (b"",) * len(values), b"")
        outfeed, arrives_at = Channel(OUTFEED, core, Direction.TO_HOST), clock.now + priced.chip.host_latency_seconds
        for instruction, sent, times in priced.slowest.transfers:
            if instruction.opcode == "outfeed":
                progress.sent += [Message(outfeed, tuple(map(blank, sent)), arrives_at, instruction.place)] * times
        return progress

    def _count(self, start: Start) -> Priced:
        number = start.executable
        if start.number > self._latest:
            self._latest = start.number
            self._estimator.count_launch()
        if number not in self._priced:
            self._priced[number] = self._price(*self._loaded[number], start.place)
        if self._counted.get(number, 0) < start.number:
            self._counted[number] = start.number
            self._estimator.launches[self._priced[number]] += 1
        return self._priced[number]

    def _price(self, executable: Executable, cores: Sequence[int], place: str) -> Priced:
        tpu, module, grid, answers = self._tpu, executable.module, executable.grid, {}
        for graph in self._estimator.graphs if executable.received_keys else ():
            answers.update(answer_seconds(graph, [module], tpu.chip, self._estimator.assumed))
        prices = Prices(module, tpu, grid, cores if len(cores) == grid.size else None, answers)
        return Priced(place, tpu.chip, [prices.estimate()], len(cores), is_split=not executable.lockstep)
