"""Trying orders: every one while they fit the budget, then a seeded sample."""

import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tpusim.channels.faults import Fault, InputError
from tpusim.channels.findings import Finding
from tpusim.report.report import Report, with_fault
from tpusim.report.text import counted
from tpusim.runtime.harness import Harness, recorded
from tpusim.verbs.explore.outcomes import Outcome
from tpusim.verbs.explore.schedulers import Delays, Imitation, Policy, Priorities, SteeredScheduler
from tpusim.verbs.explore.traces import EventId, Trace

Schedule = tuple[EventId, ...]  # The delays that lead from the usual order to another.
_SHOWN_MAX = 8


class OrderDependent(Fault):
    """Two legal orders give different results."""

    status = "order_dependent"


@dataclass(frozen=True)
class _Attempt:
    make_policy: Callable[[], Policy]
    report: Report
    trace: Trace
    outcome: Outcome


class Explorer:
    """Two orders count as one if they differ only in events that commute."""

    def __init__(self, run: Callable[[Harness], Report], budget: int, seed: int, tolerance: float) -> None:
        self._run, self._budget, self._seed, self._tolerance = run, budget, seed, tolerance
        self._runs = self._distinct = 0
        self._is_exhaustive = True
        self._usual = self._attempt(partial(Delays, ()))

    def explore(self, record: Path | None) -> Report:
        """`record` gets the run that shows the problem or, if there is none, the usual one."""
        failing = next(filter(self._fails, self._attempts()), None)
        if failing and failing is not self._usual and self._fails(self._attempt(self._usual.make_policy)):
            raise InputError(
                "Two runs in the same order gave different results, so no difference can be put down to the order. "
                "Seed the program's random generators, and keep clocks and leftover files out of its values."
            )
        coverage = Finding("explored", self._coverage(stopped_early=failing is not None))
        shown = self._shrink(failing) if failing else self._usual
        notes = (self._describe(shown), coverage) if failing else (coverage,)
        report = replace(shown.report, findings=(*shown.report.findings, *notes))
        if report.ok and (found := self._difference(shown)):
            what, usual, other = found
            fault = OrderDependent(
                f"The order of host events changes {what}.",
                remedy="order the events below with a control dependency, or make one op do the whole update.",
                details=[f"usual order: {usual}", f"this order:  {other}"],
            )
            report = with_fault(report, fault)
        if record:
            verdict: dict[str, Any] = {"status": report.status, "findings": report.findings}
            recorded(record, lambda harness: replace(self._attempt(shown.make_policy, harness).report, **verdict))
        return report

    def _attempt(self, make_policy: Callable[[], Policy], harness: Harness | None = None) -> _Attempt:
        trace, outcome, policy = Trace(), Outcome(), make_policy()
        scheduler = partial(SteeredScheduler, policy, trace)
        with redirect_stdout(_Silence()), redirect_stderr(_Silence()):
            report = self._run(replace(harness or Harness(), make_scheduler=scheduler, on_result=outcome.note_step))
        outcome.conclude(report)
        return _Attempt(make_policy, report, trace, outcome)

    def _fails(self, attempt: _Attempt) -> bool:
        return bool(attempt.report.exit_code or self._difference(attempt))

    def _difference(self, attempt: _Attempt) -> tuple[str, str, str] | None:
        return self._usual.outcome.first_difference(attempt.outcome, self._tolerance)

    def _attempts(self) -> Iterator[_Attempt]:
        for attempt in self._systematic():
            self._runs += 1
            self._distinct += attempt.trace.stuck_at is None
            yield attempt
        while not self._is_exhaustive and self._runs < self._budget:
            self._runs += 1
            yield self._attempt(partial(Priorities, self._seed, self._runs, len(self._usual.trace.accesses)))

    def _systematic(self) -> Iterator[_Attempt]:
        """Reverse each race of each run, fewest delays first: partial-order reduction with sleep sets."""
        frontier: deque[tuple[Schedule, list[tuple[EventId, EventId]]]] = deque()
        queued: dict[Schedule, list[tuple[EventId, EventId]]] = {}
        ordered: set[tuple[EventId, EventId]] = set()  # Pairs that delaying has shown to be in a fixed order.
        attempt: _Attempt | None = self._usual
        while attempt:
            yield attempt
            trace = attempt.trace
            stuck_at = len(trace.accesses) if trace.stuck_at is None else trace.stuck_at
            for earlier, later in trace.conflicts():
                pair = earlier.id, later.id
                if earlier.id == trace.stuck_alone and earlier.position == stuck_at:
                    ordered.add(pair)
                if earlier.position < stuck_at and pair not in ordered and not later.follows_from(earlier):
                    schedule = (*trace.delays[: earlier.delays_before], earlier.id)
                    if schedule not in queued:
                        frontier.append((schedule, queued.setdefault(schedule, [])))
                    queued[schedule].append(pair)
            frontier = deque(each for each in frontier if not ordered.issuperset(each[1]))
            if self._runs + len(frontier) > self._budget:
                self._is_exhaustive = False
                return
            attempt = self._attempt(partial(Delays, frontier.popleft()[0])) if frontier else None

    def _shrink(self, failing: _Attempt) -> _Attempt:
        """Drop delays, in ever smaller runs, while the same kind of failure stays."""
        if failing is self._usual:
            return failing

        def reproduces(attempt: _Attempt) -> bool:
            return attempt.report.status == failing.report.status and self._fails(attempt)

        best = self._attempt(partial(Imitation, failing.trace))
        if not reproduces(best):
            return failing
        size = len(best.trace.delays)
        while size := size // 2:
            start = 0
            while start < len(delays := best.trace.delays):
                candidate = self._attempt(partial(Delays, (*delays[:start], *delays[start + size :])))
                if reproduces(candidate):
                    best = candidate
                else:
                    start += size
        return best

    def _describe(self, attempt: _Attempt) -> Finding:
        if attempt is self._usual:
            return Finding("schedule", "It fails in the usual order, so `tpusim run` shows it too.")
        last_overtaker = dict(attempt.trace.overtakers)
        lines = [f"{delayed} runs after {overtaker}" for delayed, overtaker in last_overtaker.items()]
        if len(lines) > _SHOWN_MAX:
            lines[_SHOWN_MAX:] = [f"and {len(lines) - _SHOWN_MAX} more"]
        heading = f"It takes {counted(len(last_overtaker), 'change')} to the usual order; --record saves it for replay:"
        return Finding("schedule", heading, places=list(last_overtaker), details=lines)

    def _coverage(self, stopped_early: bool) -> str:
        runs = counted(self._runs, "run")
        method = "a systematic search" if self._is_exhaustive else f"priority sampling with seed {self._seed}"
        if stopped_early:
            return f"Found after {runs} of {method}."
        if self._is_exhaustive:
            return f"Exhaustive: {counted(self._distinct, 'distinct order')} in {runs}, with one result."
        return f"Sampled: there are too many orders for {runs}. No problem showed under {method}, which is no proof."


class _Silence(io.TextIOWrapper):
    """A program that runs a hundred times should not print a hundred times."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), "utf-8", "replace")
