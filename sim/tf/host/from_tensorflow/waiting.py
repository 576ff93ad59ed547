"""Ops that wait for data or for room. In TensorFlow's kernel they would block the host, where no hang can be seen.

So each is given to its kernel only when that can finish, and a batch larger than its queue passes in pieces. Where no
op tells whether it can, the kernel does its waiting on a thread of its own.
"""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tpusim.devices.hlo.types import Array
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Node
from tpusim.tf.host.dataflow import Values
from tpusim.tf.private.queues import QueueLimits

Compute: TypeAlias = Callable[[Values], Values]
# From an op, its attributes and its inputs' types: what runs it on the first of a node's inputs, for its one result.
Asking: TypeAlias = Callable[[str, Mapping[str, Any], Sequence[DType]], Callable[[Values], Any]]


class Attempt(NamedTuple):
    action: Callable[[], Any]
    is_ready: Callable[[], bool] | None = None


Attempts: TypeAlias = Generator[Attempt, Any, Values]  # It is sent each action's result, and gives the op's.
Waiting: TypeAlias = Callable[[Compute, Values], Attempts]

_STAGE_SIZES = {
    **dict.fromkeys(("Stage", "Unstage", "StagePeek"), "StageSize"),
    **dict.fromkeys(("MapStage", "MapPeek", "MapUnstage", "MapUnstageNoKey"), "MapSize"),
    **dict.fromkeys(
        ("OrderedMapStage", "OrderedMapPeek", "OrderedMapUnstage", "OrderedMapUnstageNoKey"), "OrderedMapSize"
    ),
}
_QUEUE_OPS = ("QueueEnqueueV2", "QueueEnqueueManyV2", "QueueDequeueV2", "QueueDequeueManyV2", "QueueDequeueUpToV2")
_PEEKS = {f"{area}Map{verb}": f"{area}MapPeek" for area in ("", "Ordered") for verb in ("Peek", "Unstage")}
_APPLY_GRADIENT, _TAKE_GRADIENT = "ResourceAccumulatorApplyGradient", "ResourceAccumulatorTakeGradient"
WAITING_OPS = frozenset({*_STAGE_SIZES, *_QUEUE_OPS, _APPLY_GRADIENT, _TAKE_GRADIENT})  # And those that end a wait.
_LOOK_SECONDS = 2  # A kernel that does not wait takes microseconds.


def waiting(node: Node, asking: Asking, limits_of: Callable[[Any], QueueLimits]) -> Waiting:
    """For one of WAITING_OPS."""
    if node.op in _STAGE_SIZES:
        area_size = asking(_STAGE_SIZES[node.op], node.attrs, ())
        if node.op in _PEEKS:
            return partial(_by_key, area_size, asking(_PEEKS[node.op], node.attrs, [DType.INT64, DType.INT32]))
        return partial(_stage, node, area_size)
    if node.op == _APPLY_GRADIENT:
        return partial(_once, is_ready=None)
    if node.op == _TAKE_GRADIENT:
        applied = asking("ResourceAccumulatorNumAccumulated", {}, [DType.RESOURCE])
        return lambda compute, inputs: _once(compute, inputs, lambda: bool((applied(inputs) >= inputs[1]).all()))
    size, is_closed = (asking(op, {}, [DType.RESOURCE]) for op in ("QueueSizeV2", "QueueIsClosedV2"))

    def attempts(compute: Compute, inputs: Values) -> Attempts:
        queue = _Queue(limits_of(inputs[0]), lambda: int(size(inputs)), lambda: bool(is_closed(inputs)))
        if node.op == "QueueEnqueueManyV2" and _are_rows(inputs[1:]):
            return _enqueue_in_pieces(queue, compute, inputs)
        if "Enqueue" in node.op:
            return _once(compute, inputs, queue.has_room)
        count = int(inputs[1].item()) if len(inputs) > 1 and inputs[1].size == 1 else 1
        if 0 < queue.limits.capacity < count + queue.limits.least:
            return _dequeue_in_pieces(queue, compute, inputs[0], count, takes_fewer=node.op == "QueueDequeueUpToV2")
        return _once(compute, inputs, partial(queue.has_entries, count))

    return attempts


