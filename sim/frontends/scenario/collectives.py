"""Which replica and core a piece of a step runs on, and how replicas exchange values."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.frontends.scenario.tensor import Tensor, as_outputs, integers
from tpusim.frontends.scenario.trace import EFFECTS, Trace, blaming, current_trace, mistake
from tpusim.frontends.scenario.values import to_array
from tpusim.tf.graph.dtypes import DType


def replica_id() -> Tensor:
    """This replica's number, a scalar int32."""
    trace = current_trace("tpusim.replica_id")
    name = trace.unique_name("replica_id")
    numbers = [
        trace.add_source(f"{name}/replica_{replica}", "Const", {"value": to_array(replica), "dtype": DType.INT32})
        for replica in range(trace.replicas)
    ]
    return Tensor(trace.replicated_input(name, numbers, ArrayType(np.dtype(np.int32), ())))


def logical_core(core: int) -> AbstractContextManager[None]:
    """Places the ops of a `with` block on that core of each replica."""
    trace = current_trace("tpusim.logical_core")
    trace.core_scope("tpusim.logical_core")
    trace.check_logical_core(core)
    return trace.placed_on(core)


def cross_replica_sum(value: Any, groups: Sequence[Sequence[int]] | None = None) -> Any:
    """The sum of a tensor, or of each tensor of a nest, over the replicas of this one's group (by default, all)."""
    trace = current_trace("tpusim.cross_replica_sum")
    return _exchange(trace, "CrossReplicaSum", value, _groups(trace, groups), lambda type_: ({}, type_))


def all_to_all(value: Any, split_axis: int, concat_axis: int, groups: Sequence[Sequence[int]] | None = None) -> Any:
    """Cuts a tensor into a block for each member of the group, and joins the blocks that arrive, in group order."""
    trace = current_trace("tpusim.all_to_all")
    table = _groups(trace, groups)
    count = table.shape[1]

    def plan(type_: ArrayType) -> tuple[dict[str, int], ArrayType]:
        split, concat = (normalize_axis_index(axis, type_.rank) for axis in (split_axis, concat_axis))
        if type_.shape[split] % count:
            raise ValueError(f"axis {split} of {type_} does not divide among {count} replicas")
        shape = list(type_.shape)
        shape[split] //= count
        shape[concat] *= count
        attrs = {"split_dimension": split, "concat_dimension": concat, "split_count": count}
        return attrs, ArrayType(type_.dtype, tuple(shape))

    return _exchange(trace, "AllToAll", value, table, plan)


def collective_permute(value: Any, pairs: Sequence[tuple[int, int]]) -> Any:
    """Sends a tensor along each (source, target) pair of replicas. A replica that is no target gets zeros."""
    trace = current_trace("tpusim.collective_permute")
    with blaming("the pairs"):
        table = to_array(pairs, np.dtype(np.int32))
    replicas = set(range(trace.replicas))
    if table.shape[1:] != (2,) or any(len(replicas.intersection(ends)) < len(table) for ends in table.T.tolist()):
        raise mistake(
            f"{pairs} are not (source, target) pairs of replicas 0 to {trace.replicas - 1} "
            "in which none sends twice or receives twice."
        )
    return _exchange(trace, "CollectivePermute", value, table, lambda type_: ({}, type_))


def _groups(trace: Trace, groups: Sequence[Sequence[int]] | None) -> Array:
    everyone = list(range(trace.replicas))
    with blaming("the groups"):
        rows = [everyone] if groups is None else [list(group) for group in groups]
        if sorted(member for row in rows for member in row) != everyone or len({len(row) for row in rows}) != 1:
            raise ValueError(f"{groups} must be of one size and hold each of replicas 0 to {everyone[-1]} once")
    return np.array(rows)


def _exchange(
    trace: Trace, op: str, value: Any, table: Array, plan: Callable[[ArrayType], tuple[dict[str, int], ArrayType]]
) -> Any:
    """`plan` gives the op's attributes and result type for an operand's type."""
    scope = trace.core_scope(op)
    operands, structure = as_outputs(value, op)
    results = []
    for operand in operands:
        with blaming(op):
            if op == "CrossReplicaSum" and operand.dtype is DType.BOOL:
                raise TypeError("booleans have no sum. Convert them with astype(np.int32)")
            attrs, type_ = plan(operand.type)
        inputs = [operand, integers(table)._output]
        results += scope.add(op, inputs, {"T": operand.dtype, **attrs}, types=[type_], chains=[EFFECTS])
    return structure.build(map(Tensor, results))
