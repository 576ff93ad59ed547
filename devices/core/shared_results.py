"""Computing once what several cores would compute alike, such as the weight update after a sum of gradients."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from tpusim.devices.compiler.kernels import Kernel
from tpusim.devices.hlo.hashing import hash_arrays
from tpusim.devices.hlo.types import Array

_GLANCE = 32  # Elements. Most arrays that differ do so here.


class SharedResults:
    """Cores of one process that leave an exchange together. It keeps arrays alive, so it lasts for one advance.

    Results are the same with and without it. Who is first may depend on threads.
    """

    def __init__(self) -> None:
        self._first: dict[Kernel, tuple[Sequence[Array], Future[Sequence[Array]]]] = {}

    def run(self, kernel: Kernel, inputs: Sequence[Array]) -> Any:
        own: Future[Sequence[Array]] = Future()
        first_inputs, results = self._first.setdefault(kernel, (inputs, own))
        if results is own:
            try:
                own.set_result(kernel(inputs))
            except BaseException as error:
                own.set_exception(error)
                raise
        elif not _are_same(inputs, first_inputs) or results.exception():
            return kernel(inputs)
        return results.result()


def _are_same(these: Sequence[Array], those: Sequence[Array]) -> bool:
    pairs = [(this, that) for this, that in zip(these, those, strict=True) if this is not that]
    if any(this.flat[:_GLANCE].tobytes() != that.flat[:_GLANCE].tobytes() for this, that in pairs):
        return False
    return all(this.size <= _GLANCE or hash_arrays([this]) == hash_arrays([that]) for this, that in pairs)
