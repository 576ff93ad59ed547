"""Each kind of op as nodes. Islands, launches and replicas are laid out flat, and other regions become functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tpusim.devices.hardware.slices import Slice
from tpusim.tf.dialect.nodes import dtypes_of, internal_attrs, node_of
from tpusim.tf.dialect.operations import Block, Operation
from tpusim.tf.graph.calls import CALL_OPS
from tpusim.tf.graph.ir import FunctionRef, Node, Ref
from tpusim.tf.graph.ops import make_constant, signature
from tpusim.tf.graph.order import last_nodes
from tpusim.tf.graph.verify import function_type
from tpusim.tf.graph.vocabulary import CLUSTER, ORDINAL_PLACEHOLDER
from tpusim.tf.mlir.effects import CORES, EXECUTE_OPS, Order, effects_of, resource_effects
from tpusim.tf.mlir.functions import Functions
from tpusim.tf.mlir.gathering import with_clusters_together
from tpusim.tf.mlir.launches import KEY_PLACEHOLDER
from tpusim.tf.mlir.replicas import (
    MAX_REPLICAS,
    REPLICA,
    Replica,
    Replication,
    cluster_attrs,
    execution_ids,
    exported_replicas,
)
from tpusim.tf.mlir.scope import Context, Scope
from tpusim.tf.passes.clustering.vocabulary import MUST_COMPILE
from tpusim.tf.passes.edit import Library, identity_n, outputs, unique

# The ops that a graph spells otherwise. A layout is no matter to a simulated core.
_RENAMED = {
    "arith.constant": "Const",
    "tensor.cast": "Identity",
    "tf.TPUCompileSucceededAssert": "NoOp",
    "tf.TPUCopyWithLayout": "Identity",
    "tf.TPUReshardVariables": "NoOp",
}
_CALLEES = {"func.call": "callee", "tf.LegacyCall": "f", "tf_device.launch_func": "func"}
_REGIONS = {"tf.IfRegion": ("then_branch", "else_branch"), "tf.WhileRegion": ("cond", "body"), "tf.CaseRegion": ()}


class Importer:
    def __init__(self, module: Operation, tpu: Slice, library: Library) -> None:
        self.functions = Functions(module, library, self.block)
        self._tpu, self._library = tpu, library
        self._readers: Mapping[str, Callable[[Operation, Scope, Context], None]] = {
            "tf_executor.graph": self._graph,
            "tf_executor.island": self._island,
            "tf_executor.NextIteration.Source": _start_iteration,
            "tf_executor.NextIteration.Sink": _end_iteration,
            "tf_device.launch": self._launch,
            "tf_device.parallel_execute": self._parallel_execute,
            "tf_device.replicate": self._replicate,
            "tf_device.cluster": self._cluster,
            "tf_device.cluster_func": self._cluster,
            **dict.fromkeys(_CALLEES, self._call),
            **dict.fromkeys(_REGIONS, self._control_flow),
        }

    def block(self, block: Block, scope: Scope, context: Context) -> Sequence[Ref]:
        """Returns the values that it ends with."""
        *operations, last = block.operations
        for operation in operations if context.on_core else with_clusters_together(operations):
            self._readers.get(operation.name, self._plain)(operation, scope, _own_context(operation, context))
        scope.must_run += scope.controls(last.operands)
        return scope.refs(last.operands)

    def _graph(self, operation: Operation, scope: Scope, context: Context) -> None:
        inner = replace(context, exported=exported_replicas(operation, self._tpu))
        scope.bind(operation.results, self.block(operation.regions[0], scope, inner))

    def _island(self, operation: Operation, scope: Scope, context: Context) -> None:
        waits, start = unique((*context.waits, *scope.controls(operation.operands))), len(scope.added)
        inner = replace(context, order=Order(), waits=waits)
        refs = self.block(operation.regions[0], scope, inner)
        inside = scope.added[start:]
        if waits and not {ref.node for ref in refs} <= set(inside):  # What it only passes on must wait too.
            dtypes = dtypes_of(operation, operation.results)
            scope.put(passing := identity_n(scope.name_for(operation, context), refs, dtypes, waits))
            refs, inside = outputs(passing), scope.added[start:]
        ends = [node.name for node in last_nodes([scope.nodes[name] for name in inside])]
        scope.bind(operation.results, refs, ends or (*waits, *(ref.node for ref in refs)))
        if len(inside) > 1:  # An island gives its values only once all its effects have happened.
            scope.tokens |= {each: tuple(inner.order.last()) for each in operation.results[:-1]}

    def _launch(self, operation: Operation, scope: Scope, context: Context) -> None:
        scope.bind(operation.results, self.block(operation.regions[0], scope, context))

    def _parallel_execute(self, operation: Operation, scope: Scope, context: Context) -> None:
        forks, refs = [], list[Ref]()
        for block in operation.regions:
            forks.append(context.order.fork())
            refs += self.block(block, scope, replace(context, order=forks[-1], beside=operation))
        context.order.join(forks)
        scope.bind(operation.results, refs)

    def _replicate(self, operation: Operation, scope: Scope, context: Context) -> None:
        count, (block,) = operation.attrs["n"], operation.regions
        if context.replica or context.on_core:
            raise operation.error("is inside a cluster or another replicate, and they cannot nest")
        if count > MAX_REPLICAS:
            raise operation.error(f"has {count} replicas, and the limit is {MAX_REPLICAS}")
        group = Replication.of(operation.walk(), count, self._tpu, operation.attrs.get("devices", {}))
        inputs, listed = scope.refs(operation.operands), operation.attrs["operandSegmentSizes"][0]
        context = replace(context, waits=(*context.waits, *scope.controls(operation.operands)))
        forks, results = [], []
        for number in range(count):
            scope.bind(block.arguments, (*inputs[number:listed:count], *inputs[listed:]))
            forks.append(context.order.fork())
            results.append(self.block(block, scope, replace(context, order=forks[-1], replica=Replica(group, number))))
        context.order.join(forks)
        scope.bind(operation.results, [ref for each in zip(*results, strict=True) for ref in each])

    def _cluster(self, operation: Operation, scope: Scope, context: Context) -> None:
        if context.on_core:
            raise operation.error("is inside another cluster, and clusters cannot nest")
        launch, on_core = scope.launch_of(operation, context), Context(on_core=True)
        if operation.regions:
            context = replace(context, waits=(*context.waits, *scope.controls(operation.captured())))
            inputs = scope.refs(self.functions.passed(operation, scope))
            function = scope.function_of(launch) or self.functions.outlined(operation, ["cluster"], scope, on_core)[0]
        else:
            inputs = scope.refs(operation.operands)
            function = self.functions.called(operation.attrs["func"], operation, on_core)
        dtypes = dtypes_of(operation, operation.results)
        if function_type(function) != (tuple(scope.nodes[ref.node].dtypes[ref.slot] for ref in inputs), dtypes):
            raise operation.error("does not have the types of the function that it runs")
        # It holds the place of this replica's share of the launch until the scope is finished.
        part = Node(scope.names.fresh("launch"), "_TPUReplicate", inputs, dtypes=dtypes, source=operation.source)
        scope.add(part, operation, context, {CORES: True} | resource_effects(inputs, scope.nodes, writes=True))
        scope.add_part(launch, part.name, operation, function, cluster_attrs(operation), context)

    def _call(self, operation: Operation, scope: Scope, context: Context) -> None:
        function = self.functions.called(operation.attrs[_CALLEES[operation.name]], operation, context)
        name, inputs = scope.name_for(operation, context), scope.refs(operation.operands)
        attrs, dtypes = internal_attrs(operation.attrs), dtypes_of(operation, operation.results)
        self._add(Node(name, function.name, inputs, (), attrs, dtypes, "", operation.source), operation, scope, context)

    def _control_flow(self, operation: Operation, scope: Scope, context: Context) -> None:
        op, name = operation.name.removeprefix("tf.").removesuffix("Region"), scope.name_for(operation, context)
        roles = _REGIONS[operation.name] or [f"branch_{index}" for index in range(len(operation.regions))]
        stem = "".join(each if each.isalnum() else "_" for each in name)
        functions = self.functions.outlined(operation, [f"{stem}_{role}" for role in roles], scope, context)
        passed = self.functions.passed(operation, scope)
        whole = replace(operation, operands=(*operation.operands, *passed), attrs=dict(operation.attrs))
        if op == "While":  # What it captures goes round with its own values.
            condition, body = functions
            own = len(operation.operands)
            if condition.results[1:] not in ((), tuple(Ref(each.name) for each in condition.arguments[:own])):
                raise operation.error("has a condition that changes the loop's values. Compute them in the body")
            carried = (*body.results, *(Ref(each.name) for each in body.arguments[own:]))
            functions = [replace(condition, results=condition.results[:1]), replace(body, results=carried)]
            whole.results = (*operation.results, *map(replace, passed))
        references = tuple(FunctionRef(self._library.add(each).name) for each in functions)
        whole.attrs |= {"branches": references} if op == "Case" else dict(zip(roles, references, strict=True))
        self._add(node_of(whole, _stateless(op, operation), name, scope.refs(whole.operands)), whole, scope, context)

    def _plain(self, operation: Operation, scope: Scope, context: Context) -> None:
        dialect, _, op = operation.name.partition(".")
        if operation.name not in _RENAMED and (dialect not in ("tf", "tf_executor") or operation.regions):
            raise operation.error("is not among the ops of TensorFlow's dialects that tpusim reads")
        name = scope.name_for(operation, context)
        if (value := _constant_value(operation, context)) is not None:
            constant = replace(make_constant(name, value), source=operation.source)
            self._add(constant, operation, scope, context)
            return
        op, own = _RENAMED.get(operation.name, _stateless(op, operation)), operation
        if op == "Cast" and len(set(dtypes_of(operation, (*operation.operands, *operation.results)))) == 1:
            op = "Identity"  # MLIR casts handles too, to change the shape that it declares.
        if operation.name in _RENAMED:
            own = replace(operation, operands=operation.operands[: op == "Identity"])
        node = node_of(own, op, name, scope.refs(own.operands))
        attrs = {key: self._with_functions(value, operation, context) for key, value in node.attrs.items()}
        self._add(replace(node, attrs=attrs), operation, scope, context)
        if op == KEY_PLACEHOLDER:
            scope.add_key(name, context)

    def _with_functions(self, value: Any, operation: Operation, context: Context) -> Any:
        if isinstance(value, tuple) and value and isinstance(value[0], FunctionRef):
            return tuple(self._with_functions(each, operation, context) for each in value)
        # The function of a SymbolicGradient may be an op.
        if not isinstance(value, FunctionRef) or not value.name or signature(value.name):
            return value
        return FunctionRef(self.functions.called(value, operation, context).name)

    def _add(self, node: Node, operation: Operation, scope: Scope, context: Context) -> None:
        attrs = dict(node.attrs)
        tag, target = attrs.pop("_replication_info", None), attrs.pop("_xla_compile_device_type", None)
        if context.on_core:
            attrs.pop(CLUSTER, None)
        elif isinstance(tag, bytes):
            attrs[CLUSTER] = tag
        elif target is not None and CLUSTER not in attrs and (node.op in CALL_OPS or operation.name in _CALLEES):
            attrs[MUST_COMPILE] = True
        if node.op in EXECUTE_OPS and context.replica:
            attrs[REPLICA] = context.replica.number
        node = replace(node, attrs=attrs, device=context.device)
        effects = effects_of(node, scope.nodes, self._library.graph)
        if CORES in effects and context.replica and node.op not in EXECUTE_OPS:
            raise operation.error("launches a cluster for one replica alone. Put the replicate around the cluster")
        scope.add(node, operation, context, effects)


def _start_iteration(operation: Operation, scope: Scope, context: Context) -> None:
    """MLIR has no cycles, so a NextIteration is two ops. Here its token stands for the node."""
    value = operation.results[0]
    whole = replace(operation, operands=[value], results=[value])
    ref = scope.put(
        replace(node_of(whole, "NextIteration", scope.name_for(operation, context), ()), device=context.device)
    )
    scope.bind(operation.results, [ref, ref], [ref.node])


def _end_iteration(operation: Operation, scope: Scope, context: Context) -> None:
    token, value = scope.refs(operation.operands)
    node = scope.nodes[token.node]
    scope.nodes[node.name] = replace(node, inputs=(value,), control=scope.controls(operation.operands))


def _own_context(operation: Operation, context: Context) -> Context:
    """With what the op's attributes add."""
    if operation in context.exported:
        context = replace(context, replica=context.exported[operation])
    if found := execution_ids(operation, "p"):
        context = replace(context, beside=found[0])
    if device := operation.text("device"):
        context = replace(context, device=context.replica.device(device) if context.replica else device)
    return context


def _stateless(op: str, operation: Operation) -> str:
    return f"Stateless{op}" if op in ("Case", "If", "While") and operation.attrs.get("is_stateless") is True else op


def _constant_value(operation: Operation, context: Context) -> np.ndarray[Any, Any] | np.generic | None:
    """For the ops that the bridge adds, and whose values are known here."""
    match operation.name.removeprefix("tf."), context.replica:
        case "TPUDummyInput", _:  # A replica adds these zeros to the one copy of a value that the host sends.
            attrs = node_of(operation, "TPUDummyInput", "", ()).attrs
            if not attrs["shape"].is_known:
                raise operation.error("has no static shape")
            return np.broadcast_to(np.zeros((), attrs["dtype"].numpy), attrs["shape"].dims)
        case "TPUGetLayoutOp", _:
            return np.zeros(0, np.int64)
        case op, Replica() as replica if op == ORDINAL_PLACEHOLDER:
            core = node_of(operation, op, "", ()).attrs["logical_core"]
            if (ordinal := replica.ordinal(core)) is None:
                raise operation.error(f"names logical core {core}, which its replica lacks")
            return np.int64(ordinal)
    return None
