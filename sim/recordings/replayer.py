"""Running a recording's programs again, with the recording in the host's place."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

from threadpoolctl import threadpool_limits

from tpusim.channels.faults import Deadlock, Fault, Finding
from tpusim.channels.keys import Channel
from tpusim.channels.messages import Message
from tpusim.channels.waits import Edge
from tpusim.devices.cost import MODEL_VERSION
from tpusim.devices.dispatcher import Dispatcher
from tpusim.devices.executable import Executable, compile_module
from tpusim.devices.faults import InputError
from tpusim.devices.hlo.reader import parse_module
from tpusim.devices.hlo.types import Array, ArrayType, array_types
from tpusim.devices.host import Assignment, Launch, Moment
from tpusim.devices.injection import Injector
from tpusim.devices.ledger import Ledger
from tpusim.devices.mirrors import Mirror
from tpusim.devices.observations import RESULTS, Digests, Observation
from tpusim.devices.planning.groups import Grid
from tpusim.devices.protocol import Cores
from tpusim.devices.scheduler import Scheduler
from tpusim.devices.timeline import TimelineBuilder
from tpusim.engines.caller import open_cores
from tpusim.recordings.comparison import Comparison, Diverged
from tpusim.recordings.container import Recording
from tpusim.recordings.events import Aborted, Assigned, Launched, Resident, ResultOf, Seen, Sent, Track, read_tracks
from tpusim.recordings.provenance import software
from tpusim.recordings.samples import CHECK_BYTES, OUTPUTS, Sample, with_kept
from tpusim.report import Report, ledger_report, merge, with_fault
from tpusim.settings import Settings

_OTHER_EXECUTOR_TOLERANCE = 1e-3


class _Slowdowns(Injector):
    """A recording already shows what lost messages and preemptions did."""

    def loses(self, channel: Channel, now: float) -> bool:
        return False

    def check_alive(self, core: int, now: float) -> None:
        return None


class _Replayer:
    """A core's values and times follow from what it is sent, so the host's events can be issued in the recorded order
    whatever today's cost model would choose. Cores may run ahead; only what the recording holds is counted."""

    def __init__(self, track: Track, cores: Cores, executor: str, comparison: Comparison, keeps_timeline: bool) -> None:
        self._track, self._cores, self._executor, self._comparison = track, cores, executor, comparison
        self._ledger, self._digests, self._scheduler = Ledger(), Digests(), Scheduler()
        self._ledger.timeline = TimelineBuilder(track.tpu) if keeps_timeline else None
        injector = _Slowdowns(track.settings.faults, track.tpu, track.settings.seed)
        self._dispatcher = Dispatcher(track.tpu, cores, self._scheduler, self._ledger, injector, self, self._arrived)
        self._executable: Callable[[int], Executable] = cache(self._compile)
        self._executables: list[Executable] = []
        self._unmatched: dict[tuple[str, int], deque[tuple[Observation, Sequence[Mirror]]]] = defaultdict(deque)
        self._core_fault: Fault | None = None
        self._mirrors: dict[Resident | ResultOf, Mirror] = {}
        launches = (event for event in track.events if isinstance(event, Launched))
        passed = (argument for launch in launches for each in launch.assignments for argument in each.arguments)
        self._uses = Counter(argument for argument in passed if isinstance(argument, tuple))
        self.compares_times = track.cost_model == MODEL_VERSION

    def run(self) -> None:
        for event in self._track.events:
            if isinstance(event, Launched):
                self._launch(event)
            elif isinstance(event, Sent):
                self._dispatcher.send(event.channel, event.arrays, event.at, event.place)
                self._dispatcher.wake(event.channel.core)
            elif isinstance(event, Seen):
                if event.key != OUTPUTS:
                    self._match(event)
            else:
                self._abort(event)

    def report(self, engine: str) -> Report:
        self._ledger.digests = self._digests
        return replace(
            ledger_report(self._ledger, self._cores, self._track.tpu.name, engine),
            compilations=len(self._executables),
            executors=tuple(sorted({stretch.executor for each in self._executables for stretch in each.stretches})),
        )

    def launched(self, number: int, launch: Launch) -> None:
        return None

    def host_sent(self, message: Message, at: float, observation: Observation) -> None:
        self._digests.add(observation)

    def core_sent(self, observation: Observation, results: Sequence[Mirror] = ()) -> None:
        self._unmatched[observation.key, observation.core].append((observation, results))

    def core_finished(self, number: int, participant: int, results: Sequence[Mirror], seen: Observation) -> None:
        sources = (ResultOf(number, participant, index) for index in range(len(results)))
        self._mirrors.update(each for each in zip(sources, results, strict=True) if self._uses[each[0]])
        self.core_sent(seen, results)

    def run_ended(self, fault: Fault | None, raised_by_core: bool) -> None:
        return None

    def _arrived(self, message: Message) -> None:
        if self._ledger.timeline:
            self._ledger.timeline.host_received([message], message.arrives_at, "the recording")

    def _compile(self, number: int) -> Executable:
        program, track = self._track.programs[number], self._track
        executor = self._executor or (track.executor if program.uses_xla else "numpy")
        grid, module = Grid(program.replicas, program.partitions), parse_module(program.module)
        if not 0 < grid.size <= track.tpu.num_devices:
            raise InputError("a program is for more cores than the slice has")
        precision, lockstep = track.settings.precision, program.lockstep
        self._executables.append(
            compile_module(module, grid, track.tpu, executor=executor, precision=precision, lockstep=lockstep)
        )
        return self._executables[-1]

    def _launch(self, event: Launched) -> None:
        assignments = list(map(self._assignment, event.assignments))
        if not assignments or any(each.executable.grid.size != len(assignments) for each in assignments):
            raise InputError("a launch does not fit its program")
        if self.compares_times:  # Another model might refuse what the recorded one let run.
            for assignment in assignments:
                self._dispatcher.check_memory(assignment, event.place)
        self._dispatcher.launch(
            Launch(Moment(event.at), assignments, event.scope, event.place, event.is_sparse), _ignore
        )

    def _assignment(self, assigned: Assigned) -> Assignment:
        executable, arguments = self._executable(assigned.program), list(map(self._argument, assigned.arguments))
        declared = [type_ for each in executable.module.entry.parameter_types for type_ in array_types(each)]
        if declared != [each.type if isinstance(each, Mirror) else ArrayType.of(each) for each in arguments]:
            raise InputError("a launch's arguments do not fit its program")
        return Assignment(assigned.core, executable, arguments, assigned.kept, assigned.returned)

    def _argument(self, argument: Array | Resident | ResultOf) -> Array | Mirror:
        if not isinstance(argument, tuple):
            return argument
        if isinstance(argument, Resident):
            self._mirrors.setdefault(argument, Mirror.of(self._track.blobs[argument.blob]))
        mirror = self._mirrors.get(argument)
        if mirror is None or (mirror.value is None and not mirror.buffers):
            raise InputError("a launch takes a result that no core gave")
        self._uses[argument] -= 1
        return mirror if self._uses[argument] else self._mirrors.pop(argument)

    def _step(self) -> bool:
        try:
            return self._scheduler.step()
        except Fault as fault:
            if fault is not self._dispatcher.core_fault:
                raise
            self._core_fault = self._core_fault or fault
            return True

    def _match(self, recorded: Seen) -> None:
        stream, step = self._unmatched[recorded.key, recorded.core], self._ledger.launches
        while not stream and self._step():
            pass
        if not stream and self._core_fault:
            raise self._comparison.fault(recorded, step, "the event", "it happens", str(self._core_fault))
        if not stream:
            raise self._comparison.missing(recorded, step)
        observation, results = stream.popleft()
        if results and any(recorded.samples) and not observation.digest.startswith(recorded.check):
            arrays = with_kept(observation.arrays, results, observation.core, self._cores.read)
            observation = observation._replace(arrays=arrays)
        self._comparison.check(recorded, _as_seen(observation), step)
        self._digests.add(observation)
        if self.compares_times and recorded.key == RESULTS and recorded.at != observation.seconds:
            times = f"{recorded.at!r} s", f"{observation.seconds!r} s"
            raise self._comparison.fault(recorded, step, "the simulated time", *times)

    def _abort(self, event: Aborted) -> None:
        """A failure of the host is taken as recorded. A core's failure, or a hang, has to happen again."""
        step = self._ledger.launches
        if event.raised_by_core:
            while not self._core_fault and self._step():
                pass
            if (status := self._core_fault.status if self._core_fault else "ok") != event.status:
                raise self._comparison.overall(f"how step {step} ends", event.status, status)
        elif event.status == Deadlock.status:
            while not any(self._unmatched.values()) and self._step():
                pass
            for stream in filter(None, self._unmatched.values()):
                raise self._comparison.unexpected(_as_seen(stream[0][0]), step)
        self._scheduler.clear()
        self._dispatcher.abort()
        self._unmatched.clear()
        self._core_fault = None
        # How far each core had run ahead decides its clock from here on, and that was not recorded.
        self.compares_times = self.compares_times and event is self._track.events[-1]