class _Queue(NamedTuple):
    """A closed one keeps nobody waiting."""

    limits: QueueLimits
    size: Callable[[], int]
    is_closed: Callable[[], bool]

    def has_room(self) -> bool:
        return not 0 < self.limits.capacity <= self.size() or self.is_closed()

    def has_entries(self, count: int = 1) -> bool:
        return count <= 0 or self.size() - self.limits.least >= count or self.is_closed()


def _once(compute: Compute, inputs: Values, is_ready: Callable[[], bool] | None) -> Attempts:
    outputs: Values = yield Attempt(partial(compute, inputs), is_ready)
    return outputs


def _on_a_thread(
    call: Callable[[], Any], size: Callable[[], Any], is_ready: Callable[[], bool] | None
) -> Generator[Attempt, Any, Any]:
    """It is given time to end at first, and whenever its area's size has changed. Nothing can call it off."""
    outcome, last_size = Future[Any](), None

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    def has_ended() -> bool:
        nonlocal last_size
        before, last_size = last_size, int(size())
        return bool(wait([outcome], 0 if before == last_size else _LOOK_SECONDS).done)

    yield Attempt(threading.Thread(target=run, name="tpusim-waiting-op", daemon=True).start, is_ready)
    return (yield Attempt(outcome.result, has_ended))


def _by_key(size: Callable[[Values], Any], peek: Callable[[Values], Any], compute: Compute, inputs: Values) -> Attempts:
    """A peek waits for the key, since one that outlives its step takes nothing."""
    yield from _on_a_thread(partial(peek, inputs), partial(size, inputs), lambda: bool(size(inputs)))
    return (yield from _once(compute, inputs, None))


def _stage(node: Node, size: Callable[[Values], Any], compute: Compute, inputs: Values) -> Attempts:
    if not node.op.endswith("Stage"):
        return _once(compute, inputs, lambda: bool(size(inputs) > (inputs[0] if node.op == "StagePeek" else 0)))
    # A part of a tuple takes no room.
    is_bounded = node.attrs["capacity"] and (node.op == "Stage" or inputs[1].size == len(node.attrs["dtypes"]))
    has_room = (lambda: bool(size(inputs) < node.attrs["capacity"])) if is_bounded else None
    if node.attrs["memory_limit"]:
        return _on_a_thread(partial(compute, inputs), partial(size, inputs), has_room)
    return _once(compute, inputs, has_room)


def _are_rows(columns: Values) -> bool:
    """Otherwise the kernel has an error to report, or they are not ours to cut."""
    are_arrays = all(isinstance(each, np.ndarray) and each.ndim for each in columns)
    return are_arrays and len(set(map(len, columns))) == 1


def _enqueue_in_pieces(queue: _Queue, compute: Compute, inputs: Values) -> Attempts:
    handle, *columns = inputs

    def enqueue(left: Sequence[Array]) -> list[Array]:
        count = len(left[0])
        if queue.limits.capacity > 0 and not queue.is_closed():
            count = min(count, queue.limits.capacity - queue.size())
        compute([handle, *(each[:count] for each in left)])
        return [each[count:] for each in left]

    if not len(columns[0]):
        return (yield from _once(compute, inputs, None))
    while len(columns[0]):
        columns = yield Attempt(partial(enqueue, columns), queue.has_room)
    return ()


def _dequeue_in_pieces(queue: _Queue, compute: Compute, handle: Any, count: int, takes_fewer: bool) -> Attempts:
    pieces: list[Values] = []

    def dequeue(left: int) -> int:
        """Gives how many are left then."""
        if not queue.is_closed():
            taken = min(left, queue.size() - queue.limits.least)
        elif takes_fewer and pieces and not queue.size():
            return 0
        else:
            taken = left
        pieces.append(compute([handle, np.asarray(taken, np.int32)]))
        return left - taken

    while count:
        count = yield Attempt(partial(dequeue, count), queue.has_entries)
    return [_joined(column) for column in zip(*pieces, strict=True)]


def _joined(pieces: Sequence[Array]) -> Array:
    """A PaddingFIFOQueue pads each piece only to its own largest entry."""
    shape = sum(map(len, pieces)), *map(max, zip(*(each.shape[1:] for each in pieces), strict=True))
    joined, start = np.full(shape, b"" if pieces[0].dtype == object else 0, pieces[0].dtype), 0
    for each in pieces:
        joined[slice(start, start := start + len(each)), *map(slice, each.shape[1:])] = each
    return joined
