"""Saying where two runs first differ, or that it cannot be told whether they do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tpusim.channels.faults import Fault, InputError, Unverified
from tpusim.channels.findings import Finding
from tpusim.channels.keys import transfer_key
from tpusim.devices.machine.observations import RESULTS
from tpusim.recording.events import Seen
from tpusim.recording.samples import OUTPUTS, Difference, compare
from tpusim.recording.survey import INPUTS
from tpusim.report.report import Report, with_fault


class Diverged(Fault):
    """A replay, or a second recording, differs from a recording."""

    status = "diverged"


@dataclass
class Comparison:
    """With a tolerance, values are compared in place of bits."""

    old_name: str
    new_name: str
    tolerance: float = 0.0
    software: tuple[str, str] = ("", "")  # Of the old and the new.
    has_sketches: bool = True  # Both do, unless one is in format 1.
    allows_drift: bool = False  # The first value past the tolerance is noted, and the comparison goes on.
    _drift: str = ""
    _bits_differ: bool = False
    _unchecked: int = 0
    _first_unchecked: str = ""

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance < math.inf:
            raise InputError(f"The tolerance must be a number from 0 up, not {self.tolerance}.")

    @property
    def wants_values(self) -> bool:
        """Even where two bytes of hash agree. Without a tolerance, the run's digest has the last word."""
        return bool(self.tolerance) and not self._drift

    def check(self, old: Seen, new: Seen, step: int) -> None:
        if len(old.samples) != len(new.samples):
            raise self.fault(old, step, "the number of tensors", str(len(old.samples)), str(len(new.samples)))
        if self._drift:
            return
        bits_differ, is_sure = old.check != new.check, True
        for index, (before, after) in enumerate(zip(old.samples, new.samples, strict=True)):
            if before is None or after is None:
                # An argument that stayed on the core was checked when it was made.
                is_sure &= old.key == INPUTS and before is after
            elif not bits_differ and before.sketch and before.sketch == after.sketch:
                continue
            elif isinstance(found := compare(before, after, self.tolerance), Difference):
                what = f"in tensor {index}, {found.what}" if len(old.samples) > 1 else found.what
                fault = self.fault(old, step, what, found.old, found.new)
                if not self.allows_drift:
                    raise fault
                self._drift = f"The first difference is {_where(old, step)}: {what}."
                return
            else:
                is_sure &= found
        if bits_differ and not self.tolerance:
            what = "the hash (the recording holds too little of these values to show more)"
            raise self.fault(old, step, what, old.check.hex(), new.check.hex())
        self._bits_differ |= bits_differ
        if bits_differ and not is_sure:
            self._note_unchecked(_where(old, step))

    def check_digests(self, old: str, new: str) -> None:
        if old != new and not self.tolerance:
            raise self.overall("in the run's digest", old, new)
        if old != new and not (self._bits_differ or self._drift):
            self._note_unchecked("in a place that only the run's digest covers")

    def conclude(self, report: Report) -> Report:
        """A run that failed has reached its recorded end, which is what matters of it, so it keeps its status."""
        if not (doubt := self._doubt()):
            return report
        return (
            with_fault(report, Unverified(doubt)) if report.ok else replace(report, findings=(*report.findings, doubt))
        )

    def _note_unchecked(self, where: str) -> None:
        self._unchecked += 1
        self._first_unchecked = self._first_unchecked or where

    def _doubt(self) -> Finding | None:
        if self._drift:
            return Finding(
                "values_drift",
                f"Values drift apart, so from there on only the course of the run was checked. {self._drift}",
                remedy="to check the values, replay where JAX is installed, or record with --executor numpy.",
            )
        if not self._unchecked:
            return None
        cause, fix = (
            ("the recording does not keep them finely enough for this tolerance", "raise it, or compare bits with 0")
            if self.has_sketches
            else (
                "a recording in format 1 keeps too little of them to tell by how much",
                "record it again with this release, from a version of the program that you trust",
            )
        )
        return Finding(
            "not_compared",
            f"Some messages or results ({self._unchecked:,}) differ in their bits, and {cause}. The first is "
            f"{self._first_unchecked}.",
            remedy=f"{fix}.",
        )

    def missing(self, old: Seen, step: int) -> Diverged:
        return self.fault(old, step, "the event", "it happens", "it does not")

    def unexpected(self, new: Seen, step: int) -> Diverged:
        return self.fault(new, step, "the event", "it does not happen", "it does")

    def fault(self, event: Seen, step: int, what: str, old: str, new: str) -> Diverged:
        return self.overall(f"{_where(event, step)}: {what}", old, new, [event.place])

    def overall(self, where: str, old: str, new: str, places: Sequence[str] = ()) -> Diverged:
        width = max(len(self.old_name), len(self.new_name)) + 2
        details = [f"{self.old_name + ':':<{width}}{old}", f"{self.new_name + ':':<{width}}{new}"]
        if all(self.software) and len(set(self.software)) > 1:
            details.append("The first ran with {}, and the second with {}.".format(*self.software))
        remedy = "raise the tolerance" if self.tolerance else "pass a tolerance"
        fix = f"if the CPU or the executor differs, {remedy}. Otherwise this is where the runs part."
        return Diverged(f"The first difference is {where}.", remedy=fix, places=places, details=details)


def _where(event: Seen, step: int) -> str:
    if event.key == OUTPUTS:
        return f"in the outputs after step {step}"
    key = event.key if event.key in (INPUTS, RESULTS) else f"message on {transfer_key(event.key)}"
    return f"in step {step}, in core {event.core}'s {key}, at {event.place}"
