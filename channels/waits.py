"""The wait-for graph of a hang: who waits for whom, and the likely cause."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from tpusim.channels.faults import Deadlock
from tpusim.channels.keys import INFEED, OUTFEED, Channel, Direction, tensor_key, transfer_key

_LINES_MAX = 12


@dataclass(slots=True, unsafe_hash=True)  # Not frozen, which would slow every round trip.
class ChannelWait:
    """The receiving end of a channel is blocked, after `received` messages on its key."""

    channel: Channel
    place: str
    received: int = 0


@dataclass(frozen=True)
class CollectiveWait:
    core: int
    group: tuple[int, ...]
    signature: Hashable
    place: str


@dataclass(frozen=True)
class Edge:
    """One arrow of the wait-for graph."""

    waiter: str
    awaited: str
    on: str
    place: str


@dataclass(frozen=True)
class Stall:
    """The state in which nothing can move."""

    on_channels: tuple[ChannelWait, ...]
    in_collectives: tuple[CollectiveWait, ...]
    unread: tuple[Channel, ...]  # A channel for each message that was sent and not received.
    core_keys: Mapping[int, frozenset[str]]  # The keys that each core's latest program can send on.
    lost: tuple[Channel, ...] = ()  # Where a planted fault dropped a message.

    def waiting(self, direction: Direction) -> list[ChannelWait]:
        return [wait for wait in self.on_channels if wait.channel.direction is direction]

    @property
    def blocked_cores(self) -> dict[int, str]:
        on_host = {wait.channel.core: wait.place for wait in self.waiting(Direction.TO_CORE)}
        return on_host | {wait.core: wait.place for wait in self.in_collectives}

    def meetings(self) -> Iterator[tuple[CollectiveWait, list[int], list[int]]]:
        """Each incomplete collective, with the members that arrived and those that did not."""
        meetings = defaultdict(list)
        for wait in self.in_collectives:
            meetings[wait.group, wait.signature].append(wait)
        for waits in meetings.values():
            arrived = {wait.core for wait in waits}
            yield waits[0], sorted(arrived), [core for core in waits[0].group if core not in arrived]


def name_cores(cores: Iterable[int]) -> str:
    """'core 3', or 'cores 0-2, 5'."""
    ids = sorted(set(cores))
    runs: list[list[int]] = []
    for core in ids:
        if runs and runs[-1][-1] == core - 1:
            runs[-1].append(core)
        else:
            runs.append([core])
    spelled = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"core {spelled}" if len(ids) == 1 else f"cores {spelled}"


def wait_graph(stall: Stall) -> list[Edge]:
    """The graph, with cores that wait at the same place folded into one arrow."""
    alike = defaultdict(list)
    for wait in stall.on_channels:
        alike[wait.channel.direction, transfer_key(wait.channel.key), wait.place].append(wait.channel.core)
    edges = []
    for (direction, key, place), cores in alike.items():
        ends = ["the host", name_cores(cores)]
        waiter, awaited = ends if direction is Direction.TO_HOST else reversed(ends)
        edges.append(Edge(waiter, awaited, key, place))
    for first, arrived, missing in stall.meetings():
        edges.append(Edge(name_cores(arrived), name_cores(missing), "a collective", first.place))
    return edges


def explain(stall: Stall) -> Deadlock:
    edges = wait_graph(stall)
    lines = [
        f"{edge.waiter} {'wait' if edge.waiter.startswith('cores') else 'waits'} for {edge.awaited} "
        f"on {edge.on}, at {edge.place}"
        for edge in edges[:_LINES_MAX]
    ]
    if len(edges) > _LINES_MAX:
        lines.append(f"and {len(edges) - _LINES_MAX} more")
    cause, fix = next(_causes(stall))
    return Deadlock(
        "The program hangs.",
        remedy=fix,
        places=[edge.place for edge in edges],
        details=[*lines, f"likely cause: {cause}"],
    )


def _causes(stall: Stall) -> Iterator[tuple[str, str]]:
    """Explanations with their remedies, the most specific first. A wait on a blocked device is only a symptom."""
    for wait in stall.on_channels:
        if wait.channel in stall.lost:
            yield (
                f"a planted fault dropped a message on {transfer_key(wait.channel.key)}, of core {wait.channel.core}.",
                "nothing sends it again, so guard the job with a timeout that restarts it from a checkpoint.",
            )
    yield from _misaddressed(stall)
    yield from _awaiting_finished(stall)
    yield from _awaiting_idle_host(stall)
    yield from _cycles(stall)


def _misaddressed(stall: Stall) -> Iterator[tuple[str, str]]:
    unread = Counter(channel._replace(scope=0) for channel in stall.unread)
    for wait in stall.on_channels:
        channel, key = wait.channel, transfer_key(wait.channel.key)
        elsewhere = [other.core for other in unread if other.key == channel.key and other.core != channel.core]
        if elsewhere and not wait.received:
            yield (
                f"{key} is awaited for core {channel.core}, but its messages lie unread for {name_cores(elsewhere)}.",
                "give the host op the device_ordinal of the core that runs the transfer.",
            )
    for wait in stall.waiting(Direction.TO_HOST):
        channel, key = wait.channel, transfer_key(wait.channel.key)
        keys = stall.core_keys.get(channel.core)
        if keys is None:
            yield (
                f"the host waits on {key}, but no program was launched on core {channel.core}.",
                "check device_ordinal, and that the cluster is fetched and does not itself depend on this node.",
            )
        elif key == OUTFEED and key not in keys:
            yield (
                f"the program on core {channel.core} never enqueues to its outfeed.",
                "add an OutfeedEnqueue that the cluster's results depend on, or remove the dequeue.",
            )
        elif channel.key not in keys:
            spelled = sorted({transfer_key(each) for each in keys})
            sends = f"fewer tensors on {key}" if key in spelled else f"on {', '.join(spelled) or 'no key'}, not {key}"
            yield (
                f"the program on core {channel.core} sends {sends}.",
                "give both ends the same key and number of tensors, or remove the receive.",
            )


def _awaiting_finished(stall: Stall) -> Iterator[tuple[str, str]]:
    blocked = stall.blocked_cores
    for meeting, arrived, missing in stall.meetings():
        if finished := [core for core in missing if core not in blocked]:
            yield (
                f"{name_cores(finished)} finished without the collective that {len(arrived)} of {len(meeting.group)} "
                "reached, so a branch or a loop count differs between replicas.",
                "move the collective out of the branch or loop, or decide from a value that all replicas share.",
            )
    for wait in stall.waiting(Direction.TO_HOST):
        if wait.channel.core not in blocked:
            verb = "dequeues" if wait.channel.key == OUTFEED else "receives"
            yield (
                f"core {wait.channel.core} finished after sending {wait.received} on {transfer_key(wait.channel.key)}, "
                f"and the host {verb} more.",
                "make the host receive exactly as often as the core sends.",
            )


def _awaiting_idle_host(stall: Stall) -> Iterator[tuple[str, str]]:
    host_awaits = {wait.channel.core for wait in stall.waiting(Direction.TO_HOST) if not wait.channel.is_feed}
    for wait in stall.waiting(Direction.TO_CORE):
        core, key = wait.channel.core, transfer_key(wait.channel.key)
        if core in host_awaits:
            continue
        if key == INFEED:
            yield (
                f"the infeed of core {core} ran dry: the host enqueued {wait.received} and the core dequeues more.",
                "enqueue a batch for every dequeue, without waiting for the program's results, or shorten the loop.",
            )
        elif wait.channel.key not in (key, tensor_key(key, Direction.TO_CORE, 0)) and not wait.received:
            yield (
                f"the host sends fewer tensors on {key} than core {core} receives.",
                "give both ends the same number of tensors.",
            )
        else:
            unread = (each for each in stall.unread if each.core == core and each.direction is Direction.TO_CORE)
            others = ", ".join(sorted({transfer_key(each.key) for each in unread} - {key, INFEED}))
            yield (
                f"nothing that the host can still run sends on {key} to core {core}."
                + (f" What it sent on {others} lies unread." if others else ""),
                "add the send, check its key and device_ordinal, and make sure that it is fetched or targeted and "
                "does not depend on the cluster's results.",
            )


def _cycles(stall: Stall) -> Iterator[tuple[str, str]]:
    on_host = {wait.channel.core: wait for wait in stall.waiting(Direction.TO_CORE)}
    for wait in stall.waiting(Direction.TO_HOST):
        if other := on_host.get(wait.channel.core):
            if wait.received and (key := transfer_key(wait.channel.key)) == transfer_key(other.channel.key):
                yield (
                    f"the host receives on {key} again before it answers, while core {wait.channel.core} waits for "
                    "the answer.",
                    "receive once for each exchange, and give each exchange its own key.",
                )
            yield (
                f"a cycle: core {wait.channel.core} sends on {transfer_key(wait.channel.key)} only after it hears on "
                f"{transfer_key(other.channel.key)}, and the host has not sent that.",
                "put the transfers in the same order on both sides.",
            )
    blocked = stall.blocked_cores
    for meeting, arrived, missing in stall.meetings():
        yield (
            f"a cycle: {name_cores(arrived)} reached {meeting.place}, while core {missing[0]} reached "
            f"{blocked[missing[0]]}.",
            "have every core run the same collectives, with the same groups and shapes, in the same order.",
        )
