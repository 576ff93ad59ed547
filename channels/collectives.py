"""Matching the members of a collective, or of a barrier."""

from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

Arrival = TypeVar("Arrival")


class Meetings(Generic[Arrival]):
    """A group meets when all of it has arrived with the same signature. A member waits in one meeting at a time."""

    def __init__(self) -> None:
        self._open: dict[Hashable, dict[int, Arrival]] = {}

    def arrive(
        self, member: int, group: tuple[int, ...], signature: Hashable, arrival: Arrival
    ) -> list[Arrival] | None:
        """Every member's arrival, in group order, if this one was the last."""
        meeting = (group[0], len(group), signature)  # The signature tells groups apart; hashing them would be O(n).
        arrived = self._open.setdefault(meeting, {})
        arrived[member] = arrival
        if len(arrived) < len(group):
            return None
        del self._open[meeting]
        return [arrived[each] for each in group]

    def withdraw(self, has_left: Callable[[Arrival], bool]) -> None:
        staying = ({m: each for m, each in arrived.items() if not has_left(each)} for arrived in self._open.values())
        self._open = {meeting: arrived for meeting, arrived in zip(self._open, staying, strict=True) if arrived}

    def __iter__(self) -> Iterator[Arrival]:
        return (arrival for arrived in self._open.values() for arrival in arrived.values())
