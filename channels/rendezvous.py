"""First in, first out, per channel."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from tpusim.channels.keys import Channel

Item = TypeVar("Item")


class Queues(Generic[Item]):
    """A queue per channel, of messages or of receivers. Empty queues are dropped, since scopes never recur."""

    def __init__(self) -> None:
        self._queues: dict[Channel, deque[Item]] = {}

    def put(self, channel: Channel, item: Item) -> None:
        self._queues.setdefault(channel, deque()).append(item)

    def take(self, channel: Channel) -> Item | None:
        queue = self._queues.get(channel)
        if queue is None:
            return None
        if len(queue) == 1:
            del self._queues[channel]
        return queue.popleft()

    def discard(self, is_unwanted: Callable[[Channel, Item], bool]) -> None:
        kept = [(channel, item) for channel, item in self if not is_unwanted(channel, item)]
        self._queues = {}
        for channel, item in kept:
            self.put(channel, item)

    def __contains__(self, channel: Channel) -> bool:
        return channel in self._queues

    def __iter__(self) -> Iterator[tuple[Channel, Item]]:
        return ((channel, item) for channel, queue in self._queues.items() for item in queue)
