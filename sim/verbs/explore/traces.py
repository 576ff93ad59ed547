"""The order in which one run touched shared state, and the races in it."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tpusim.channels.keys import Channel
from tpusim.devices.machine.requests import Footprint

_REPLICAS_COPY = re.compile(r"/R\d+'")


class EventId(NamedTuple):
    """Names an event the same way in every run: the nth request from a place, on behalf of a core."""

    place: str
    core: int
    nth: int

    def __str__(self) -> str:
        # A replica's own copy of an op is named for it, and the core that last woke the host would only mislead.
        names_core = self.core >= 0 and not _REPLICAS_COPY.search(self.place)
        details = [f"for core {self.core}"] * names_core + [f"time {self.nth + 1}"] * (self.nth > 0)
        return f"{self.place} ({', '.join(details)})" if details else self.place


@dataclass(eq=False)
class Access:
    """An event with a footprint. `cause` is the latest access without which it could not have been requested."""

    id: EventId
    footprint: Footprint
    cause: "Access | None"
    position: int = -1  # In the trace, once it has run.
    delays_before: int = 0  # How many delays the run had made by then.

    def follows_from(self, earlier: "Access") -> bool:
        if self.id.place == earlier.id.place and all(map(_is_transfer, self.footprint.writes or [None])):
            return True  # A transfer's channel belongs to one launch, in which its node runs one iteration at a time.
        cause = self.cause
        while cause and cause.position > earlier.position:
            cause = cause.cause
        return cause is earlier


def _is_transfer(state: Hashable) -> bool:
    return isinstance(state, Channel) and not state.is_feed


@dataclass
class Trace:
    accesses: list[Access] = field(default_factory=list)
    step_starts: set[int] = field(default_factory=set)  # Nothing moves past the end of a step.
    delays: list[EventId] = field(default_factory=list)
    overtakers: list[tuple[EventId, EventId]] = field(default_factory=list)  # (delayed event, what it let go first)
    requests: Counter[tuple[str, int]] = field(default_factory=Counter)
    # Where a delayed event had to run after all, because nothing could overtake it. Such a run repeats another.
    stuck_at: int | None = None
    stuck_alone: EventId | None = None

    def conflicts(self) -> Iterator[tuple[Access, Access]]:
        """Each pair that touches one piece of state, one of them to write it, with no write in between."""
        writers: dict[Hashable, Access] = {}
        readers: dict[Hashable, list[Access]] = {}
        for access in self.accesses:
            if access.position in self.step_starts:
                writers, readers = {}, {}
            reads, writes = access.footprint
            earlier = {writers[state] for state in reads | writes if state in writers}
            for state in writes:
                earlier.update(readers.pop(state, ()))
                writers[state] = access
            for state in reads - writes:
                readers.setdefault(state, []).append(access)
            yield from ((each, access) for each in sorted(earlier, key=lambda each: each.position))
