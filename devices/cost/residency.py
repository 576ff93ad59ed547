"""Which arrays a kernel finds in on-chip memory rather than in HBM."""

from tpusim.devices.cost.fusion import Fused, Kernel
from tpusim.devices.cost.node import MATMULS, Node
from tpusim.devices.cost.work import is_matrix_vector

# The compiler keeps a temporary on the chip if it takes at most this share of the space, for at most so many kernels.
_LARGEST_SHARE = 0.6
_LONGEST_STAY = 8


class Residency:
    """Follows the kernels of one computation in order."""

    def __init__(self, fused: Fused) -> None:
        space, results = fused.graph.chip.resident_bytes, set(fused.graph.results)
        self._most_bytes = space * _LARGEST_SHARE
        self._fetchable_bytes = 0.0
        self._resident: set[Node] = set()
        operands = []
        for array, readers in fused.readers.items():
            if writer := fused.writer.get(array):
                is_brief = max(each.rank[0] for each in readers) - writer.rank[0] <= _LONGEST_STAY
                if is_brief and array.nbytes <= self._most_bytes and array not in results:
                    self._resident.add(array)
            elif array.nbytes <= space and any(u.opcode in MATMULS and not is_matrix_vector(u) for u in array.users):
                operands.append(array)
        # One matmul operand is fetched ahead, at the end of the previous run of the program.
        self._resident.update(sorted(operands, key=lambda array: array.nbytes)[-1:])

    def on_chip(self, kernel: Kernel) -> set[Node]:
        """Of the arrays that the next kernel reads and writes."""
        found = self._resident.intersection((*kernel.reads, *kernel.writes))
        for array, nbytes in kernel.reads.items():
            if array.opcode == "parameter" and array not in found and nbytes <= self._fetchable_bytes:
                self._fetchable_bytes -= nbytes
                found.add(array)
        return found

    def note_idle_hbm(self, nbytes: float) -> None:
        """Bandwidth that a kernel leaves unused fetches weights for those that follow."""
        self._fetchable_bytes = min(self._fetchable_bytes + nbytes, self._most_bytes)
