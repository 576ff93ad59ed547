"""What XLA:CPU's passes made of a module: which instructions share a kernel, and which kernels are the library's."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from tpusim.devices.executors.extrema import EXTREMA, GUARD_LABEL, REDUCTIONS
from tpusim.devices.hlo.wire import messages

# These give the same bits in whichever kernel they are.
_EXACT = frozenset[str]().union(
    EXTREMA,
    ("abs", "and", "bitcast", "broadcast", "compare", "concatenate", "constant", "copy", "dynamic-slice", "fusion"),
    ("get-tuple-element", "iota", "pad", "parameter", "reshape", "select", "slice", "transpose", "tuple"),
)


class CompiledModule:
    def __init__(self, serialized: bytes) -> None:
        self._computations = {each.id: each for each in messages().Module.FromString(serialized).computations}

    def in_library(self, labels: Collection[str]) -> set[str]:
        """Those of the labels whose extrema the library runs."""
        found: set[str] = set()
        for is_library, instructions in self._kernels():
            for each in instructions if is_library else ():
                if self._is_extremum(each):
                    name = each.metadata.op_name
                    # XLA's rewriting of a long window loses its name.
                    is_lost = "#" not in name and each.opcode in REDUCTIONS
                    found.update(label for label in labels if label in name or (is_lost and "#reduce" in label))
        return found

    def roundings(self) -> Counter[Any]:
        """The instructions that round, kernel by kernel, without those of guards. Equal counts give equal bits."""
        kernels = Counter[Any]()
        for is_library, instructions in self._kernels():
            rounding = sorted(
                (each.opcode, each.shape.element_type, *each.shape.dimensions)
                for each in instructions
                if each.opcode not in _EXACT
                and GUARD_LABEL not in each.metadata.op_name
                and not self._is_extremum(each)
            )
            if rounding:
                kernels[is_library, *rounding] += 1
        return kernels

    def _kernels(self) -> Iterator[tuple[bool, Any]]:
        for computation in self._computations.values():
            for each in computation.instructions:
                if each.opcode == "fusion":
                    yield b"ynn_fusion" in each.backend_config, self._callee(each).instructions

    def _callee(self, instruction: Any) -> Any:
        return self._computations[instruction.called_computation_ids[0]]

    def _is_extremum(self, instruction: Any) -> bool:
        parts = self._callee(instruction).instructions if instruction.opcode in REDUCTIONS else [instruction]
        return {each.opcode for each in parts} - {"parameter"} in ({"maximum"}, {"minimum"})