def _ignore(*arguments: object) -> None:
    return None


def _as_seen(observation: Observation) -> Seen:
    samples = [None if array is None else Sample.of(array) for array in observation.arrays]
    return Seen(observation.key, observation.core, observation.place, observation.digest[:CHECK_BYTES], samples)


def replay_recording(recording: Recording, choices: Settings, executor: str | None, tolerance: float | None) -> Report:
    """`choices` says where to run it. Without an `executor`, it is the recorded one."""
    tracks, notes = read_tracks(recording), []
    allows_drift = False
    if not executor and not find_spec("jaxlib") and any(each.uses_xla for track in tracks for each in track.programs):
        # Training can blow a rounding up to any size, and that must not keep a hang from being replayed.
        executor, allows_drift = "numpy", tolerance is None
        tolerance = _OTHER_EXECUTOR_TOLERANCE if tolerance is None else tolerance
        message = f"It was recorded on XLA, which is not installed, so NumPy ran it with a tolerance of {tolerance:g}."
        notes.append(Finding("other_executor", message))
    if any(track.cost_model != MODEL_VERSION for track in tracks):
        notes.append(
            Finding("other_cost_model", "It was recorded under another cost model, so times are not compared.")
        )
    comparison = Comparison("recorded", "replayed", tolerance or 0.0, (recording.software, software()), allows_drift)
    reports, fault, compares_times = [], None, True
    for track in tracks:
        settings = choices.override(seed=track.settings.seed, max_iterations=track.settings.max_iterations)
        with open_cores(settings, track.tpu) as cores, threadpool_limits(1):
            replayer = _Replayer(track, cores, executor or "", comparison, settings.keeps_timeline)
            try:
                replayer.run()
            except Fault as found:
                fault = fault or found
            except InputError as error:
                raise recording.unusable(str(error)) from None
            reports.append(replayer.report(choices.engine))
            compares_times &= replayer.compares_times
    report = merge(reports or [Report(tpu=recording.tpu, engine=choices.engine)])
    report = replace(report, findings=(*notes, *comparison.notes(), *report.findings))
    if fault:
        return with_fault(report, fault)
    return _with_verdict(report, recording, comparison, compares_times)


