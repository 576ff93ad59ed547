"""Calls, branches and loops on the host."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from tpusim.channels.faults import endless_loop
from tpusim.devices.hlo.types import Array
from tpusim.devices.machine.requests import Moment, Task
from tpusim.tf.graph.calls import CASE_OPS, IF_OPS, WHILE_OPS
from tpusim.tf.graph.ir import Node
from tpusim.tf.host.dataflow import DEAD, Blocking, Immediate, Schedule, Timed, Values


def function_kernel(node: Node, functions: Sequence[Schedule], max_iterations: int | None) -> Blocking:
    """`functions` are those that the node calls, in the order of `called_functions`."""

    def branch(inputs: Values, at: Moment) -> Task[Timed]:
        return functions[0 if _is_true(inputs[0]) else 1].run(inputs[1:], at)

    def case(inputs: Values, at: Moment) -> Task[Timed]:
        index = int(inputs[0])
        return functions[index if 0 <= index < len(functions) else -1].run(inputs[1:], at)

    def loop(state: Values, at: Moment) -> Task[Timed]:
        condition, body = functions
        for iteration in count():
            (goes_on,), at = yield from condition.run(state, at)
            if not _is_true(goes_on):
                return state, at
            if iteration == max_iterations:
                break
            state, at = yield from body.run(state, at)
        raise endless_loop("The host", str(node.origin), iteration)

    for ops, run in ((IF_OPS, branch), (CASE_OPS, case), (WHILE_OPS, loop)):
        if node.op in ops:
            return Blocking(run)
    return Blocking(functions[0].run)


def _is_true(predicate: Array) -> bool:
    """TensorFlow's rule: a scalar is true if it is not zero or empty, and any other tensor if it has elements."""
    return bool(predicate.item()) if predicate.ndim == 0 else predicate.size > 0


def _switch(inputs: Values, at: Moment) -> Timed:
    value, predicate = inputs
    return ([DEAD, value] if predicate else [value, DEAD]), at


def _merge(inputs: Values, at: Moment) -> Timed:
    index = next(index for index, value in enumerate(inputs) if value is not DEAD)
    return [inputs[index], np.asarray(index, np.int32)], at


SWITCH = Immediate(_switch)
MERGE = Immediate(_merge)
XLA_MERGE = Immediate(lambda inputs, at: (_merge(inputs, at)[0][:1], at))
