"""Staging areas: queues of tuples on the host, which last from step to step."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tpusim.channels.faults import RuntimeFault
from tpusim.devices.machine.requests import Effect, Footprint, Moment, Task
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Node
from tpusim.tf.host.dataflow import Blocking, Timed, Values
from tpusim.tf.host.resources import Resources

STAGING_OPS = frozenset({"Stage", "StageClear", "StagePeek", "StageSize", "Unstage"})


@dataclass(eq=False)
class StagingArea:
    """A limit of 0 is none. The first op that names an area sets its limits."""

    name: str
    capacity: int
    bytes_max: int
    tuples: deque[tuple[tuple[DType, ...], Values]] = field(default_factory=deque)

    def is_ready(self, node: Node, inputs: Values) -> bool:
        if node.op == "Stage":
            total = _nbytes(inputs) + sum(_nbytes(values) for _, values in self.tuples) if self.bytes_max else 0
            return total <= self.bytes_max and not 0 < self.capacity <= len(self.tuples)
        return node.op not in ("StagePeek", "Unstage") or len(self.tuples) > _index(inputs)

    def apply(self, node: Node, inputs: Values) -> Values:
        if node.op == "StageSize":
            return [np.asarray(len(self.tuples), np.int32)]
        if node.op == "StageClear":
            self.tuples.clear()
        elif node.op == "Stage":
            # A copy, because a caller may reuse the array that it fed.
            self.tuples.append((node.attrs["dtypes"], [v.copy() if isinstance(v, np.ndarray) else v for v in inputs]))
        else:
            dtypes, values = self.tuples.popleft() if node.op == "Unstage" else self.tuples[_index(inputs)]
            if dtypes != node.dtypes:
                wanted, held = (", ".join(map(str, each)) for each in (node.dtypes, dtypes))
                raise RuntimeFault(
                    f"{node.origin} takes ({wanted}), but '{self.name}' holds ({held}).", places=[node.origin]
                )
            return values
        return ()


def staging_kernel(node: Node, resources: Resources) -> Blocking:
    def make(name: str) -> StagingArea:
        return StagingArea(name, node.attrs["capacity"], node.attrs["memory_limit"])

    def run(inputs: Values, at: Moment) -> Task[Timed]:
        area = resources.lookup(StagingArea, node, make)
        if node.op == "Stage" and 0 < area.bytes_max < _nbytes(inputs):
            raise RuntimeFault(
                f"{node.origin} stages {_nbytes(inputs)} bytes, but '{area.name}' holds at most {area.bytes_max}.",
                remedy="raise its memory_limit.",
                places=[node.origin],
            )
        if node.op == "StagePeek" and (inputs[0].size != 1 or _index(inputs) < 0):
            raise RuntimeFault(f"{node.origin} needs one index of 0 or more, not {inputs[0]}.", places=[node.origin])
        action, is_ready = partial(area.apply, node, inputs), partial(area.is_ready, node, inputs)
        return (yield Effect(at, action, str(node.origin), Footprint(writes=frozenset({area})), is_ready))

    return Blocking(run)


def _index(inputs: Values) -> int:
    return int(inputs[0].item()) if inputs else 0


def _nbytes(values: Values) -> int:
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))
