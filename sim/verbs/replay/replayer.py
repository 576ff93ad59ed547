"""Running a recording's programs again, with the recording in the host's place."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from tpusim.channels.faults import Deadlock, Fault, InputError
from tpusim.channels.findings import Finding
from tpusim.channels.keys import Channel
from tpusim.channels.messages import Message
from tpusim.channels.waits import Edge
from tpusim.devices.compiler.executable import Executable, compile_module
from tpusim.devices.core.protocol import Cores
from tpusim.devices.cost import MODEL_VERSION
from tpusim.devices.executors import jaxlib_client
from tpusim.devices.executors.thread_pools import ThreadPools
from tpusim.devices.hlo.reader import parse_module
from tpusim.devices.hlo.types import Array, ArrayType, array_types
from tpusim.devices.machine.dispatcher import Dispatcher
from tpusim.devices.machine.injection import Injector
from tpusim.devices.machine.ledger import Ledger
from tpusim.devices.machine.mirrors import Mirror
from tpusim.devices.machine.observations import RESULTS, Digests, Observation
from tpusim.devices.machine.requests import Assignment, Launch, Moment
from tpusim.devices.machine.scheduler import Scheduler
from tpusim.devices.machine.timeline import TimelineBuilder
from tpusim.devices.machine.work import Submission, Work
from tpusim.recording.events import (
    Aborted,
    Assigned,
    Dequeued,
    Event,
    Launched,
    Resident,
    ResultOf,
    Seen,
    Sent,
    StoredProgram,
    Track,
    read_tracks,
)
from tpusim.recording.provenance import software
from tpusim.recording.reading import Recording
from tpusim.recording.samples import CHECK_BYTES, OUTPUTS, Sample
from tpusim.report.report import Report, ledger_report, merge, with_fault
from tpusim.runtime.engines.caller import open_cores
from tpusim.runtime.interrupts import reporting
from tpusim.support.settings import Settings
from tpusim.verbs.replay.comparison import Comparison, Diverged

_OTHER_EXECUTOR_TOLERANCE = 1e-3


def _ignore(*arguments: object, **keywords: object) -> None:
    return None


class _Slowdowns(Injector):
    """A recording already shows what lost messages and preemptions did."""

    def loses(self, channel: Channel, now: float) -> bool:
        return False

    def check_alive(self, core: int, now: float) -> None:
        return None


class _Unmatched(NamedTuple):
    """What a core has given, and the recording has not come to yet."""

    launch: int
    observation: Observation
    results: Sequence[Mirror]


class _Replayer:
    """A core's values and times follow from what it is sent, so the host's events can be issued in the recorded order
    whatever today's cost model would choose. Cores may run ahead; only what the recording holds is counted."""

    def __init__(self, track: Track, cores: Cores, executor: str, comparison: Comparison, keeps_timeline: bool) -> None:
        self._track, self._cores, self._executor, self._comparison = track, cores, executor, comparison
        self._ledger, self._digests, self._scheduler = Ledger(), Digests(), Scheduler()
        self._ledger.timeline = TimelineBuilder(track.tpu, track.owners) if keeps_timeline else None
        injector = _Slowdowns(track.settings.faults, track.tpu, track.settings.seed, track.owners)
        self._dispatcher = Dispatcher(
            track.tpu, cores, self._scheduler, self._ledger, injector, self, self, track.owners
        )
        self._executables: dict[StoredProgram, Executable] = {}
        self._compilations, self._executors = 0, set[str]()
        self._unmatched: dict[tuple[str, int], deque[_Unmatched]] = defaultdict(deque)
        self._core_faults: dict[int, Fault] = {}  # By launch.
        self._mirrors: dict[Resident | ResultOf, Mirror] = {}
        self._has_aborted = False
        self.compares_times = track.cost_model == MODEL_VERSION

    def play(self, event: Event) -> None:
        # How far each core had run ahead of a failure decides its clock from there on, and that was not recorded.
        self.compares_times &= not self._has_aborted
        if isinstance(event, Launched):
            self._launch(event)
            self._forget(event.last_uses)
        elif isinstance(event, Sent):
            self._dispatcher.send(event.channel, event.arrays, event.at, event.place)
            self._dispatcher.wake(event.channel.core)
        elif isinstance(event, Dequeued):
            self._dispatcher.make_room(event.core, event.at)
        elif isinstance(event, Aborted):
            self._abort(event)
        elif event.key != OUTPUTS:
            self._match(event)

    def report(self, engine: str) -> Report:
        self._ledger.digests = self._digests
        report = ledger_report(self._ledger, self._cores, self._track.tpu.name, engine)
        return replace(report, compilations=self._compilations, executors=tuple(sorted(self._executors)))

    def launched(self, submission: Submission) -> None:
        for position, results in enumerate(submission.result):
            for index, mirror in enumerate(results):
                if self._track.survey.last_result_use(submission.number, position, index):
                    self._mirrors[ResultOf(submission.number, position, index)] = mirror

    def host_sent(self, message: Message, at: float, observation: Observation) -> None:
        self._digests.add(observation.key, observation.core, observation.digest, observation.seconds)

    def core_sent(self, observation: Observation, results: Sequence[Mirror] = ()) -> None:
        number = self._dispatcher.states.running(observation.core).number
        self._unmatched[observation.key, observation.core].append(_Unmatched(number, observation, results))

    def core_finished(self, results: Sequence[Mirror], observation: Observation) -> None:
        self.core_sent(observation, results)

    aborted = host_dequeued = waited = on_accepted = on_done = _ignore

    def on_error(self, work: Work[Any], error: BaseException, raised_by_core: bool) -> None:
        """The launch stays where it is until the recording says that it ended."""
        if raised_by_core:
            self._core_faults.setdefault(cast(Submission, work).number, cast(Fault, error))

    def on_message(self, message: Message) -> None:
        self._ledger.note_received(message.channel)
        if self._ledger.timeline:
            self._ledger.timeline.host_received([message], message.arrives_at, "the recording")

    def _executable(self, program: StoredProgram) -> Executable:
        if program not in self._executables:
            track = self._track
            if not 0 < program.grid.size <= track.tpu.num_devices:
                raise InputError("a program is for more cores than the slice has")
            executable = compile_module(
                parse_module(program.module),
                program.grid,
                track.tpu,
                executor=self._executor or (track.executor if program.uses_xla else "numpy"),
                precision=track.settings.precision,
                lockstep=program.lockstep,
                has_run=True,
            )
            self._executables[program] = replace(executable, tunes_convolutions=track.tunes_convolutions)
            self._compilations += 1
            self._executors.update(stretch.executor for stretch in executable.stretches)
        return self._executables[program]

    def _forget(self, used_up: Sequence[StoredProgram | Resident | ResultOf]) -> None:
        for each in used_up:
            if isinstance(each, StoredProgram):
                self._executables.pop(each, None)
            else:
                self._mirrors.pop(each, None)

    def _launch(self, event: Launched) -> None:
        assignments = list(map(self._assignment, event.assignments))
        own, cores = {each.core for each in assignments}, event.cores or [each.core for each in assignments]
        if not own or not own.issubset(cores) or any(each.executable.grid.size != len(cores) for each in assignments):
            raise InputError("a launch does not fit its program")
        launch = Launch(Moment(event.at), assignments, event.scope, event.place, event.stream, cores=event.cores)
        launch.awaited_upload = event.awaited_upload
        # Another cost model might refuse what the recorded one let run.
        self._dispatcher.submit(launch, self._dispatcher.refusal(launch, checks_memory=self.compares_times))

    def _assignment(self, assigned: Assigned) -> Assignment:
        executable, arguments = self._executable(assigned.program), list(map(self._argument, assigned.arguments))
        declared = [type_ for each in executable.module.entry.parameter_types for type_ in array_types(each)]
        if declared != [each.type if isinstance(each, Mirror) else ArrayType.of(each) for each in arguments]:
            raise InputError("a launch's arguments do not fit its program")
        return Assignment(assigned.core, executable, arguments, assigned.kept, assigned.returned)

    def _argument(self, argument: Array | Resident | ResultOf) -> Array | Mirror:
        if isinstance(argument, Resident):
            return self._mirrors.setdefault(argument, Mirror.of(argument.array))
        if not isinstance(argument, ResultOf):
            return argument
        mirror = self._mirrors.get(argument)
        if mirror is None or (mirror.ready_at < math.inf and mirror.value is None and not mirror.buffers):
            raise InputError("a launch takes a result that no core gave")
        return mirror

    def _match(self, recorded: Seen) -> None:
        stream, step = self._unmatched[recorded.key, recorded.core], self._ledger.launches
        if not self._scheduler.run_until(lambda: bool(stream)):
            for fault in self._core_faults.values():
                raise self._comparison.fault(recorded, step, "the event", "it happens", str(fault))
            raise self._comparison.missing(recorded, step)
        _, observation, results = stream.popleft()
        samples: Sequence[Sample | None] = [None] * len(observation.arrays)
        if self._comparison.wants_values or not observation.digest.startswith(recorded.check):
            samples = self._samples(observation, results, recorded.samples)
        self._comparison.check(recorded, _as_seen(observation, samples), step)
        self._digests.add(observation.key, observation.core, observation.digest, observation.seconds)
        if self.compares_times and recorded.key == RESULTS and recorded.at != observation.seconds:
            times = f"{recorded.at!r} s", f"{observation.seconds!r} s"
            raise self._comparison.fault(recorded, step, "the simulated time", *times)

    def _samples(
        self, observation: Observation, results: Sequence[Mirror], recorded: Sequence[Sample | None]
    ) -> list[Sample | None]:
        """With what stayed on the core fetched too, where the recording has something to compare it with."""
        core, arrays = observation.core, dict(enumerate(observation.arrays))
        kept = {
            index: mirror.buffers[core].handle
            for index, (mirror, sample) in enumerate(zip(results, recorded, strict=False))
            if sample and arrays[index] is None and core in mirror.buffers
        }
        arrays.update(zip(kept, self._cores.read(core, list(kept.values())) if kept else (), strict=True))
        return [None if array is None else Sample.of(array) for array in arrays.values()]

    def _abort(self, event: Aborted) -> None:
        """A failure of the host is taken as recorded. A core's failure, or a hang, has to happen again."""
        step, dispatcher = self._ledger.launches, self._dispatcher

        def has_ended(launch: int) -> bool:
            return event.launches is None or launch in event.launches

        if event.raised_by_core:
            self._scheduler.run_until(lambda: any(map(has_ended, self._core_faults)))
            status = next((fault.status for launch, fault in self._core_faults.items() if has_ended(launch)), "ok")
            if status != event.status:
                raise self._comparison.overall(f"how step {step} ends", event.status, status)
        elif event.status == Deadlock.status:
            self._scheduler.run_until(lambda: any(self._unmatched.values()))
            for stream in filter(None, self._unmatched.values()):
                raise self._comparison.unexpected(_as_seen(stream[0].observation, ()), step)
            dispatcher.gangs.start_again()
        for submission in (each for each in dispatcher.pending if has_ended(each.number)):
            submission.is_over, submission.fault = True, Fault()
            dispatcher.spoil(submission)
        self._scheduler.cancel(lambda submission: submission.is_over)
        dispatcher.drop_failed()
        dispatcher.forget_messages(event.emptied_cores)
        for key, stream in self._unmatched.items():
            self._unmatched[key] = deque(each for each in stream if not has_ended(each.launch))
        self._core_faults = {launch: fault for launch, fault in self._core_faults.items() if not has_ended(launch)}
        dispatcher.start_idle_cores()
        self._has_aborted = True


