"""All that host 0 holds during a simulation. It lives in the caller's process, or in the host's actor."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from threadpoolctl import ThreadpoolController

from tpusim.advice import advise
from tpusim.channels.faults import Fault
from tpusim.channels.keys import transfer_key
from tpusim.devices.core import CoreOptions
from tpusim.devices.cost.memory import check_fits
from tpusim.devices.executable import Executable, compile_module
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.ir import Module
from tpusim.devices.host import Result, Task
from tpusim.devices.injection import Injector
from tpusim.devices.machine import Machine
from tpusim.devices.planning.groups import Grid
from tpusim.devices.protocol import Cores
from tpusim.devices.timeline import TimelineBuilder
from tpusim.dumping import Dumper
from tpusim.harness import Harness
from tpusim.host.resources import Resources
from tpusim.host.variables import Variables
from tpusim.report import Report, ledger_report, with_fault
from tpusim.settings import Settings

if TYPE_CHECKING:
    from tpusim.borrowed.kernels import Kernels


@dataclass(frozen=True)
class Status:
    """How far a run has come."""

    launches: int
    simulated_seconds: float
    step: int
    steps: int


def core_options(settings: Settings, tpu: Slice) -> CoreOptions:
    return CoreOptions(tpu.chip, settings.seed, settings.check_values, settings.max_iterations)


class Session:
    def __init__(self, settings: Settings, tpu: Slice, cores: Cores, harness: Harness) -> None:
        self.settings = settings
        self.tpu = tpu
        self.cores = cores
        self._injector = Injector(settings.faults, tpu, settings.seed)
        self.harness = harness
        self.machine = Machine(tpu, cores, harness.make_scheduler(), self._injector, harness.observer)
        self.machine.ledger.timeline = TimelineBuilder(tpu) if settings.keeps_timeline else None
        self.variables = Variables(self.machine.heap)
        self.resources = Resources()
        self.borrowed: Kernels | None = None  # TensorFlow's kernels, once an op has needed one.
        self.programs: dict[int, Any] = {}  # What a caller in another process has loaded, by its number.
        self.placement: dict[str, set[str]] = {"host": set(), "core": set()}
        self.dumper = Dumper(settings.dump)
        self.compilations = 0
        self.step = self.steps = 0
        self.fault: Fault | None = None  # The first.
        self._executors: set[str] = set()
        self._thread_pools = ThreadpoolController()

    def compile(self, module: Module, grid: Grid, *, lockstep: bool = True) -> Executable:
        settings = self.settings
        self.dumper.write_module(module)
        executor = "numpy" if settings.check_values else settings.executor
        executable = compile_module(
            module, grid, self.tpu, executor=executor, precision=settings.precision, lockstep=lockstep
        )
        self._executors.update(stretch.executor for stretch in executable.stretches)
        return executable

    def inspect(self, executable: Executable, place: str) -> None:
        """Account for a program that is not going to run: its channels, and whether it fits."""
        ledger, memory = self.machine.ledger, executable.memory
        ledger.messages.update(dict.fromkeys(map(transfer_key, executable.sent_keys | executable.received_keys), 0))
        ledger.note_memory(memory.argument_bytes, memory.peak_bytes)
        check_fits(memory, 0, self.tpu.chip, place)

    def run(self, task: Task[Result]) -> Result:
        # The bits of a matrix product depend on how many threads share it.
        with self._thread_pools.limit(limits=1):
            result = self.machine.run(task)
        if self.harness.on_result:
            self.harness.on_result(self, result)
        return result

    def note_fault(self, fault: Fault) -> None:
        """A copy, because the original's traceback holds the failed step's arrays."""
        self.fault = self.fault or type(fault)(*fault.findings)

    def status(self) -> Status:
        return Status(self.machine.ledger.launches, self._simulated_seconds(), self.step, self.steps)

    def report(self) -> Report:
        machine = self.machine
        report = ledger_report(machine.ledger, self.cores, self.tpu.name, self.settings.engine, machine.now.seconds)
        advice = [] if self.fault else advise(report.time_by_place, report.simulated_seconds, report.launches)
        report = replace(
            report,
            findings=(*self._injector.findings(), *machine.ledger.findings, *machine.unread_feeds(), *advice),
            compilations=self.compilations,
            placement={side: tuple(sorted(ops)) for side, ops in self.placement.items()},
            executors=tuple(sorted(self._executors)),
            waits=tuple(machine.waits),
        )
        return with_fault(report, self.fault)

    def _simulated_seconds(self) -> float:
        return max([self.machine.now.seconds, *list(self.machine.ledger.clocks.values())])
