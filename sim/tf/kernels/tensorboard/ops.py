"""The ops that make a serialized Summary."""

from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

from tpusim.devices.hlo.types import Array
from tpusim.tf.graph.ir import Node
from tpusim.tf.kernels.kernel import SCALAR, HostOp, failure, string_array
from tpusim.tf.kernels.tensorboard import values


def _serializing(summarize: Callable[..., Any]) -> HostOp:
    def kernel(node: Node, inputs: Sequence[Array]) -> list[Array]:
        try:
            return [string_array([summarize(*inputs).SerializeToString()], ())]
        except ValueError as error:
            raise failure(node, f"{error}.") from None

    return HostOp(kernel, lambda node, inputs: [SCALAR])


OPS = MappingProxyType(
    {
        "HistogramSummary": _serializing(values.histogram),
        "MergeSummary": _serializing(lambda *inputs: values.merged(each for array in inputs for each in array.flat)),
        "ScalarSummary": _serializing(values.scalars),
        "TensorSummaryV2": _serializing(values.tensor),
    }
)