def _as_seen(observation: Observation, samples: Sequence[Sample | None]) -> Seen:
    return Seen(observation.key, observation.core, observation.place, observation.digest[:CHECK_BYTES], samples)


def replay_recording(recording: Recording, choices: Settings, executor: str | None, tolerance: float | None) -> Report:
    """`choices` says where to run it. Without an `executor`, it is the recorded one."""
    tracks, notes = read_tracks(recording), []
    allows_drift = False
    if not executor and any(track.survey.uses_xla for track in tracks) and not jaxlib_client.is_available():
        # Training can blow a rounding up to any size, and that must not keep a hang from being replayed.
        executor, allows_drift = "numpy", tolerance is None
        tolerance = _OTHER_EXECUTOR_TOLERANCE if tolerance is None else tolerance
        message = f"It was recorded on XLA, which is not available, so NumPy ran it with a tolerance of {tolerance:g}."
        notes.append(Finding("other_executor", message))
    if any(track.cost_model != MODEL_VERSION for track in tracks):
        notes.append(
            Finding("other_cost_model", "It was recorded under another cost model, so times are not compared.")
        )
    versions = recording.software, software()
    comparison = Comparison("recorded", "replayed", tolerance or 0.0, versions, recording.has_sketches, allows_drift)
    reports, fault, compares_times = [], None, True
    for track in tracks:
        recorded = {name: getattr(track.settings, name) for name in ("seed", "max_iterations", "queue_depth")}
        settings = choices.override(**recorded)
        with open_cores(settings, track.tpu) as cores:
            replayer = _Replayer(track, cores, executor or "", comparison, settings.keeps_timeline)
            try:
                with reporting(partial(replayer.report, choices.engine)):
                    ThreadPools().on_one_thread(_play, replayer, track, recording)
            except Fault as found:
                fault = fault or found
            reports.append(replayer.report(choices.engine))
            compares_times &= replayer.compares_times
    report = merge(reports or [Report(tpu=recording.tpu, engine=choices.engine)])
    report = replace(report, findings=(*notes, *report.findings))
    report = with_fault(report, fault) if fault else _with_verdict(report, recording, comparison, compares_times)
    return comparison.conclude(report)


