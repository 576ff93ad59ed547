"""All that host 0 holds during a simulation. It lives in the caller's process, or in the host's actor."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from tpusim.channels.faults import Fault
from tpusim.channels.findings import Finding
from tpusim.channels.keys import transfer_key
from tpusim.devices.compiler.executable import Executable, compile_module
from tpusim.devices.compiler.pallas import with_checks
from tpusim.devices.core.core import CoreOptions
from tpusim.devices.core.protocol import Cores
from tpusim.devices.cost.memory import check_fits
from tpusim.devices.cost.tuning import tuned
from tpusim.devices.executors.thread_pools import ThreadPools
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.ir import Module
from tpusim.devices.hlo.participants import Grid
from tpusim.devices.machine.injection import Injector
from tpusim.devices.machine.machine import Machine
from tpusim.devices.machine.mirrors import Mirror
from tpusim.devices.machine.requests import Launch, Result, Task
from tpusim.devices.machine.timeline import TimelineBuilder
from tpusim.report.advice import advise
from tpusim.report.report import Report, ledger_report, with_fault
from tpusim.runtime.dumping import Dumper
from tpusim.runtime.harness import Harness
from tpusim.runtime.pod.seat import Seat
from tpusim.support.settings import Settings

_State = TypeVar("_State")
_RECORDING_CUT = Finding(
    "unfinished_recording",
    "An interrupt came while a step was being recorded, so the recording ends before that step.",
    "record the later steps with a new simulator.",
)


@dataclass(frozen=True)
class Status:
    """How far a run has come."""

    launches: int
    simulated_seconds: float
    step: int
    steps: int


def core_options(settings: Settings, tpu: Slice) -> CoreOptions:
    return CoreOptions(tpu.chip, settings.seed, settings.check_values, settings.max_iterations, settings.queue_depth)


def _print_from_kernel(core: int, text: str) -> None:
    print(f"[core {core}] {text}", file=sys.stderr, flush=True)


class Session:
    def __init__(self, settings: Settings, tpu: Slice, cores: Cores, harness: Harness) -> None:
        self.settings = settings
        self.tpu = tpu
        self.cores = cores
        self._injector = Injector(settings.faults, tpu, settings.seed, harness.owners)
        self.harness = harness
        scheduler, room = harness.make_scheduler(), tpu.without_hbm_limit() if harness.ignores_hbm else tpu
        self.machine = Machine(
            room, cores, scheduler, self._injector, harness.observer, harness.owners, settings.queue_depth
        )
        self.machine.ledger.on_refused = lambda it, place: harness.expect(it.module, it.grid, it.cores, place, tpu)
        self.machine.ledger.on_other_arrays = harness.note_other_arrays
        self.machine.ledger.timeline = TimelineBuilder(tpu, harness.owners) if settings.keeps_timeline else None
        self.machine.ledger.on_printed = _print_from_kernel
        self.amendments: list[Callable[[Report], Report]] = []  # What front ends add to the report.
        self.dumper = Dumper(settings.dump)
        self.seat: Seat | None = None  # If this is one of several copies of a script.
        self.wants_one_process = False  # By the user's own choice.
        self.compilations = 0
        self.step = self.steps = 0
        self.fault: Fault | None = None  # The first.
        self._states: dict[Callable[[Session], Any], Any] = {}
        self._executors: set[str] = set()
        self.pools = ThreadPools()

    def state(self, make: Callable[["Session"], _State]) -> _State:
        """What a front end keeps for the session's life. It is made on first use."""
        if make not in self._states:
            self._states[make] = make(self)
        return cast(_State, self._states[make])

    def compile(self, module: Module, grid: Grid, *, lockstep: bool = True) -> Executable:
        settings, module = self.settings, tuned(module)
        self.dumper.write_module(module)
        executor = "numpy" if settings.check_values else settings.executor
        executable = compile_module(
            with_checks(module) if settings.check_kernels else module,
            grid,
            self.tpu,
            executor=executor,
            precision=settings.precision,
            lockstep=lockstep,
            is_only_priced=not self.harness.keeps_values,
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
        result = self.pools.on_one_thread(lambda: self.machine.wait(self.machine.start(task)))
        if self.harness.on_result:
            self.harness.on_result(self, result)
        return result

    def dispatch(self, launch: Launch) -> tuple[list[list[Mirror]], float]:
        """Compute it now. In simulated time, the host does not wait for it.

        Gives its results, and when its effects on the host are over.
        """
        uses_blas = launch.assignments[0].executable.uses_blas
        results, effects_end_at = (
            self.pools.on_one_thread(self._compute, launch) if uses_blas else self._compute(launch)
        )
        if self.harness.on_result:
            self.harness.on_result(self, results)
        return results, effects_end_at

    def note_fault(self, fault: Fault) -> None:
        self.fault = self.fault or fault.copy()

    def status(self) -> Status:
        return Status(self.machine.ledger.steps, self._simulated_seconds(), self.step, self.steps)

    def unread_entries(self) -> list[Finding]:
        """Cores that only price a program do not count what it would take from a feed."""
        return self.machine.ledger.unread_findings(of_feeds=True) if self.harness.keeps_values else []

    def report(self) -> Report:
        machine = self.machine
        report = ledger_report(machine.ledger, self.cores, self.tpu.name, self.settings.engine, machine.host_seconds)
        advice = [] if self.fault else advise(report.time_by_place, report.simulated_seconds, report.launches)
        report = replace(
            report,
            findings=(
                *self._injector.findings(),
                *machine.ledger.findings,
                *self.unread_entries(),
                *advice,
            ),
            compilations=self.compilations,
            executors=tuple(sorted(self._executors)),
            waits=tuple(wait.edge for wait in machine.waits),
        )
        if machine.was_interrupted:  # Where that struck was chance, so no other run would give these.
            report = replace(report, digest="", timing_digest="")
        if (recorder := self.harness.observer) and recorder.is_cut:
            report = replace(report, findings=(*report.findings, _RECORDING_CUT))
        for amend in self.amendments:
            report = amend(report)
        return with_fault(report, self.fault)

    def _compute(self, launch: Launch) -> tuple[list[list[Mirror]], float]:
        if (results := self.machine.run_at_once(launch)) is not None:
            return results, 0.0
        try:
            submission = self.machine.submit(launch)
            self.machine.wait(submission, passes_time=False)
        except BaseException as error:
            if not isinstance(error, Fault):  # An interrupt between the two would leave a launch that nobody waits for.
                self.machine.abandon(error)
            raise
        return submission.result, max(submission.ends_at.seconds, submission.served_until) if launch.services else 0.0

    def _simulated_seconds(self) -> float:
        return max([self.machine.host_seconds, *list(self.machine.ledger.clocks.values())])
