"""A slice at work: the host's tasks and the cores, driven in simulated time."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from tpusim.channels.faults import Deadlock, Fault, RuntimeFault
from tpusim.channels.findings import Finding
from tpusim.channels.keys import Channel, Direction, transfer_key
from tpusim.channels.messages import Message, check_message
from tpusim.channels.rendezvous import Queues
from tpusim.channels.waits import ChannelWait, CollectiveWait, Edge, Stall, explain, name_cores, wait_graph
from tpusim.devices.core.protocol import Cores
from tpusim.devices.cost.time_by_place import Kind, Span
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.types import Array
from tpusim.devices.machine.dispatcher import Dispatcher
from tpusim.devices.machine.injection import Injector
from tpusim.devices.machine.ledger import Ledger
from tpusim.devices.machine.observations import Observer
from tpusim.devices.machine.requests import (
    OPAQUE,
    Effect,
    Footprint,
    Fork,
    Get,
    Join,
    Launch,
    Moment,
    Put,
    Result,
    Service,
    Task,
    footprint,
)
from tpusim.devices.machine.scheduler import HostEvent, Scheduler


@dataclass(eq=False)
class _Strand:
    """A running task."""

    task: Task[Any]
    parent: "_Strand | None"
    ended_children: deque[Any] = field(default_factory=deque)
    is_joining: bool = False


@dataclass(eq=False)
class _Getting:
    """A Get, whose messages may come in any order."""

    strand: _Strand
    request: Get
    messages: dict[int, Message] = field(default_factory=dict)


@dataclass(eq=False)
class _Serving:
    service: Service
    free_at: float
    messages: deque[Message] = field(default_factory=deque)  # Of calls not yet answered.


class Machine:
    """Deadlock is found from state alone: the scheduler has nothing left, yet somebody waits."""

    def __init__(
        self, tpu: Slice, cores: Cores, scheduler: Scheduler, injector: Injector, observer: Observer | None
    ) -> None:
        self.now = Moment()
        self.ledger = Ledger()
        self.waits: list[Edge] = []  # Of the latest hang.
        self._scheduler = scheduler
        self._injector = injector
        self._observer = observer
        self._dispatcher = Dispatcher(tpu, cores, scheduler, self.ledger, injector, observer, self._deliver)
        self.heap = self._dispatcher.heap
        self._scopes = count(1)
        self._inbox: Queues[Message] = Queues()
        self._getters: Queues[tuple[_Getting, int]] = Queues()
        self._served: dict[Channel, _Serving] = {}
        self._runnable: deque[tuple[_Strand, Any]] = deque()
        self._outcome: list[Any] = []
        self._parked: list[tuple[_Strand, Effect]] = []  # Effects that were not ready.

    def new_scope(self) -> int:
        return next(self._scopes)

    def run(self, task: Task[Result]) -> Result:
        """Run a task to its end, with all that it starts. After a fault the machine is idle and can run another."""
        try:
            self._resume(_Strand(task, None), None)
            self._scheduler.run()
            if self._parked:
                raise Deadlock(*dict.fromkeys(_starved(effect) for _, effect in self._parked))
            if not self._outcome:
                stall = self._stall()
                self.waits = wait_graph(stall)
                if self.ledger.timeline:
                    self.ledger.timeline.add_hang(stall, self.ledger.clocks, self.now.seconds)
                raise explain(stall)
        except (Exception, KeyboardInterrupt) as error:  # A notebook goes on after an interrupt.
            self._abort()
            if self._observer:
                fault = error if isinstance(error, Fault) else RuntimeFault(repr(error))
                self._observer.run_ended(fault, error is self._dispatcher.core_fault)
            raise
        if self._observer:
            self._observer.run_ended(None, raised_by_core=False)
        self._drop_stray_messages()
        result: Result = self._outcome.pop()
        return result

    def pass_time(self, until: float) -> None:
        if until > self.now.seconds:
            self.now = Moment(until)

    def unread_feeds(self) -> list[Finding]:
        return _unread_findings(self.ledger.unread)

    def _resume(self, strand: _Strand, reply: Any) -> None:
        """Run tasks up to their next timed request. A queue keeps deep families off Python's stack."""
        self._runnable.append((strand, reply))
        while self._runnable:
            strand, reply = self._runnable.popleft()
            try:
                request = strand.task.send(reply)
            except StopIteration as stop:
                self._end(strand, stop.value)
                continue
            if isinstance(request, Fork):
                self._runnable.extend([(_Strand(request.task, strand), None), (strand, (None, self.now))])
            elif not isinstance(request, Join):
                action = partial(self._perform, strand, request)
                self._scheduler.add_host_event(
                    HostEvent(request.at, action, request.place, partial(footprint, request))
                )
            elif strand.ended_children:
                self._runnable.append((strand, (strand.ended_children.popleft(), self.now)))
            else:
                strand.is_joining = True

    def _end(self, strand: _Strand, result: Any) -> None:
        if strand.parent is None:
            self._outcome.append(result)
        elif strand.parent.is_joining:
            strand.parent.is_joining = False
            self._runnable.append((strand.parent, (result, self.now)))
        else:
            strand.parent.ended_children.append(result)

    def _answer(self, strand: _Strand, result: Any, at: Moment) -> None:
        self.pass_time(at.seconds)
        self._resume(strand, (result, at))

    def _perform(self, strand: _Strand, request: Effect | Put | Get | Launch, at: Moment) -> None:
        if at is not request.at:
            request = replace(request, at=at)
        if isinstance(request, Effect):
            self._act(strand, request)
        elif isinstance(request, Put):
            for channel, arrays in request.messages:
                self._dispatcher.send(channel, arrays, request.at.seconds, request.place)
            for channel, _ in request.messages:
                self._dispatcher.wake(channel.core)
            self._answer(strand, None, request.at)
        elif isinstance(request, Get):
            self._get(_Getting(strand, request))
        else:
            self._launch(strand, request)

    def _act(self, strand: _Strand, effect: Effect) -> None:
        if effect.is_ready and not effect.is_ready():
            self._parked.append((strand, effect))
            return
        ends_at = effect.at.after(effect.seconds) if effect.seconds else effect.at
        if (timeline := self.ledger.timeline) and effect.seconds:
            span = Span(Kind.HOST_OP, effect.place, effect.at.seconds, ends_at.seconds)
            timeline.add_to_host(timeline.host_of(effect.at.core), span)
        self._answer(strand, effect.action(), ends_at)
        if self._parked:
            parked, self._parked = self._parked, []
            for other, waiting in parked:
                self._act(other, replace(waiting, at=max(waiting.at, effect.at)))

    def _get(self, getting: _Getting) -> None:
        request = getting.request
        for index, (channel, _) in enumerate(request.channels):
            if (message := self._inbox.take(channel)) is None:
                self._getters.put(channel, (getting, index))
            else:
                self._accept(getting, index, message)
        if len(getting.messages) == len(request.channels):
            self._complete(getting)

    def _deliver(self, message: Message) -> None:
        if serving := self._served.get(message.channel):
            self._take_call(serving, message)
            return
        if (getter := self._getters.take(message.channel)) is None:
            self._inbox.put(message.channel, message)
            return
        getting, index = getter
        self._accept(getting, index, message)
        if len(getting.messages) == len(getting.request.channels):
            self._complete(getting)

    def _accept(self, getting: _Getting, index: int, message: Message) -> None:
        self.ledger.note_received(message.channel)
        check_message(message, getting.request.channels[index][1], getting.request.place)
        getting.messages[index] = message

    def _complete(self, getting: _Getting) -> None:
        at, arrays = getting.request.at, list[Array]()
        if self.ledger.timeline:
            self.ledger.timeline.host_received(getting.messages.values(), at.seconds, getting.request.place)
        for index in range(len(getting.messages)):
            message = getting.messages[index]
            at = Moment(max(at.seconds, message.arrives_at), message.channel.core)
            arrays.extend(message.arrays)
        self._answer(getting.strand, arrays, at)

    def _launch(self, strand: _Strand, launch: Launch) -> None:
        for assignment in launch.assignments:
            self._dispatcher.check_memory(assignment, launch.place)
        servings = (_Serving(service, launch.at.seconds) for service in launch.services)
        served = {channel: serving for serving in servings for channel in serving.service.incoming}
        self._served.update(served)

        def end(results: object, at: Moment) -> None:
            for channel in served:
                del self._served[channel]
            self._answer(strand, results, at)

        self._dispatcher.launch(launch, end)

    def _take_call(self, serving: _Serving, message: Message) -> None:
        service = serving.service
        self.ledger.note_received(message.channel)
        serving.messages.append(message)
        if len(serving.messages) % len(service.incoming) == 0:
            at = Moment(message.arrives_at, message.channel.core)  # A link delivers in order, so this is the last.
            self._scheduler.add_host_event(HostEvent(at, partial(self._serve, serving), service.place, _opaque))

    def _serve(self, serving: _Serving, at: Moment) -> None:
        service = serving.service
        messages = [serving.messages.popleft() for _ in service.incoming]
        starts_at = max(at.seconds, serving.free_at)
        ends_at = starts_at + service.seconds
        if timeline := self.ledger.timeline:
            timeline.host_received(messages, serving.free_at, service.place)
            timeline.add_to_host(timeline.host_of(at.core), Span(Kind.HOST_OP, service.place, starts_at, ends_at))
        serving.free_at = ends_at
        self.pass_time(ends_at)
        arrays = {message.channel: message.arrays[0] for message in messages}
        replies = service.action([arrays[channel] for channel in service.incoming])
        for channel, reply in zip(service.outgoing, replies, strict=False):
            self._dispatcher.send(channel, reply, ends_at, service.place)
        self._dispatcher.wake(at.core)

    def _stall(self) -> Stall:
        on_cores = self._dispatcher.waits
        on_channels = [wait for wait in on_cores if isinstance(wait, ChannelWait)]
        on_channels += [ChannelWait(channel, get.request.place) for channel, (get, _) in self._getters]
        return Stall(
            tuple(replace(wait, received=self.ledger.received[wait.channel._replace(scope=0)]) for wait in on_channels),
            tuple(wait for wait in on_cores if isinstance(wait, CollectiveWait)),
            tuple(self.ledger.unread.elements()),
            self._dispatcher.sent_keys,
            tuple(self._injector.lost),
        )

    def _drop_stray_messages(self) -> None:
        """A transfer's scope ends with its launch, so what is unread now stays unread."""
        stray = Counter({channel: number for channel, number in self.ledger.unread.items() if not channel.is_feed})
        for finding in _unread_findings(stray):
            self.ledger.note(finding)
        for channel in stray.elements():
            self._inbox.take(channel)
        self.ledger.unread -= stray

    def _abort(self) -> None:
        self._scheduler.clear()
        self._dispatcher.abort()
        self._inbox, self._getters = Queues(), Queues()
        for state in (self._served, self._runnable, self._outcome, self._parked, self.ledger.unread):
            state.clear()
        self.pass_time(max(self.ledger.clocks.values(), default=0.0))


def _starved(effect: Effect) -> str:
    return (
        f"{effect.place} waits on the host for data that nothing is going to put there.\n"
        "  fix: stage or enqueue before this step, or in it, as often as this op takes."
    )


def _opaque() -> Footprint:
    return OPAQUE


def _unread_findings(unread: Counter[Channel]) -> list[Finding]:
    cores: dict[tuple[str, Direction], list[int]] = {}
    for channel in unread.elements():
        cores.setdefault((transfer_key(channel.key), channel.direction), []).append(channel.core)
    return [
        Finding(
            "unread_messages",
            f"Messages on {key} {'from' if direction is Direction.TO_HOST else 'for'} {name_cores(each)} were sent and "
            f"never received: {len(each)} in all. On a TPU a full queue stalls its sender.\n"
            "  fix: receive as often as the other side sends.",
        )
        for (key, direction), each in cores.items()
    ]
