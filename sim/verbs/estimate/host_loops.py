"""The trip count of a loop on the host, without running it."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from tpusim.tf.graph.ir import Function, Graph, Node
from tpusim.tf.lowering.shapes import Known, infer_node

_TRIPS_MAX = 2**30


def trip_count(graph: Graph, condition: Function, body: Function, state: Sequence[Known]) -> int | None:
    """Known if the condition reads only constants, and counters that go up or down by a constant."""

    def call(function: Function, values: Sequence[Known]) -> list[Known]:
        dtypes = tuple(map(function.dtype, function.results))
        return infer_node(graph, Node(function.name, function.name, dtypes=dtypes), values)

    strides = [_stride(before, after) for before, after in zip(state, call(body, state), strict=True)]

    def after(trips: int) -> list[Known]:
        return [_advanced(known, stride, trips) for known, stride in zip(state, strides, strict=True)]

    def goes_on(trips: int) -> bool | None:
        value = call(condition, after(trips))[0].value
        return bool(value) if value is not None and value.size == 1 else None

    bound = 1
    while goes_on(bound) and bound < _TRIPS_MAX:
        bound *= 2
    trips = bisect_left(range(bound), True, key=lambda trips: not goes_on(trips))
    if trips == 0:
        return 0 if goes_on(0) is False else None
    # The strides were seen on the first trip. What does not keep to its stride on the last is no counter.
    last = after(trips - 1)
    strides = [
        stride if stride == _stride(before, result) else None
        for stride, before, result in zip(strides, last, call(body, last), strict=True)
    ]
    return trips if goes_on(trips - 1) and goes_on(trips) is False else None


def _stride(before: Known, after: Known) -> int | None:
    if before.value is None or after.value is None:
        return None
    if np.array_equal(before.value, after.value):
        return 0
    is_counter = before.value.ndim == after.value.ndim == 0 and before.value.dtype.kind == "i"
    return int(after.value) - int(before.value) if is_counter else None


def _advanced(known: Known, stride: int | None, trips: int) -> Known:
    if stride == 0 or trips == 0:
        return known
    if stride is not None and known.value is not None:
        limits, value = np.iinfo(known.value.dtype), int(known.value) + stride * trips
        if limits.min <= value <= limits.max:
            return Known(known.shape, np.asarray(value, known.value.dtype))
    return Known(known.shape, None, known.dtype)
