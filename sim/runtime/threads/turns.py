"""A script's threads take turns at one machine, and each runs its own job.

A thread gives the machine up while its job waits for another thread, and while it is in code that may block. A *step*
is a job that launches programs. Only a step that waits for another thread lets a second one begin.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

from tpusim.channels.faults import InputError
from tpusim.channels.keys import Channel
from tpusim.devices.machine.requests import Moment, Result, Task
from tpusim.devices.machine.work import Attendance, Job, Overflow
from tpusim.runtime.session import Session
from tpusim.runtime.threads.activity import Doing
from tpusim.runtime.threads.clocks import ThreadClocks
from tpusim.runtime.threads.vigil import Company, Doings, Vigil

_Value = TypeVar("_Value")
_LOOK_SECONDS = 0.05
_CLOSING_SECONDS = 3  # For another thread's step, which may never end.
_OVERFED_SECONDS = 1
_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_PER_BYTE = 2e-4, 1e-10
_UNHELD_BYTES_MAX, _HOLD_SECONDS = 2**28, 10  # Of a full queue.


class Busy(Exception):
    """The turn cannot be had: this thread is in the middle of one, or may not wait."""


class Cancelled(Exception):
    pass


class TimedOut(Exception):
    pass


class Terms(NamedTuple):
    """On which a thread takes its turn."""

    is_step: bool = True
    may_wait: bool = True
    timeout_seconds: float = math.inf  # Real ones. They end only a job that is waiting.
    is_cancelled: Callable[[], bool] = bool


@dataclass(eq=False)
class _Turn:
    terms: Terms
    job: Job[Any] | None = None


class _OwnTurn(threading.local):
    turn: _Turn | None = None
    has_machine = False


class Turns:
    def __init__(self, session: Session) -> None:
        self._session, self._machine = session, session.machine
        self._clocks, self._company = ThreadClocks(session.machine), Company()
        self._changed = threading.Condition(threading.Lock())  # Who holds it has the machine.
        self._own = _OwnTurn()
        self._stepping: threading.Thread | None = None
        self._waiting: dict[threading.Thread, _Turn] = {}
        self._overfed_at: WeakKeyDictionary[threading.Thread, float] = WeakKeyDictionary()
        self._taken_at_last_hold: dict[Channel, int] = {}
        self._jobs: list[Job[Any]] = []
        self._blas_limit = ExitStack()  # For as long as there are any.
        self._is_closed = False

    @property
    def is_stepping(self) -> bool:
        return self._stepping is not None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._clocks.installed():
            try:
                yield
            finally:
                self._close()

    @contextmanager
    def taken(self, terms: Terms) -> Iterator[None]:
        own, thread = self._own, threading.current_thread()
        if own.has_machine or (terms.is_step and self._stepping is thread) or not self._changed.acquire(terms.may_wait):
            raise Busy
        outer = own.turn
        try:
            if not terms.may_wait and (self._stepping or self._has_waiting_step()):
                raise Busy
            self._company.callers.add(thread)
            own.turn, own.has_machine = _Turn(terms), True
            self._begin_stepping(terms)
            yield
        finally:
            own.turn, own.has_machine = outer, False
            self._end_stepping(terms)
            self._changed.notify_all()
            self._changed.release()

    def run(self, begin: Callable[[Moment], Task[Result]], awaited: frozenset[str]) -> Result:
        """In a turn. `begin` is given the thread's time. `awaited` has the feeds that only other threads can serve."""
        machine, turn, is_beside = self._machine, self._own.turn, not self._clocks.is_the_hosts
        assert turn is not None
        self._check_open()
        attendance = Attendance(Moment(self._clocks.now()) if is_beside else None, awaited)
        if not self._jobs:
            self._blas_limit.callback(self._session.pools.limit())
        try:
            turn.job = job = machine.start(begin(attendance.starts_at or machine.now()), attendance=attendance)
            self._jobs.append(job)
            try:
                result = machine.wait(job, caveats=self._see_through(turn, job, attendance))
            except BaseException as error:
                if not (job.is_over or isinstance(error, Exception | SystemExit)):
                    machine.abandon(error)
                raise
            finally:
                self._end(turn, job)
        finally:
            if not self._jobs:
                self._blas_limit.close()
        if self._session.harness.on_result and (turn.terms.is_step or not is_beside):
            self._session.harness.on_result(self._session, result)
        return result

    def pass_time(self, until: float) -> None:
        self._clocks.pass_time(until)
        turn, thread = self._own.turn, threading.current_thread()
        # How far a daemon has come by the end is chance, unless the script waits for it.
        if not self._clocks.is_the_hosts and ((turn and turn.terms.is_step) or not thread.daemon):
            self._machine.threads_seconds = max(self._machine.threads_seconds, until)

    def aside(self, function: Callable[..., _Value], *arguments: Any) -> _Value:
        """From within a job: other threads may feed and drain meanwhile."""
        own = self._own
        if not (own.has_machine and own.turn and (job := own.turn.job) and job.attendance):
            return function(*arguments)
        job.attendance.is_away, own.has_machine = True, False
        if self._has_news():
            self._changed.notify_all()
        self._changed.release()
        try:
            try:
                return function(*arguments)
            finally:
                self._changed.acquire()
                own.has_machine = True
                self._machine.recall(job)
        except Exception:
            if not job.is_over:
                raise
            return cast(_Value, None)  # Another thread has ended the job, so nothing will read this.

    def _see_through(self, turn: _Turn, job: Job[Any], attendance: Attendance) -> tuple[str, ...]:
        """Until the job is over, or hangs. Gives what that verdict rests on."""
        vigil, caveats = Vigil(self._company), None
        deadline = time.monotonic() + turn.terms.timeout_seconds
        while True:
            self._check_open()
            is_over = job.is_over or self._machine.attend(job)
            self._check_open()
            if not is_over and turn.terms.is_cancelled():
                raise Cancelled
            if overflow := attendance.overflow:
                attendance.overflow = None
                self._pace(turn, overflow)
                continue
            if is_over:
                return ()
            others = self._company.others([each for each, theirs in self._waiting.items() if _is_stuck(theirs)])
            earlier, caveats = caveats, None
            if attendance.held:
                if vigil.has_waited_enough(self._machine.moves(), others, self._waiting):
                    attendance.awaited = frozenset()
                    continue
            elif _gives_up(turn.terms):
                if time.monotonic() > deadline or not others:
                    raise TimedOut
            elif (caveats := self._verdict(vigil, turn, others)) is not None:
                if earlier is not None:  # Twice, since a thread may have filled a queue of the host's as it ended.
                    return caveats
                continue
            elif time.monotonic() > deadline:
                return ("the run's timeout passed, while other threads of the script might yet have acted",)
            self._wait(turn, _LOOK_SECONDS)

    def _verdict(self, vigil: Vigil, turn: _Turn, others: Doings) -> tuple[str, ...] | None:
        if not self._machine.may_be_fed():
            return ()
        since = time.monotonic() - _OVERFED_SECONDS
        overfeeding = [each for each in others if self._overfed_at.get(each, -math.inf) > since]
        is_step_waiting = turn.terms.is_step or self._has_waiting_step()
        return vigil.verdict(self._machine.moves(), others, overfeeding, is_step_waiting)

    def _pace(self, turn: _Turn, overflow: Overflow) -> None:
        """A thread that feeds without end should neither fill this machine's memory nor keep the others out."""
        if overflow.is_full:
            self._overfed_at[threading.current_thread()] = time.monotonic()
        if others := self._company.others(self._waiting):
            nbytes = 0 if all(doing is Doing.PARKED for doing in others.values()) else overflow.nbytes
            self._wait(turn, _PAUSE_SECONDS_MIN + nbytes * _PAUSE_SECONDS_PER_BYTE, wakes=True)
        if overflow.is_full and overflow.nbytes > _UNHELD_BYTES_MAX and not self._clocks.is_the_hosts:
            self._hold(turn, overflow.channel)

    def _hold(self, turn: _Turn, channel: Channel) -> None:
        """Until a core takes an entry, as on a TPU. Only while cores take them, and none waits for this thread."""
        received, deadline = self._machine.ledger.received, time.monotonic() + _HOLD_SECONDS
        if (taken := received.get(channel, 0)) == self._taken_at_last_hold.get(channel, 0):
            return
        self._taken_at_last_hold[channel] = taken
        while received[channel] == taken and time.monotonic() < deadline and not self._is_closed:
            is_working = self._stepping or Doing.WORKING in self._company.others(self._waiting).values()
            if self._has_waiting_step() or not is_working or turn.terms.is_cancelled():
                return
            self._wait(turn, _LOOK_SECONDS)

    def _wait(self, turn: _Turn, seconds: float, wakes: bool = False) -> None:
        assert turn.job is not None
        assert turn.job.attendance is not None
        thread, turn.job.attendance.is_away = threading.current_thread(), True
        # Two threads that are both stuck must not keep waking each other.
        if wakes or self._has_news():
            self._changed.notify_all()
        self._end_stepping(turn.terms)
        self._waiting[thread] = turn
        try:
            self._changed.wait(seconds)
        finally:
            del self._waiting[thread]
        self._begin_stepping(turn.terms)

    def _has_waiting_step(self) -> bool:
        return any(each.terms.is_step for each in self._waiting.values())

    def _has_news(self) -> bool:
        jobs = (each.job for each in self._waiting.values())
        return any(job.is_over or (job.attendance and job.attendance.has_news) for job in jobs if job)

    def _begin_stepping(self, terms: Terms) -> None:
        if terms.is_step:
            while self._stepping:
                self._changed.wait(_LOOK_SECONDS)
            self._stepping = threading.current_thread()

    def _end_stepping(self, terms: Terms) -> None:
        if terms.is_step and self._stepping is threading.current_thread():
            self._stepping = None

    def _end(self, turn: _Turn, job: Job[Any]) -> None:
        turn.job = None
        self._jobs.remove(job)
        if not job.is_over:
            self._machine.cancel(job)
        if not self._is_closed:
            self.pass_time(job.ends_at.seconds)
            if not self._session.harness.keeps_values:  # Cores that only price never ask for their entries.
                self._machine.drop_backlogs()

    def _check_open(self) -> None:
        """A daemon ends quietly, as it would with the script."""
        if self._is_closed:
            if threading.current_thread().daemon:
                raise SystemExit
            raise InputError("The simulator was closed while a thread still used it. Join the thread inside the block.")

    def _close(self) -> None:
        for thread in list(self._company.callers):
            if thread.daemon and thread is not threading.current_thread():  # It may call again, and find no TPU.
                vars(thread)["_invoke_excepthook"] = lambda thread: None
        self._is_closed = True
        if not self._own.has_machine and self._changed.acquire(timeout=_CLOSING_SECONDS):
            try:
                for job in self._jobs:
                    if not job.is_over:
                        self._machine.cancel(job)
                self._changed.notify_all()
            finally:
                self._changed.release()


def _gives_up(terms: Terms) -> bool:
    """A script that polls a feed with a timeout expects it to pass. A step that passes its own has hung."""
    return terms.timeout_seconds < math.inf and not terms.is_step


def _is_stuck(turn: _Turn) -> bool:
    job = turn.job
    return not (job is None or job.is_over or (job.attendance and job.attendance.held) or _gives_up(turn.terms))
