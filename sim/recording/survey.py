"""What a first pass over a track learns, so that the second can forget each array and program after its last use."""

from array import array
from collections import Counter
from typing import Any

INPUTS = "inputs"  # Stands in for the key of a launch's arguments.
_RESULTS_MAX = 1 << 20


class Survey:
    """A use is a launch or a message from the host. They count from 1, and a last use of 0 is none.

    It takes a few bytes for each launch, blob and result that stays on a core.
    """

    def __init__(self) -> None:
        self.uses_xla = False
        self.counts: Counter[tuple[str, int]] = Counter()  # Of events, by key and core, in order of first use.
        self.last_blob_uses = array("I")
        self.last_resident_uses = array("I")  # Of each blob, as an array that stays on the cores.
        self.last_program_uses = array("I")
        self._last_result_uses = array("I")
        self._first_results = array("Q", [0])  # Where each launch's start, and where the last one's end.
        self._results_per_core = array("I")
        self._names: list[str] = []
        self._use = 0

    def add(self, record: Any) -> None:
        match record.WhichOneof("kind"):
            case "seen":
                self.counts[self._names[record.seen.key], record.seen.core] += 1
            case "put":
                self._use += 1
                self.counts[self._names[record.put.key], record.put.core] += 1
                self._note_values(record.put.values)
            case "launch":
                self._use += 1
                self._add_launch(record.launch.assignments)
            case "blob":
                self.last_blob_uses.append(0)
                self.last_resident_uses.append(0)
            case "program":
                self.last_program_uses.append(0)
                self.uses_xla |= record.program.uses_xla
            case "name":
                self._names.append(record.name)

    def last_result_use(self, launch: int, participant: int, index: int) -> int:
        slot = self._slot(launch, participant, index)
        return 0 if slot is None else self._last_result_uses[slot]

    def _add_launch(self, assignments: Any) -> None:
        per_core = 1 + max((max(each.kept, default=-1) for each in assignments), default=-1)
        if per_core > _RESULTS_MAX:
            raise ValueError("too many results")
        self._results_per_core.append(per_core)
        self._last_result_uses.frombytes(bytes(self._last_result_uses.itemsize * per_core * len(assignments)))
        self._first_results.append(len(self._last_result_uses))
        for each in assignments:
            self.counts[INPUTS, each.core] += 1
            self.last_program_uses[each.program] = self._use
            self._note_values(each.arguments)

    def _note_values(self, values: Any) -> None:
        for value in values:
            if (kind := value.WhichOneof("kind")) == "blob":
                self.last_blob_uses[value.blob] = self._use
                if value.stays:
                    self.last_resident_uses[value.blob] = self._use
            elif kind == "result":
                result = value.result
                slot = self._slot(len(self._results_per_core) - result.launches_ago, result.participant, result.index)
                if slot is None:
                    raise ValueError("no such result")
                self._last_result_uses[slot] = self._use

    def _slot(self, launch: int, participant: int, index: int) -> int | None:
        if launch < 1 or index >= (per_core := self._results_per_core[launch - 1]):
            return None
        slot = self._first_results[launch - 1] + participant * per_core + index
        return slot if slot < self._first_results[launch] else None