def _play(replayer: _Replayer, track: Track, recording: Recording) -> None:
    for event in track.events():
        try:
            replayer.play(event)
        except InputError as error:
            raise recording.unusable(str(error)) from None


def _with_verdict(report: Report, recording: Recording, comparison: Comparison, compares_times: bool) -> Report:
    if (verdict := recording.verdict) is None:
        message = f"The recorded run was stopped in or after step {report.launches}. Up to there, the replay agrees."
        return replace(report, findings=(Finding("unfinished_recording", message), *report.findings))
    try:
        if report.launches and verdict["digest"]:
            comparison.check_digests(verdict["digest"], report.digest)
            if compares_times and verdict["timing_digest"] != report.timing_digest:
                raise comparison.overall("in the run's timing_digest", verdict["timing_digest"], report.timing_digest)
        if compares_times and "simulated_seconds" in verdict:  # The host may have worked on after the cores ended.
            report = replace(report, simulated_seconds=float(verdict["simulated_seconds"]))
        return replace(
            report,
            status=verdict["status"],
            exit_code=int(verdict["status"] != "ok"),
            findings=tuple(dict.fromkeys([*map(Finding.from_json, verdict["findings"]), *report.findings])),
            waits=tuple(Edge(e["waiter"], e["awaited"], e["on"], e["place"]) for e in verdict["waits"]),
            placement={side: tuple(map(str, verdict["placement"][side])) for side in ("host", "core")},
            digest=report.digest if report.launches else verdict["digest"],
        )
    except Diverged as diverged:
        return with_fault(report, diverged)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise recording.unusable("its verdict cannot be read") from None
