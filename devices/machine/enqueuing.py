"""The host's end of the feeds to the cores.

What does not fit in a queue waits in the host's memory, so a host can enqueue any number of entries ahead of a step.
Only a job that has itself launched a program on the core has to wait for room: whether another thread's step has begun
is chance.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tpusim.channels.keys import INFEED, Channel
from tpusim.channels.messages import total_bytes
from tpusim.channels.waits import RoomWait
from tpusim.devices.hlo.types import Array
from tpusim.devices.machine.backlog import Entry
from tpusim.devices.machine.dispatcher import Dispatcher
from tpusim.devices.machine.ledger import Ledger
from tpusim.devices.machine.requests import Put
from tpusim.devices.machine.work import Job, Overflow

_UNPACED_BYTES_MAX = 2**25  # Of one queue.


class _Blocked(NamedTuple):
    job: Job[Any]
    wait: RoomWait
    resume: Callable[[], None]


class Enqueuing:
    def __init__(self, dispatcher: Dispatcher, ledger: Ledger, depth: int) -> None:
        self._dispatcher, self._ledger, self._depth = dispatcher, ledger, depth
        self._blocked: list[_Blocked] = []

    def blocks(self, job: Job[Any], put: Put, resume: Callable[[], None]) -> bool:
        """If so, `resume` is called once there is room."""
        for channel, _ in put.messages:
            is_behind = channel.key == INFEED and any(each.wait.channel == channel for each in self._blocked)
            if is_behind or self._lacks_room(job, channel):
                self._blocked.append(_Blocked(job, RoomWait(channel, put.place, self._depth), resume))
                return True
        return False

    def add(self, job: Job[Any], channel: Channel, arrays: Sequence[Array], put: Put) -> None:
        backlog = self._dispatcher.backlog
        backlog.add(channel, Entry(arrays, put.at.seconds, put.place))
        while not job.has_own_clock and (entry := backlog.take(channel)):
            self._dispatcher.send(channel, *entry)
        if job.attendance:
            count = self._ledger.unread[channel]
            if (nbytes := count * total_bytes(arrays)) > _UNPACED_BYTES_MAX or count > self._depth:
                job.attendance.overflow = Overflow(channel, nbytes, count > self._depth)

    def resume_one(self) -> bool:
        for index, each in enumerate(self._blocked):
            if not self._lacks_room(each.job, each.wait.channel):
                self._blocked.pop(index).resume()
                return True
        return False

    def waits(self) -> list[RoomWait]:
        return [each.wait for each in self._blocked]

    def drop_failed(self) -> None:
        self._blocked = [each for each in self._blocked if not each.job.is_over]

    def entries_in_queues(self) -> int:
        return sum(min(count, self._depth) for count in self._ledger.unread.values())

    def _lacks_room(self, job: Job[Any], channel: Channel) -> bool:
        is_full = channel.key == INFEED and self._ledger.unread[channel] >= self._depth
        return is_full and self._dispatcher.states.runs(job, channel.core)
