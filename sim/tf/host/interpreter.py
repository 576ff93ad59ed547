"""Choosing how the host runs each node."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from tpusim.channels.faults import CompileError, RuntimeFault
from tpusim.channels.findings import Code, Finding
from tpusim.channels.messages import StandIn
from tpusim.devices.core.protocol import Stations
from tpusim.devices.cost.network import host_op_seconds
from tpusim.devices.cost.time_by_place import Kind, Span
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.devices.machine.requests import OPAQUE, Effect, Footprint, Moment, Task
from tpusim.runtime.session import Session
from tpusim.tf import extra
from tpusim.tf.graph.calls import CALL_OPS, CASE_OPS, IF_OPS, WHILE_OPS, called_functions, callee, has_state
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.embedding_ops import ENGINE_CONTAINER
from tpusim.tf.graph.ir import Body, Function, Graph, Node, Ref
from tpusim.tf.graph.ops import is_stateful
from tpusim.tf.graph.vocabulary import VARIABLE_READS
from tpusim.tf.host.callback_hosts import CallbackHosts, Callbacks
from tpusim.tf.host.clusters import ClusterCompiler, find_cluster
from tpusim.tf.host.control_flow import MERGE, SWITCH, XLA_MERGE, function_kernel
from tpusim.tf.host.dataflow import Blocking, Immediate, Kernel, Schedule, Timed, Values, needed_nodes
from tpusim.tf.host.embedding import EmbeddingEngine
from tpusim.tf.host.event_writers import WRITER_OPS, needs_tensorflows_writers, writer_kernel
from tpusim.tf.host.launch_ops import LaunchOps, fallback_names
from tpusim.tf.host.launching import Launcher
from tpusim.tf.host.staging import STAGING_OPS, staging_kernel
from tpusim.tf.host.state import HostState
from tpusim.tf.host.staying import Readers, receiving_stand_ins
from tpusim.tf.host.tpu_system import TpuSystem
from tpusim.tf.host.transfers import TRANSFER_OPS, Transfer, host_of, place_of, program_key, transfer_kernel
from tpusim.tf.host.variables import Variable, variable_footprint
from tpusim.tf.kernels import find_kernel, lists
from tpusim.tf.kernels.printing import print_text
from tpusim.tf.lowering.host import MAX_TENSOR_BYTES, Evaluator, NoBuiltInKernel, can_evaluate, too_large
from tpusim.tf.lowering.values import pads_strings
from tpusim.tf.passes.assignment import serialized_topology

if TYPE_CHECKING:
    from tpusim.tf.host.from_tensorflow.kernels import Kernels
    from tpusim.tf.host.from_tensorflow.session_kernels import SessionKernels
    from tpusim.tf.host.from_tensorflow.waiting import Attempts

_PASS_THROUGH = ("Identity", "IdentityN", "PlaceholderWithDefault", "Snapshot", "StopGradient")
_SYSTEM_OPS = ("ConfigureDistributedTPU", "ShutdownDistributedTPU")
_NOTHING_TO_DO = ("DisableCopyOnRead", "NoOp")
FREE_OPS = (
    *_PASS_THROUGH,
    *_NOTHING_TO_DO,
    "ShutdownDistributedTPU",
    "Const",
    "HostConst",
    "VarHandleOp",
    "_ProgramKey",
)
_MAY_BLOCK = ("IteratorGetNext", "PyFunc", "QueueEnqueue")  # On what another thread of the script does.
_OUR_OWN = ("_Arg", "_Execute", "_ProgramKey")


class Interpreter:
    """Makes schedules for one split graph. Whatever the host cannot run is reported before anything runs."""

    def __init__(
        self, graph: Graph, session: Session, callbacks: Callbacks, own: "SessionKernels | None" = None
    ) -> None:
        """`own` is for a step of a TensorFlow 1 Session, which has its own resources."""
        self.compiler = ClusterCompiler(graph, session, own.programs if own else None)
        self._own = own
        self._graph = graph
        self._session = session
        self._state = session.state(HostState)
        self._callbacks = callbacks
        # A recording needs the values.
        self._stations = session.cores if isinstance(session.cores, Stations) and not session.harness.observer else None
        self._evaluator = own.evaluator if own else Evaluator(seed=session.settings.seed)
        self._functions: dict[str, Schedule] = {}
        self._problems: list[Finding] = []
        self._launch_ops = LaunchOps(self.compiler, session)
        self._fallbacks = cache(fallback_names)
        self._needs_tensorflows_writers = cache(lambda: needs_tensorflows_writers(graph))

    def schedule(self, nodes: Sequence[Node], given: Sequence[Ref], results: Sequence[Ref]) -> Schedule:
        return self._checked(self._schedule(self._graph, nodes, given, results))

    def for_step(self, graph: Graph) -> "Interpreter":
        """For what clustering made of a part of this graph. Random ops go on where they were."""
        if graph is self._graph:
            return self
        other = Interpreter(graph, self._session, self._callbacks, self._own)
        other._evaluator, other._needs_tensorflows_writers = self._evaluator, self._needs_tensorflows_writers
        return other

    def _schedule(self, body: Body, nodes: Sequence[Node], given: Sequence[Ref], results: Sequence[Ref]) -> Schedule:
        readers = None
        if self._stations and self._callbacks.copied:
            readers = Readers(nodes, results, self._graph, self._callbacks, self._session.tpu)
        return Schedule(nodes, given, results, partial(self._kernel, body, readers))

    def _checked(self, schedule: Schedule) -> Schedule:
        if self._problems:
            problems, self._problems, self._functions = self._problems, [], {}
            raise CompileError(*dict.fromkeys(problems))
        return schedule

    def _function(self, function: Function) -> Schedule:
        if function.name not in self._functions:
            given = [Ref(argument.name) for argument in function.arguments]
            effects = (node.name for node in function.nodes if has_state(node, self._graph))
            nodes = needed_nodes(
                function, [*(ref.node for ref in function.results), *function.control_results, *effects], given
            )
            self._functions[function.name] = self._schedule(function, nodes, given, function.results)
        return self._functions[function.name]

    def _kernel(self, body: Body, readers: Readers | None, node: Node) -> Kernel:
        graph, session = self._graph, self._session
        cluster = find_cluster(node, graph)
        if cluster and node.op != "_XlaCompile":
            self.compiler.note_ops(cluster)
            hosts = {session.tpu.devices[core].host for core in cluster.cores}
            staying = {host: readers.staying(node, host) for host in hosts} if readers and node.op == "_Execute" else {}
            return Blocking(Launcher(node, cluster, self.compiler, session, staying).run)
        if node.op in CALL_OPS and node.attrs["f"].name in self._fallbacks(body):
            return Blocking(partial(self._fall_back, node, graph.functions[node.attrs["f"].name]))
        if node.op not in _OUR_OWN and node.op not in graph.functions:
            self._state.placement["host"].add(node.op)
        if node.op in IF_OPS | CASE_OPS | WHILE_OPS or callee(node, graph):
            functions = [self._function(function) for function in called_functions(node, graph)]
            return function_kernel(node, functions, session.settings.max_iterations)
        if embedding_kernel := session.state(EmbeddingEngine).blocking_kernel(node):
            return embedding_kernel
        if node.op in TRANSFER_OPS:
            return self._transfer_kernel(node, readers)
        if cluster:
            return self._launch_ops.compile_kernel(node, cluster)
        if node.op == "_XlaRun":
            return self._launch_ops.run_kernel(node)
        if kernel := {"Switch": SWITCH, "Merge": MERGE, "_XlaMerge": XLA_MERGE}.get(node.op):
            return kernel
        if resource_kernel := self._resource_kernel(node):
            return resource_kernel
        if free := self._free_op(node):
            return Immediate(lambda inputs, at: (free(inputs), at))
        dtypes = [body.dtype(ref) for ref in node.inputs]
        compute = self._compute(node, dtypes, readers)
        if is_stateful(node.op) or DType.RESOURCE in dtypes:
            if (turns := self._state.turns) and any(part in node.op for part in _MAY_BLOCK):
                compute = partial(turns.aside, compute)
            theirs = self._own or self._state.tensorflow_kernels
            if theirs and (waiting := theirs.waiting(node)):
                return Blocking(partial(self._when_ready, partial(waiting, compute), node, str(node.origin)))
            return Blocking(partial(self._in_turn, compute, node, str(node.origin)))
        return Immediate(lambda inputs, at: self._timed(node, inputs, compute(inputs), at))

    def _transfer_kernel(self, node: Node, readers: Readers | None) -> Kernel:
        kernel = transfer_kernel(node, self._session.tpu)
        if self._stations and host_of(node) and TRANSFER_OPS[node.op] is Transfer.receive:
            return receiving_stand_ins(kernel, node, readers, self._stations)
        return kernel

    def _fall_back(self, node: Node, function: Function, inputs: Values, at: Moment) -> Task[Timed]:
        """Scheduled on first use, so that its ops count as the host's only if they run there."""
        self._state.placement["host"].add(node.op)
        return self._checked(self._function(function)).run(inputs, at)

    def _resource_kernel(self, node: Node) -> Kernel | None:
        """A script's own staging areas and writers are TensorFlow's, so they stay on its kernels."""
        if self._state.is_in_script:
            return None
        if node.op in STAGING_OPS:
            return staging_kernel(node, self._state.resources)
        if node.op in WRITER_OPS and not self._needs_tensorflows_writers():
            return writer_kernel(node, self._state.resources)
        return None

    def _free_op(self, node: Node) -> Callable[[Values], Values] | None:
        """Ops that do no work, so take no time."""
        if node.op in _PASS_THROUGH:
            return lambda inputs: inputs
        if node.op in _SYSTEM_OPS:
            return partial(self._reset_system, node)
        if node.op in _NOTHING_TO_DO:
            return lambda inputs: ()
        if node.op in ("Const", "HostConst"):
            return lambda inputs: [_constant(node)]
        if node.op == "VarHandleOp":
            owner = self._state if node.text("container") == ENGINE_CONTAINER else self._own or self._state
            return lambda inputs: [owner.variables.lookup(node)]
        if node.op == "_ProgramKey":
            return lambda inputs: [program_key(self._session.machine.new_scope())]
        return None

    def _reset_system(self, node: Node, inputs: Values) -> Values:
        system = self._session.state(TpuSystem)
        (system.shut_down if node.op == "ShutdownDistributedTPU" else system.initialize)()
        return [np.array(serialized_topology(self._session.tpu), object)][: len(node.dtypes)]

    def _compute(self, node: Node, dtypes: Sequence[DType], readers: Readers | None) -> Callable[[Values], Values]:
        variables = self._state.variables
        if DType.VARIANT in (*dtypes, *node.dtypes):
            # Any of TensorFlow's kernels may take a variant, so where it is installed it makes them all.
            is_ours = node.op in lists.OPS and not extra.is_available()
            return partial(lists.run_list_op, node) if is_ours else self._on_tensorflow(node, dtypes)
        match node.op:
            case "ReadVariableOp":
                return lambda inputs: [variables.read(node, inputs[0])]
            case "AssignVariableOp":
                return lambda inputs: variables.assign(node, *inputs)
            case "VarIsInitializedOp":
                return lambda inputs: [np.asarray(inputs[0].mirror is not None)]
            case "DestroyResourceOp":
                return lambda inputs: variables.clear(inputs[0])
            case "PrintV2" | "Print":
                return partial(_print, node)
            case "PyFunc" | "PyFuncStateless" if self._callbacks.has(node):
                staying = readers.staying(node, self._callbacks.host_of(node)) if readers else ()
                return self._session.state(CallbackHosts).kernel(self._callbacks, node, staying)
        if compute := self._session.state(EmbeddingEngine).computation(node):
            return compute
        if kernel := find_kernel(node.op, node.dtypes):
            return partial(kernel, node)
        if not can_evaluate(node.op):
            return self._on_tensorflow(node, dtypes)
        return partial(self._evaluate, node, cache(lambda: self._kernels().kernel(node, self._graph, dtypes)))

    def _kernels(self) -> "Kernels":
        from tpusim.tf.host.from_tensorflow.kernels import Kernels

        session, state = self._session, self._state
        state.tensorflow_kernels = state.tensorflow_kernels or Kernels(session.machine.heap, session.settings.seed)
        return self._own or state.tensorflow_kernels

    def _on_tensorflow(self, node: Node, dtypes: Sequence[DType]) -> Callable[[Values], Values]:
        if problem := _cannot_run(node, self._state.is_in_script) or self._kernels().why_not(node, self._graph):
            code = "" if extra.is_available() else Code.NEEDS_TENSORFLOW
            if pads_strings(node):
                code = Code.PADDED_STRINGS
            (cause, remedy), place = problem, place_of(node)
            self._problems.append(CompileError.finding(f"{place} {cause}", remedy, [place], code=code))
            return lambda inputs: ()
        return self._kernels().kernel(node, self._graph, dtypes)

    def _evaluate(self, node: Node, theirs: Callable[[], Callable[[Values], Values]], inputs: Values) -> Values:
        variables = self._state.variables
        arrays = [variables.value(value) if isinstance(value, Variable) else value for value in inputs]
        try:
            outputs, updates = self._evaluator.evaluate(node, arrays)
        except NoBuiltInKernel:
            if not extra.is_available():
                raise
            return theirs()(inputs)
        except MemoryError:
            raise RuntimeFault(
                f"{node.origin} needs more memory than this machine has.", places=[node.origin]
            ) from None
        for position, value in updates.items():
            variables.assign(node, inputs[position], value)
        return outputs

    def _in_turn(
        self, compute: Callable[[Values], Values], node: Node, place: str, inputs: Values, at: Moment
    ) -> Task[Timed]:
        outputs, at = yield Effect(at, partial(compute, inputs), place, _footprint(node.op, inputs))
        return self._timed(node, inputs, outputs, at)

    def _when_ready(
        self, begin: Callable[[Values], "Attempts"], node: Node, place: str, inputs: Values, at: Moment
    ) -> Task[Timed]:
        attempts, result, footprint = begin(inputs), None, _footprint(node.op, inputs)
        while True:
            try:
                action, is_ready = attempts.send(result)
            except StopIteration as stop:
                return self._timed(node, inputs, stop.value, at)
            result, at = yield Effect(at, action, place, footprint, is_ready)

    def _timed(self, node: Node, inputs: Values, outputs: Values, at: Moment) -> Timed:
        nbytes = sum(value.nbytes for value in (*inputs, *outputs) if isinstance(value, (np.ndarray, StandIn)))
        ends_at = at.after(host_op_seconds(nbytes, self._session.tpu.chip))
        if timeline := self._session.machine.ledger.timeline:
            timeline.add_to_host(host_of(node), Span(Kind.HOST_OP, place_of(node), at.seconds, ends_at.seconds, nbytes))
        return outputs, ends_at


