"""A marked cluster runs as one, but TensorFlow may print the host's ops among its ops, even those that feed it."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Sequence
from graphlib import CycleError, TopologicalSorter

from tpusim.tf.dialect.operations import Operation, Value
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.vocabulary import CLUSTER, PARTITIONED_INPUTS, VARIABLE_READS
from tpusim.tf.mlir.effects import PASS_HANDLES_ON, Order

_NEVER_MEMBERS = ("Const", "VarHandleOp", *PARTITIONED_INPUTS)


def with_clusters_together(operations: Sequence[Operation]) -> Sequence[Operation]:
    """Each cluster comes as early as it can. What it has to wait for goes first, and all else keeps its order."""
    units: dict[Hashable, list[Operation]] = defaultdict(list)
    for each in operations:
        tag = each.text(CLUSTER) or each.text("_replication_info")
        is_member = tag and each.name.startswith("tf.") and _op(each) not in _NEVER_MEMBERS
        units[tag if is_member else each].append(each)
    if len(units) == len(operations):
        return operations
    groups = list(units.values())
    sorter = _needs(operations, {each: number for number, group in enumerate(groups) for each in group})
    try:
        sorter.prepare()
    except CycleError:  # A call that is given a variable may only read it.
        return operations
    ready, ordered = list[int](), list[Operation]()
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        sorter.done(number := heapq.heappop(ready))
        ordered += groups[number]
    return ordered


def _needs(operations: Sequence[Operation], unit_of: dict[Operation, int]) -> TopologicalSorter[int]:
    """An op needs its operands, and the earlier uses of the very same resource unless both only read it."""
    sorter = TopologicalSorter[int]()
    makers: dict[Value, int] = {}
    resources: dict[Value, list[tuple[Hashable, ...]]] = {}
    order = Order()
    for each in operations:
        unit, values = unit_of[each], (*each.operands, *each.captured())
        needed = [makers[value] for value in values if value in makers]
        used = [key for x in values if x.type.dtype is DType.RESOURCE for key in resources.get(x, [(x,)])]
        if _op(each) in PASS_HANDLES_ON:
            resources |= dict.fromkeys(each.results, used)
        elif not used and (name := each.text("shared_name")):
            resources |= {value: [("named", each.text("container"), name)] for value in each.results}
        else:
            effects = dict.fromkeys(used, _op(each) not in VARIABLE_READS)
            needed += map(int, order.waits(effects))
            order.record(str(unit), effects)
        sorter.add(unit, *(other for other in needed if other != unit))
        makers |= dict.fromkeys(each.results, unit)
    return sorter


def _op(operation: Operation) -> str:
    return operation.name.removeprefix("tf.")
