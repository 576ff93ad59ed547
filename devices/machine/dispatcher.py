"""The host's side of the cores: it launches programs, carries messages and lets collectives meet."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import xxhash

from tpusim.channels.collectives import Meetings
from tpusim.channels.faults import DeviceLost, Fault
from tpusim.channels.findings import Finding
from tpusim.channels.keys import Channel
from tpusim.channels.messages import Message, total_bytes
from tpusim.channels.waits import ChannelWait, CollectiveWait
from tpusim.devices.compiler.steps import Exchange
from tpusim.devices.core.protocol import Advancing, Cores, Destination, Exchanging, Finished, Operand, Order, Start
from tpusim.devices.cost.estimate import Prices
from tpusim.devices.cost.link import Link
from tpusim.devices.cost.memory import check_fits
from tpusim.devices.cost.network import collective_seconds, host_transfer_seconds
from tpusim.devices.cost.time_by_place import Kind, Span
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.types import Array
from tpusim.devices.machine.injection import Injector
from tpusim.devices.machine.ledger import Ledger
from tpusim.devices.machine.loading import Loader
from tpusim.devices.machine.mirrors import Heap, Mirror
from tpusim.devices.machine.observations import RESULTS, Observation, Observer
from tpusim.devices.machine.requests import Assignment, Launch, Moment
from tpusim.devices.machine.scheduler import Scheduler


@dataclass
class _Launched:
    number: int
    request: Launch
    done: Callable[[list[list[Mirror]], Moment], None]
    results: list[list[Mirror]]
    running: int
    ends_at: Moment
    groups: dict[tuple[str, int], tuple[int, ...]] = field(default_factory=dict)

    @cached_property
    def cores(self) -> tuple[int, ...]:
        return tuple(assignment.core for assignment in self.request.assignments)

    def cores_of(self, exchange: Exchange, group: tuple[int, ...]) -> tuple[int, ...]:
        key = exchange.signature, group[0]
        if key not in self.groups:
            self.groups[key] = tuple(self.request.assignments[member].core for member in group)
        return self.groups[key]


@dataclass
class _CoreState:
    link: Link
    queue: deque[tuple[_Launched, int]] = field(default_factory=deque)  # The first is running.
    order: Order = field(default_factory=Order)
    advancing: Advancing | None = None
    wait: ChannelWait | CollectiveWait | None = None
    sent_keys: frozenset[str] | None = None  # Of its latest program.
    is_sparse: bool = False


class Dispatcher:
    """A core is set going as soon as it can, and its progress is collected when the scheduler reaches that moment.

    So cores really run side by side, and nothing depends on which of them is really first.
    """

    def __init__(
        self,
        tpu: Slice,
        cores: Cores,
        scheduler: Scheduler,
        ledger: Ledger,
        injector: Injector,
        observer: Observer | None,
        on_message: Callable[[Message], None],
    ) -> None:
        self.heap = Heap(cores, tpu.chip)
        self._tpu = tpu
        self._cores = cores
        self._scheduler = scheduler
        self._ledger = ledger
        self._injector = injector
        self._observer = observer
        self.core_fault: Fault | None = None  # The latest that a core itself raised.
        self._on_message = on_message
        self._states: dict[int, _CoreState] = {}
        self._loader = Loader(cores)
        self._meetings: Meetings[tuple[float, Any, Exchange]] = Meetings()

    @property
    def waits(self) -> list[ChannelWait | CollectiveWait]:
        return [state.wait for _, state in sorted(self._states.items()) if state.wait]

    @property
    def sent_keys(self) -> dict[int, frozenset[str]]:
        return {core: state.sent_keys for core, state in self._states.items() if state.sent_keys is not None}

    def launch(self, request: Launch, done: Callable[[list[list[Mirror]], Moment], None]) -> None:
        """Queue it on all its cores at once, so that every core sees launches in one order."""
        self._injector.begin_step([assignment.core for assignment in request.assignments])
        for assignment in request.assignments:
            self._injector.check_alive(assignment.core, request.at.seconds)
        self._loader.load(request.assignments)
        self._ledger.launches += 1
        number, count = self._ledger.launches, len(request.assignments)
        if self._observer:
            self._observer.launched(number, request)
        launched = _Launched(number, request, done, [[] for _ in range(count)], count, request.at)
        for participant, assignment in enumerate(request.assignments):
            queue = self._state(assignment.core).queue
            queue.append((launched, participant))
            if len(queue) == 1:
                self._start(assignment.core)

    def send(self, channel: Channel, arrays: Sequence[Array], now: float, sender: str) -> None:
        if self._injector.loses(channel, now):
            return
        state, slowdown = self._state(channel.core), self._injector.link_factor([channel.core], now)
        arrives_at = state.link.arrival(now, total_bytes(arrays), slowdown)
        message = Message(channel, tuple(arrays), arrives_at, sender)
        seen = self._ledger.note_sent(message)
        if self._observer:
            self._observer.host_sent(message, now, seen)
        if self._ledger.timeline:
            self._ledger.timeline.host_sent(message, now)
        state.order.messages.append(message)

    def wake(self, core: int) -> None:
        """Let the core go on if a message that it waits for has been sent."""
        state = self._state(core)
        if isinstance(state.wait, ChannelWait):
            for message in state.order.messages:
                if message.channel == state.wait.channel:
                    self._advance(core, message.arrives_at)
                    return

    def abort(self) -> None:
        """Drop every launch and message. Buffers stay."""
        for state in self._states.values():
            if state.advancing:
                with suppress(DeviceLost):
                    state.advancing()
            state.queue.clear()
            state.order, state.advancing, state.wait = Order(forget_messages=True), None, None
        self._meetings = Meetings()

    def _state(self, core: int) -> _CoreState:
        if core not in self._states:
            self._states[core] = _CoreState(Link(self._tpu.chip))
        return self._states[core]

    def check_memory(self, assignment: Assignment, place: str) -> None:
        core, memory, others = assignment.core, assignment.executable.memory, self._other_bytes(assignment)
        self._ledger.note_memory(memory.argument_bytes, memory.peak_bytes + others)
        check_fits(memory, others, self._tpu.chip, f"{place} on core {core}")

    def _other_bytes(self, assignment: Assignment) -> int:
        """Of the core's live buffers that are not among the arguments."""
        passed = {each.buffers.get(assignment.core) for each in assignment.arguments if isinstance(each, Mirror)}
        return self.heap.resident_bytes(assignment.core) - sum(buffer.nbytes for buffer in passed if buffer)

    def _exchange_seconds(self, launched: _Launched, participant: int, index: int, group: tuple[int, ...]) -> float:
        """A program was priced for the slice's first cores, and is priced again for any others that run it."""
        executable, cores = launched.request.assignments[participant].executable, launched.cores
        collectives = executable.exchanges[index].collectives
        if not executable.lockstep:
            return sum(collective_seconds(c.instruction.opcode, c.operand_bytes, group, self._tpu) for c in collectives)
        if cores == tuple(range(len(cores))):
            return sum(each.seconds for each in collectives)
        if cores not in (prices := self._loader[executable].prices):
            prices[cores] = Prices(executable.module, self._tpu, executable.grid, cores)
        return sum(prices[cores].collective(each.instruction) for each in collectives)

    def _start(self, core: int) -> None:
        state = self._states[core]
        launched, participant = state.queue[0]
        request = launched.request
        assignment = request.assignments[participant]
        executable = assignment.executable
        state.sent_keys, state.is_sparse = executable.sent_keys, request.is_sparse
        self.heap.refresh(
            each for each in assignment.arguments if isinstance(each, Mirror) and core not in each.buffers
        )
        uploads = [each.nbytes for each in assignment.arguments if not isinstance(each, Mirror)]
        if self._ledger.timeline:
            memory, others = executable.memory, self._other_bytes(assignment)
            self._ledger.timeline.expect_launch(core, memory.argument_bytes + others, memory.peak_bytes + others)
        destinations = []
        for index, type_ in enumerate(executable.result_types):
            buffer = self.heap.allocate(core, type_) if index in assignment.kept else None
            launched.results[participant].append(Mirror(type_, buffers={core: buffer} if buffer else {}))
            destinations.append(Destination(buffer.handle if buffer else None, index in assignment.returned))
        state.order.start = Start(
            self._loader[executable].number,
            launched.number,
            participant,
            request.scope,
            tuple(self._operand(core, argument) for argument in assignment.arguments),
            tuple(destinations),
            request.at.seconds,
            host_transfer_seconds(sum(uploads), self._tpu.chip) if uploads else 0.0,
            self._injector.slowdown("slow_core", core),
            self._injector.slowdown("slow_link", core),
            request.place,
            sum(uploads),
            request.is_sparse,
        )
        self._advance(core, request.at.seconds)

    def _operand(self, core: int, argument: Array | Mirror) -> Operand:
        if not isinstance(argument, Mirror):
            return Operand(None, argument)
        if core in argument.buffers:
            return Operand(argument.buffers[core].handle, None)
        buffer = argument.buffers[core] = self.heap.allocate(core, argument.type)
        return Operand(buffer.handle, argument.value)

    def _advance(self, core: int, now: float, ticket: Any = None) -> None:
        state = self._states[core]
        order, state.order, state.wait = state.order, Order(), None
        order.released = self.heap.take_released(core)
        launched, participant = state.queue[0]
        is_heavy = launched.request.assignments[participant].executable.is_heavy
        state.advancing = self._cores.advance(core, order, ticket, is_heavy)
        at = Moment(now if state.is_sparse else max(now, self._ledger.clocks.get(core, 0.0)), core)
        self._scheduler.add_core_event(at, partial(self._collect, core))

    def _collect(self, core: int) -> None:
        state = self._states[core]
        advancing, state.advancing = state.advancing, None
        assert advancing is not None
        progress, ticket = advancing()
        self._injector.check_alive(core, progress.clock)
        self._ledger.note_progress(core, progress, state.is_sparse)
        for message in progress.sent:
            seen = self._ledger.note_sent(message)
            if self._observer:
                self._observer.core_sent(seen)
            if self._injector.loses(message.channel, message.arrives_at):
                self._ledger.note_lost(message.channel)
            else:
                self._on_message(message)
        match progress.state:
            case ChannelWait() as wait:
                state.wait = wait
                self.wake(core)
            case Exchanging() as exchanging:
                self._arrive(core, exchanging, progress.clock, ticket)
            case Finished() as finished:
                self._finish(core, finished, progress.clock)
            case Fault() as fault:
                self.core_fault = fault
                raise fault
            case _:
                self._advance(core, progress.clock)

    def _arrive(self, core: int, exchanging: Exchanging, now: float, ticket: Any) -> None:
        state = self._states[core]
        launched, participant = state.queue[0]
        exchange = launched.request.assignments[participant].executable.exchanges[exchanging.index]
        found = exchange.group_of.get(participant)
        group = (participant,) if found is None else exchange.groups[found]
        cores = launched.cores_of(exchange, group)
        signature = launched.request.scope, exchange.signature
        state.wait = CollectiveWait(core, cores, signature, exchange.place)
        if arrivals := self._meetings.arrive(core, cores, signature, (now, ticket, exchange)):
            if other := next((each for _, _, each in arrivals if each.place != exchange.place), None):
                self._ledger.note(_unlike_collectives(exchange, other))
            seconds = self._exchange_seconds(launched, participant, exchanging.index, cores)
            met_at = max(clock for clock, _, _ in arrivals)
            ends_at = met_at + seconds * self._injector.link_factor(cores, met_at)
            shares = self._cores.combine(core, exchange, group, [ticket for _, ticket, _ in arrivals])
            for member, share in zip(cores, shares, strict=True):
                order = self._states[member].order
                order.met_at, order.exchanged_at = met_at, ends_at
                self._advance(member, ends_at, share)

    def _finish(self, core: int, finished: Finished, now: float) -> None:
        queue = self._states[core].queue
        launched, participant = queue.popleft()
        results = launched.results[participant]
        for mirror, value, digest in zip(results, finished.values, finished.digests, strict=True):
            mirror.value, mirror.digest = value, digest
        digest = xxhash.xxh3_128_digest(b"".join((finished.exchanged, *finished.digests)))
        seen = Observation(RESULTS, core, digest, now, finished.values, launched.request.place)
        self._ledger.digests.add(seen)
        if self._observer:
            self._observer.core_finished(launched.number, participant, results, seen)
        ended = now
        if downloads := [mirror.type.nbytes for mirror in results if mirror.value is not None and not mirror.buffers]:
            now += host_transfer_seconds(sum(downloads), self._tpu.chip)
        self._ledger.note_spans(
            core, [Span(Kind.RESULTS, seen.place, ended, ended, sum(downloads), None, now)], launched.request.is_sparse
        )
        launched.ends_at = max(launched.ends_at, Moment(now, core))
        launched.running -= 1
        if queue:
            self._start(core)
        if not launched.running:
            launched.done(launched.results, launched.ends_at)


def _unlike_collectives(*exchanges: Exchange) -> Finding:
    first, second = sorted(exchange.place for exchange in exchanges)
    return Finding(
        "unlike_collectives",
        f"Some cores ran {first} and others {second}. The two met because their types agree; a TPU may hang.",
        remedy="run one collective outside the branches, on a value that each branch returns.",
    )
