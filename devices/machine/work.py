"""What the machine has been given to do. machine.py has the states that these pass through."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

from tpusim.channels.faults import Fault
from tpusim.channels.keys import Channel
from tpusim.devices.compiler.steps import Exchange
from tpusim.devices.machine.mirrors import Mirror
from tpusim.devices.machine.requests import Launch, Moment, Result


@dataclass(eq=False, kw_only=True)
class Work(Generic[Result]):
    host: int
    ends_at: Moment  # As far as is known yet.
    result: Result
    is_over: bool = False
    fault: Fault | None = None  # Never raised itself, since a traceback would keep the failed step's arrays alive.
    error: BaseException | None = None  # As it was raised, for the first to wait.

    def take_error(self) -> BaseException:
        assert self.fault is not None
        error, self.error = self.error, None
        return error or self.fault.copy()


class Overflow(NamedTuple):
    channel: Channel
    nbytes: int  # About as many are in the queue.
    is_full: bool


@dataclass(eq=False)
class Attendance:
    """Of a job that belongs to one of a host's threads. Only that thread performs its requests."""

    starts_at: Moment | None  # If the thread has a clock of its own. The job's `ends_at` is then that clock.
    awaited: frozenset[str]  # While one of its cores waits on such a feed, its later requests are held.
    is_away: bool = False
    held: list[Callable[[], None]] = field(default_factory=list)  # Each schedules a request again.
    has_news: bool = False  # One was held since the thread left.
    # It has run far ahead of a core, and its requests are held until its thread has paused.
    overflow: Overflow | None = None


@dataclass(eq=False, kw_only=True)
class Job(Work[Result]):
    """A task on one host, with all that it forks."""

    strands: int = 1  # Its tasks that have not ended.
    attendance: Attendance | None = None

    @property
    def has_own_clock(self) -> bool:
        return self.attendance is not None and self.attendance.starts_at is not None


class Waiter(NamedTuple):
    job: Job[Any]
    place: str
    resume: Callable[[], None]


@dataclass(eq=False, kw_only=True)
class Submission(Work[list[list[Mirror]]]):
    """A launch that has been accepted. Its result, a list of mirrors for each assignment, exists from the start."""

    number: int  # From 1.
    launch: Launch
    cores: tuple[int, ...]  # Of each participant in the program, on any host.
    gang: int  # Launches meet in collectives only if they have this in common.
    outstanding: int  # The cores that have not finished it, and their calls that the host has not answered.
    job: Job[Any] | None = None  # The one whose Launch request it is.
    served_until: float = 0.0  # When the host has answered the latest call.
    waiters: list[Waiter] = field(default_factory=list)
    groups: dict[tuple[str, int], tuple[int, ...]] = field(default_factory=dict)  # The cores of each collective.

    def fault_of_arguments(self) -> Fault | None:
        arguments = (each for assignment in self.launch.assignments for each in assignment.arguments)
        return next((each.fault for each in arguments if isinstance(each, Mirror) and each.fault), None)

    def cores_of(self, exchange: Exchange, group: tuple[int, ...]) -> tuple[int, ...]:
        key = exchange.signature, group[0]
        if key not in self.groups:
            self.groups[key] = tuple(self.cores[member] for member in group)
        return self.groups[key]
