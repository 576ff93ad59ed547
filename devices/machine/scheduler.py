"""The one place where the order of events is decided."""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from tpusim.devices.machine.requests import Footprint, Moment


class HostEvent(NamedTuple):
    """A request of a host task. A scheduler that holds it back passes `action` the later moment."""

    at: Moment
    action: Callable[[Moment], None]
    place: str
    footprint: Callable[[], Footprint]


class Scheduler:
    """Earliest first, then by core, then as they came.

    At one moment cores go before the host, because what a core sends can only wake the host later.
    """

    def __init__(self) -> None:
        self._events: list[tuple[float, bool, int, int, Callable[[], None]]] = []
        self._order = count()

    def add_core_event(self, at: Moment, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (at.seconds, False, at.core, next(self._order), action))

    def add_host_event(self, event: HostEvent) -> None:
        self._push(event.at, partial(event.action, event.at))

    def step(self) -> bool:
        """Run the next event, if there is one."""
        if not self._events:
            return False
        event = heapq.heappop(self._events)[-1]
        event()
        return True

    def run(self) -> None:
        """Until nothing is left, events added meanwhile included."""
        while self.step():
            pass

    def clear(self) -> None:
        self._events.clear()

    def _push(self, at: Moment, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (at.seconds, True, at.core, next(self._order), action))
