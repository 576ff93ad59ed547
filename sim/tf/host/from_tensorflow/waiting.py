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
_BY_KEY = ("MapPeek", "MapUnstage", "OrderedMapPeek", "OrderedMapUnstage")
_ACCUMULATOR_OP = "ResourceAccumulatorTakeGradient"
WAITING_OPS = frozenset({*_STAGE_SIZES, *_QUEUE_OPS, _ACCUMULATOR_OP})
_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 2, 0.5  # A kernel that does not wait takes microseconds.


def waiting(node: Node, asking: Asking, limits_of: Callable[[Any], QueueLimits]) -> Waiting:
    """For one of WAITING_OPS."""
    if node.op in _STAGE_SIZES:
        return partial(_stage, node, asking(_STAGE_SIZES[node.op], node.attrs, ()))
    if node.op == _ACCUMULATOR_OP:
        return partial(_on_a_thread, is_ready=None)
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


def _on_a_thread(compute: Compute, inputs: Values, is_ready: Callable[[], bool] | None) -> Attempts:
    """Nothing can call the kernel off, so after a deadlock it goes on waiting."""
    outcome: Future[Values] = Future()

    def run() -> None:
        try:
            outcome.set_result(compute(inputs))
        except Exception as error:
            outcome.set_exception(error)

    def start() -> None:
        threading.Thread(target=run, name="tpusim-waiting-op", daemon=True).start()
        wait([outcome], _FIRST_LOOK_SECONDS)

    yield Attempt(start, is_ready)
    outputs: Values = yield Attempt(outcome.result, lambda: bool(wait([outcome], _LOOK_SECONDS).done))
    return outputs


def _stage(node: Node, size: Callable[[Values], Any], compute: Compute, inputs: Values) -> Attempts:
    if not node.op.endswith("Stage"):
        attempts = _on_a_thread if node.op in _BY_KEY else _once
        return attempts(compute, inputs, lambda: bool(size(inputs) > (inputs[0] if node.op == "StagePeek" else 0)))
    # A part of a tuple takes no room.
    is_bounded = node.attrs["capacity"] and (node.op == "Stage" or inputs[1].size == len(node.attrs["dtypes"]))
    attempts = _on_a_thread if node.attrs["memory_limit"] else _once
    return attempts(compute, inputs, (lambda: bool(size(inputs) < node.attrs["capacity"])) if is_bounded else None)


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
