"""Saying where two runs first differ."""

from dataclasses import dataclass

from tpusim.channels.faults import Fault, Finding
from tpusim.channels.keys import transfer_key
from tpusim.devices.faults import InputError
from tpusim.devices.observations import RESULTS
from tpusim.recordings.events import Seen
from tpusim.recordings.samples import OUTPUTS, difference

INPUTS = "inputs"  # Stands in for the key of a launch's arguments.


class Diverged(Fault):
    """A replay, or a second recording, differs from a recording."""

    status = "diverged"


def _hashed(event: Seen) -> str:
    return "; ".join(
        [event.check.hex(), *(f"{each.type} with {each.in_figures()}" for each in event.samples[:3] if each)]
    )


@dataclass
class Comparison:
    """With a tolerance, bits are not compared, and so neither are the values that a recording only hashed."""

    old_name: str
    new_name: str
    tolerance: float = 0.0
    software: tuple[str, str] = ("", "")  # Of the old and the new.
    allows_drift: bool = False  # The first value past the tolerance is noted, and the comparison goes on.
    _drift: str = ""
    _unchecked: int = 0

    def __post_init__(self) -> None:
        if not self.tolerance >= 0:
            raise InputError(f"The tolerance must be 0 or more, not {self.tolerance}.")

    def check(self, old: Seen, new: Seen, step: int) -> None:
        if len(old.samples) != len(new.samples):
            raise self.fault(old, step, "the number of tensors", str(len(old.samples)), str(len(new.samples)))
        if old.check == new.check or self._drift:
            return
        for index, (before, after) in enumerate(zip(old.samples, new.samples, strict=True)):
            if before and after and (found := difference(before, after, self.tolerance)):
                what, *values = found
                fault = self.fault(old, step, f"in tensor {index}, {what}" if len(old.samples) > 1 else what, *values)
                if not self.allows_drift:
                    raise fault
                self._drift = str(fault).partition("\n  fix:")[0]
                return
        if not self.tolerance:
            what = "the hash (the recording holds too little of these values to show more)"
            raise self.fault(old, step, what, _hashed(old), _hashed(new))
        self._unchecked += not any(map(all, zip(old.samples, new.samples, strict=True)))

    def notes(self) -> list[Finding]:
        """What an agreement does not cover."""
        if self._drift:
            message = (
                f"Values drift apart, so from here on only the course of the run was checked. {self._drift}\n"
                "  fix: to check the values, replay where JAX is installed, or record with --executor numpy."
            )
            return [Finding("values_drift", message)]
        message = (
            f"Some messages or results ({self._unchecked:,}) differ in their bits, and were passed over: the recording "
            "has only their hashes, so it cannot tell by how much."
        )
        return [Finding("not_compared", message)] if self._unchecked else []

    def missing(self, old: Seen, step: int) -> Diverged:
        return self.fault(old, step, "the event", "it happens", "it does not")

    def unexpected(self, new: Seen, step: int) -> Diverged:
        return self.fault(new, step, "the event", "it does not happen", "it does")

    def fault(self, event: Seen, step: int, what: str, old: str, new: str) -> Diverged:
        if event.key == OUTPUTS:
            return self.overall(f"in the outputs after step {step}: {what}", old, new)
        key = event.key if event.key in (INPUTS, RESULTS) else f"message on {transfer_key(event.key)}"
        return self.overall(f"in step {step}, in core {event.core}'s {key}, at {event.place}: {what}", old, new)

    def overall(self, where: str, old: str, new: str) -> Diverged:
        width = max(len(self.old_name), len(self.new_name)) + 2
        values = f"  {self.old_name + ':':<{width}}{old}\n  {self.new_name + ':':<{width}}{new}"
        if all(self.software) and len(set(self.software)) > 1:
            values += "\n  The first ran with {}, and the second with {}.".format(*self.software)
        remedy = "raise the tolerance" if self.tolerance else "pass a tolerance"
        fix = f"if the CPU or the executor differs, {remedy}. Otherwise this is where the runs part."
        return Diverged(f"The first difference is {where}.\n{values}\n  fix: {fix}")
