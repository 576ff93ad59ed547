"""A slice at work: its hosts and cores, driven in simulated time.

The machine takes two kinds of work. `submit` queues a launch on its cores, and `start` begins a job, which is a host's
task with all that it forks. Neither blocks. Work goes on only inside `run_until` and `wait`. A launch that would
leave the scheduler no choice can pass all its states in one call: `run_at_once`, or a task's request.

    work      pending -> done      a launch: its cores have finished, and the host has answered all their calls
                                   a job: all its tasks have returned
              pending -> failed    by rule 4 or 5

    a core    idle -> running      a launch is first in its queue, and the arguments are ready
              running -> waiting   for its host, the other members of a collective, or a semaphore
              waiting -> running   that has come
              running -> idle      its program has ended, or its launch has failed

    a result  pending -> ready     its own core has finished
              either -> failed     its launch has failed

1. A core runs launches one at a time, in the order of their submission. Its streams overlap only in simulated time.
   Each has a clock, and so does each host. Time passes between clocks only with a message, a result, a collective or a
   barrier.
2. Each core belongs to one host. A host may launch just its own part of a program; gangs.py says which launches of
   other hosts that part meets in its collectives.
3. The scheduler alone chooses what happens next.
4. A fault ends the work in which it arose, and the pending work that depends on that: the jobs that wait for a launch,
   a job's own launches, the launches that take a failed result, and a gang's other parts, even those yet to be given.
   A core that is left with no launch loses its queued messages, unless it had only been waiting for a failed result.
   All else goes on, and buffers stay.
5. If the scheduler has nothing left while a host waits, that is a hang. It ends all work, and so does an interrupt or
   the loss of a process.
6. A core waits while its outfeed is full. enqueuing.py says when a host waits for room in an infeed.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar, cast

from tpusim.channels.faults import Deadlock, Fault, RuntimeFault
from tpusim.channels.findings import Finding
from tpusim.channels.hangs import explain, starved
from tpusim.channels.keys import QUEUE_DEPTH, Channel
from tpusim.channels.messages import Message
from tpusim.channels.waits import LaunchWait, Stall, Wait, wait_graph
from tpusim.devices.core.lockstep import CoresAtHand
from tpusim.devices.core.protocol import Cores
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.types import Array
from tpusim.devices.machine.copies import Copies
from tpusim.devices.machine.dispatcher import Dispatcher
from tpusim.devices.machine.express import Express
from tpusim.devices.machine.hosts import Hosts
from tpusim.devices.machine.injection import Injector
from tpusim.devices.machine.ledger import Ledger
from tpusim.devices.machine.mirrors import Mirror
from tpusim.devices.machine.observations import Abort, Observer
from tpusim.devices.machine.requests import Deferred, Launch, Moment, Result, Task
from tpusim.devices.machine.scheduler import HostEvent, Scheduler
from tpusim.devices.machine.services import Services
from tpusim.devices.machine.work import Attendance, Job, Submission, Work

_Value = TypeVar("_Value")


class Machine:
    """`owners` has the host of each core. Without it, one host drives them all."""

    def __init__(
        self,
        tpu: Slice,
        cores: Cores,
        scheduler: Scheduler,
        injector: Injector,
        observer: Observer | None,
        owners: Sequence[int] = (),
        queue_depth: int = QUEUE_DEPTH,
    ) -> None:
        self.ledger = ledger = Ledger()
        self.waits: list[Wait] = []  # Of the latest hang.
        self.was_interrupted = False
        self.threads_seconds = 0.0  # The latest that counts of the clocks that threads have to themselves.
        self._scheduler, self._injector, self._observer, self._owners = scheduler, injector, observer, owners
        self._dispatcher = dispatcher = Dispatcher(tpu, cores, scheduler, ledger, injector, observer, self, owners)
        self._services = Services(dispatcher, scheduler, ledger, self.on_error)
        self._express: Express | None = None
        if isinstance(cores, CoresAtHand) and not (observer or owners or injector.has_faults):
            self._express = Express(tpu.chip, cores, dispatcher, ledger)
        hosts, express = max(owners, default=0) + 1, self._express
        self._hosts = Hosts(hosts, dispatcher, express, scheduler, ledger, self.submit, self.on_error, queue_depth)
        self.heap = dispatcher.heap
        self.copies = Copies(tpu, self.heap, ledger, injector)
        self._scopes = count(1)

    def now(self, host: int = 0) -> Moment:
        return self._hosts.clocks[host]

    def pass_time(self, until: float, host: int = 0) -> None:
        self._hosts.pass_time(until, host)

    @property
    def host_seconds(self) -> float:
        """The latest of the hosts' clocks."""
        return max(max(self._hosts.clocks).seconds, self.threads_seconds)

    def new_scope(self) -> int:
        return next(self._scopes)

    def submit(self, launch: Launch, job: Job[Any] | None = None) -> Submission:
        """If a core has no room for it or has been preempted, that is raised at once, or else ends its gang."""
        return self._guarded(self._dispatcher.submit, launch, self._dispatcher.refusal(launch), job)

    def run_at_once(self, launch: Launch) -> list[list[Mirror]] | None:
        """The results of `submit` and of a `wait` that passes no time, or None if it takes those to get them."""
        if not self._express or self._hosts.jobs:
            return None
        try:
            ended = self._express.run(launch)
        except BaseException as error:
            self.abandon(error)
            raise
        return ended and ended[0]

    def start(self, task: Task[Result], host: int = 0, attendance: Attendance | None = None) -> Job[Result]:
        at = (attendance and attendance.starts_at) or self.now(host)
        job = Job(host=host, ends_at=at, result=cast(Result, None), attendance=attendance)
        self._guarded(self._hosts.start, task, job)
        return job

    def run_until(self, condition: Callable[[], bool]) -> bool:
        """False if nothing can move first. That is no hang yet, since the caller may have more work to give."""
        while not self._guarded(self._scheduler.run_until, condition):
            if not self._guarded(self._hosts.enqueuing.resume_one):
                return False
        return True

    def recall(self, job: Job[Any]) -> None:
        """Its thread has the machine again."""
        self._hosts.recall(job)

    def attend(self, job: Job[Any]) -> bool:
        """Its thread runs it as far as it can go. Whether that is its end."""
        self.recall(job)
        return self.run_until(lambda: job.is_over)

    def cancel(self, job: Job[Any]) -> None:
        self._fail([job], RuntimeFault("The run was cancelled."))

    def moves(self) -> Hashable:
        """It changes with anything that may end a stall. An entry that a full queue is given does not."""
        return self.ledger.launches, sum(self.ledger.received.values()), self._hosts.enqueuing.entries_in_queues()

    def may_be_fed(self) -> bool:
        """Whether anything that another thread does could end this stall."""
        hosts, cores = self._hosts, self._dispatcher.states
        waits = *cores.channel_waits(), *hosts.channel_waits()
        is_on_a_feed = cores.room_waits() or any(wait.channel.is_feed for wait in waits)
        return bool(is_on_a_feed or hosts.starved_places() or len(hosts.jobs) > 1)

    def drop_backlogs(self) -> None:
        self._dispatcher.backlog.drop()

    def empty_feeds(self) -> None:
        """Of the cores that have no launch."""
        states = self._dispatcher.states
        if not (cores := {each.core for each in +self.ledger.unread if each.is_feed and not states[each.core].queue}):
            return
        self._dispatcher.forget_messages(cores)
        self._drop_unread(lambda channel: channel.core in cores)
        if self._observer:
            self._observer.aborted(Abort("ok", False, [], sorted(cores)))

    def wait(self, work: Work[Result], *, passes_time: bool = True, caveats: tuple[str, ...] = ()) -> Result:
        """Its host waits for it. Raises what ended it.

        Without `passes_time` it is only computed: in simulated time the host goes on beside it. `caveats` are
        what a hang would rest on.
        """
        if not self.run_until(lambda: work.is_over):
            self._hang(work, caveats)
        if (passes_time or work.fault) and not (isinstance(work, Job) and work.has_own_clock):
            served_until = work.served_until if isinstance(work, Submission) else 0.0
            self.pass_time(max(work.ends_at.seconds, served_until), work.host)
        if not self._pending():
            self._drop_stray_messages(are_findings=not work.fault)
        if work.fault:
            raise work.take_error()
        if self._observer:
            self._observer.waited()
        return work.result

    def schedule(self, event: HostEvent) -> None:
        """For a host's use of state that is not the machine's."""
        self._scheduler.add_host_event(event)

    def answer(self, call: Deferred, replies: Sequence[tuple[Array]] | Fault) -> None:
        self._guarded(call.finish, replies)

    def stall(self, awaited: Work[Any] | None = None) -> Stall:
        dispatcher, cores, received = self._dispatcher, self._dispatcher.states, self.ledger.received
        on_channels = [*cores.channel_waits(), *self._hosts.channel_waits()]
        on_launches = [
            LaunchWait(host, cores.unfinished_cores(each), place)
            for each in dispatcher.pending
            for host, place in [(waiter.job.host, waiter.place) for waiter in each.waiters]
            + [(each.host, each.launch.place)] * (each is awaited)
        ]
        return Stall(
            tuple(replace(wait, received=received.get(wait.channel._replace(scope=0), 0)) for wait in on_channels),
            cores.collective_waits(),
            tuple(self.ledger.unread.elements()),
            dict(dispatcher.sent_keys),
            tuple(self._injector.lost),
            cores.result_waits(),
            tuple(on_launches),
            tuple(self._hosts.barrier_waits()),
            self._owners,
            self._hosts.elsewhere(),
            on_semaphores=cores.semaphore_waits(),
            for_room=(*cores.room_waits(), *self._hosts.enqueuing.waits()),
        )

    def hang(self, stall: Stall, findings: Sequence[Finding]) -> None:
        """End all work, since nothing can move."""
        self.waits = wait_graph(stall)
        if self.ledger.timeline:
            self.ledger.timeline.add_hang(stall, self.ledger.clocks, [each.seconds for each in self._hosts.clocks])
        self._end_all(findings)

    def abandon(self, error: BaseException) -> None:
        """End all work, whatever state the error has left it in."""
        self.was_interrupted |= not isinstance(error, Exception | SystemExit)  # A notebook goes on after that.
        self._fail(self._pending(), _as_fault(error))
        self._dispatcher.forget_launches()
        self._drop_stray_messages(are_findings=False)

    def on_accepted(self, submission: Submission) -> None:
        self._services.open(submission)

    def on_message(self, message: Message) -> None:
        if not self._services.take(message):
            self._hosts.deliver(message)

    def on_done(self, submission: Submission) -> None:
        for waiter in self._retire(submission):
            waiter()

    def on_error(self, work: Work[Any], error: BaseException, raised_by_core: bool) -> None:
        if work.is_over:  # It arose in the machine itself, on the way out of that work.
            raise error
        (work.job or work if isinstance(work, Submission) else work).error = error
        self._fail([work], _as_fault(error), raised_by_core)

    def _guarded(self, function: Callable[..., _Value], *arguments: Any) -> _Value:
        try:
            return function(*arguments)
        except BaseException as error:
            self.abandon(error)
            raise

    def _pending(self) -> list[Work[Any]]:
        return [*self._hosts.jobs, *self._dispatcher.pending]

    def _hang(self, awaited: Work[Any], caveats: tuple[str, ...]) -> None:
        findings = [replace(starved(place), details=caveats) for place in self._hosts.starved_places()]
        stall = replace(self.stall(awaited), caveats=caveats)
        # With one host, whatever else waits is only a symptom of its starving.
        if (not findings or self._owners) and wait_graph(stall):
            self.hang(stall, [*findings, *explain(stall).findings])
        else:
            self._end_all(findings)

    def _end_all(self, findings: Sequence[Finding]) -> None:
        self._fail(self._pending(), Deadlock(*findings))
        self._dispatcher.gangs.start_again()

    def _fail(self, roots: Iterable[Work[Any]], fault: Fault, raised_by_core: bool = False) -> None:
        ended = self._spread(roots, fault)
        self._scheduler.cancel(lambda owner: owner.is_over)
        self._hosts.drop_failed()
        emptied = self._dispatcher.drop_failed()
        self._drop_unread(lambda channel: channel.core in emptied)
        for submission in ended:
            clocks = (self.ledger.clocks.get(each.core, 0.0) for each in submission.launch.assignments)
            submission.ends_at = Moment(max(submission.served_until, *clocks))
            for job in (waiter.job for waiter in submission.waiters):
                self._hosts.catch_up(job, submission.ends_at.seconds)
            self._retire(submission)
        if self._observer:
            self._observer.aborted(
                Abort(fault.status, raised_by_core, [each.number for each in ended], sorted(emptied))
            )
        self._dispatcher.start_idle_cores()

    def _spread(self, roots: Iterable[Work[Any]], fault: Fault) -> list[Submission]:
        """Mark the work and its dependants as failed, and give the launches among them."""
        ended, gangs = list[Submission](), set[int]()

        def mark(work: Work[Any]) -> None:
            work.is_over, work.fault = True, fault
            if isinstance(work, Submission):
                ended.append(work)
                gangs.add(work.gang)
                self._dispatcher.spoil(work)
                for waiter in work.waiters:
                    mark(waiter.job)

        for root in roots:
            mark(root)
        known = -1
        while known < len(ended):
            known = len(ended)
            for each in self._dispatcher.pending:
                if not each.is_over and (
                    each.gang in gangs or (each.job and each.job.fault) or each.fault_of_arguments()
                ):
                    mark(each)
        return ended

    def _retire(self, submission: Submission) -> list[Callable[[], None]]:
        """Whoever keeps a launch that is over should not keep its arguments on the cores. Gives what waited for it."""
        self._services.close(submission)
        launch, waiters, submission.waiters = submission.launch, submission.waiters, []
        submission.launch, submission.job = Launch(launch.at, (), launch.scope, launch.place), None
        return [waiter.resume for waiter in waiters]

    def _drop_stray_messages(self, are_findings: bool) -> None:
        """A transfer's scope ends with its launch, so what is unread while the machine is idle stays unread."""
        if any(not channel.is_feed for channel in self.ledger.unread):
            for finding in self.ledger.unread_findings(of_feeds=False) if are_findings else ():
                self.ledger.note(finding)
            self._drop_unread(lambda channel: not channel.is_feed)

    def _drop_unread(self, is_dropped: Callable[[Channel], bool]) -> None:
        self._hosts.inbox.discard(lambda channel, _: is_dropped(channel))
        self.ledger.forget_unread(is_dropped)


def _as_fault(error: BaseException) -> Fault:
    return error.copy() if isinstance(error, Fault) else RuntimeFault(repr(error))