def _constant(node: Node) -> Array:
    """One repeated value takes no memory until an op works on it."""
    value: Array = node.attrs["value"]
    if value.nbytes > MAX_TENSOR_BYTES:
        raise too_large(node, ArrayType.of(value))
    return value


def _footprint(op: str, inputs: Values) -> Footprint:
    """The order of printed lines, or of random draws, is no fault of a program."""
    if any(isinstance(value, Variable) for value in inputs):
        return variable_footprint(inputs, writes=op not in VARIABLE_READS)
    return Footprint() if op in ("Assert", "Print", "PrintV2") or "Random" in op else OPAQUE


def _print(node: Node, inputs: Values) -> Values:
    print_text(node, inputs)
    return inputs[: len(node.dtypes)]


def _cannot_run(node: Node, is_in_script: bool) -> tuple[str, str] | None:
    """Why an op that has no kernel of ours cannot be given to TensorFlow either, and the remedy."""
    if "PyFunc" in node.op and not is_in_script:
        return "calls Python code that a graph file does not hold.", "run the script that made it."
    if node.op == "Placeholder":
        return "is inside a function, where it cannot be fed.", "make it an argument."
    if not extra.is_available():
        return "runs on the host, and tpusim has no built-in kernel for it.", f"{extra.INSTALL_EXTRA}."
    return None
