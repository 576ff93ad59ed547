"""Running the script's functions that hold a TPU cluster."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from tpusim.borrowed import private
from tpusim.borrowed.private import Compiled, Runner, Tensor, calling_line
from tpusim.borrowed.tensors import Resource, host_value, tensorflow_value, twin_of
from tpusim.channels.faults import Fault, Finding
from tpusim.devices.faults import CompileError, RuntimeFault
from tpusim.frontends.graphs import GraphProgram
from tpusim.frontends.tensorflow.errors import catchable
from tpusim.frontends.tensorflow.graphs import ClusterNames, calling, read_functions
from tpusim.frontends.tensorflow.placement import Placement
from tpusim.frontends.tensorflow.resources import Resources
from tpusim.frontends.tensorflow.retraces import Retraces
from tpusim.frontends.tensorflow.string_inputs import StringInputs
from tpusim.graph.dtypes import DType
from tpusim.graph.ir import Graph, Ref
from tpusim.host.transfers import TRANSFER_OPS
from tpusim.session import Session

_NEED_THE_SLICE = frozenset({"TPUReplicateMetadata", *TRANSFER_OPS})


class _Program:
    """One traced function, after the passes."""

    def __init__(self, session: Session, graph: Graph) -> None:
        *inputs, call = graph.nodes
        self.input_dtypes = [node.dtypes[0] for node in inputs]
        self.output_dtypes = call.dtypes
        self._inputs = call.inputs
        self._outputs = [Ref(call.name, slot) for slot in range(len(call.dtypes))]
        self._targets = [call.name]
        self._program = GraphProgram(session, graph, {})

    def run(self, values: Sequence[Any]) -> Sequence[Any]:
        return self._program.evaluate(dict(zip(self._inputs, values, strict=True)), self._outputs, self._targets)


class Calls:
    def __init__(self, session: Session, resources: Resources, placement: Placement, every_function: bool) -> None:
        self.strings = StringInputs()
        self.retraces = Retraces()
        self._session = session
        self._resources = resources
        self._placement = placement
        self._every_function = every_function
        self._needs_slice: WeakKeyDictionary[Compiled, bool] = WeakKeyDictionary()
        self._programs: WeakKeyDictionary[Compiled, dict[bool, _Program]] = WeakKeyDictionary()
        self._clusters = ClusterNames()
        self._turn = threading.RLock()  # The machine runs one task at a time.
        self._is_running = False

    def choose(self, function: Compiled, inputs: Sequence[Tensor]) -> Runner | None:
        """What runs this call, or None to leave it to TensorFlow."""
        if function not in self._needs_slice:
            ops = {node.op for definition in private.definitions(function) for node in definition.node_def}
            self._needs_slice[function] = not _NEED_THE_SLICE.isdisjoint(ops)
        if self._needs_slice[function]:
            return partial(self._call, function, False)
        if not self._is_running and (self._every_function or self._placement.is_on_tpu):
            return partial(self._call, function, self._placement.is_on_tpu)
        for tensor in inputs:
            self._resources.lend(tensor)
        return None

    def _call(self, function: Compiled, must_compile: bool, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with self._turn:
            if self._is_running:
                raise RuntimeFault(
                    f"A TPU step was called ({calling_line()}) from Python code that another step is waiting for.\n"
                    "  fix: call it after that step has returned."
                )
            self._is_running = True
            try:
                return self._run(self._program(function, must_compile, inputs), inputs)
            except Fault as fault:
                raise self._for_script(fault, function) from None
            finally:
                self._is_running = False

    def _program(self, function: Compiled, must_compile: bool, inputs: Sequence[Tensor]) -> _Program:
        programs = self._programs.setdefault(function, {})
        if must_compile not in programs:
            traces = private.traces(function)
            library, entry = read_functions(traces, self._clusters, keep_must_compile=self._every_function)
            variables = [private.variable_spec(each) if each.dtype == tf.resource else None for each in inputs]
            graph = calling(library, entry, variables, must_compile=must_compile)
            programs[must_compile] = _Program(self._session, graph)
            self._note_remote_prints(graph)
            for finding in self.retraces.compiling(traces[0].graph):
                self._session.machine.ledger.note(finding)
        return programs[must_compile]

    def _run(self, program: _Program, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        heap = self._session.machine.heap
        values = [
            self._resources.find(tensor) if dtype is DType.RESOURCE else host_value(tensor, dtype, heap)
            for tensor, dtype in zip(inputs, program.input_dtypes, strict=True)
        ]
        return [
            tensorflow_value(
                twin_of(value, heap) if dtype is DType.RESOURCE and not isinstance(value, Resource) else value, dtype
            )
            for value, dtype in zip(program.run(values), program.output_dtypes, strict=True)
        ]

    def _for_script(self, fault: Fault, function: Compiled) -> BaseException:
        cause = fault.__cause__
        if cause and type(cause) is tf.errors.OutOfRangeError:  # How a script learns that its data has ended.
            return cause
        if isinstance(fault, CompileError):
            fault = self.strings.explain(fault, (trace.graph for trace in private.traces(function)))
        self._session.note_fault(fault)
        return catchable(fault)

    def _note_remote_prints(self, graph: Graph) -> None:
        tpu = self._session.tpu
        for node in (node for function in graph.functions.values() for node in function.nodes):
            if tpu.num_hosts > 1 and node.op == "PrintV2" and "_tpu_replicate" in node.attrs:
                message = (
                    f"{node.origin} prints once for each replica, on that replica's host. On {tpu.name} the text would "
                    f"be spread over the logs of {tpu.num_hosts} machines; here it all appears together.\n"
                    "  fix: to see it on one machine, return the value from the step and print it there."
                )
                self._session.machine.ledger.note(Finding("remote_print", message))