def _with_verdict(report: Report, recording: Recording, comparison: Comparison, compares_times: bool) -> Report:
    if (verdict := recording.verdict) is None:
        message = f"The recorded run was stopped in or after step {report.launches}. Up to there, the replay agrees."
        return replace(report, findings=(Finding("unfinished_recording", message), *report.findings))
    checked = {"digest": not comparison.tolerance, "timing_digest": compares_times}
    try:
        for name in (name for name, applies in checked.items() if applies and report.launches and verdict[name]):
            if getattr(report, name) != verdict[name]:
                raise comparison.overall(f"in the run's {name}", verdict[name], getattr(report, name))
        if compares_times and "simulated_seconds" in verdict:  # The host may have worked on after the cores ended.
            report = replace(report, simulated_seconds=float(verdict["simulated_seconds"]))
        return replace(
            report,
            status=verdict["status"],
            exit_code=int(verdict["status"] != "ok"),
            findings=(*(Finding(each["kind"], each["message"]) for each in verdict["findings"]), *report.findings),
            waits=tuple(Edge(e["waiter"], e["awaited"], e["on"], e["place"]) for e in verdict["waits"]),
            placement={side: tuple(map(str, verdict["placement"][side])) for side in ("host", "core")},
            digest=report.digest if report.launches else verdict["digest"],
        )
    except Diverged as diverged:
        return with_fault(report, diverged)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise recording.unusable("its verdict cannot be read") from None
