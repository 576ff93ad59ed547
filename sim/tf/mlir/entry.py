"""A module's entry function as a graph, whose arguments are fed and whose results are fetched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tpusim.channels.faults import InputError
from tpusim.devices.hardware.chips import suggestion
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.types import Array
from tpusim.tf.dialect.operations import Operation, Value
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import FunctionRef, Graph, Node, Ref, Shape
from tpusim.tf.graph.ops import make_constant, make_node
from tpusim.tf.graph.verify import verify_graph
from tpusim.tf.graph.vocabulary import RUNS_FIRST
from tpusim.tf.mlir.compiled import as_clusters
from tpusim.tf.mlir.functions import argument_attrs, argument_dtype
from tpusim.tf.mlir.importer import Importer
from tpusim.tf.mlir.scope import Context, Scope
from tpusim.tf.mlir.text import read_module
from tpusim.tf.passes.edit import Library, unique


@dataclass(frozen=True)
class Entry:
    """All are names of nodes. `inputs` are the user's, under the names of their Placeholders."""

    graph: Graph
    inputs: Mapping[str, Array]
    outputs: Mapping[str, str]  # By the name under which each is reported.
    targets: Sequence[str]
    init: Sequence[str]


def read_entry(path: Path, tpu: Slice, name: str | None, inputs: Mapping[str, Array], init: Sequence[str]) -> Entry:
    """`name` is the function's, if the user chose one. `init` has names of functions or of nodes."""
    try:
        return _Reader(read_module(path), path, tpu, name, inputs).read(init)
    except RecursionError:
        raise InputError(f"{path}: The module nests too deeply to be read.") from None
    except MemoryError:
        raise InputError(f"{path}: The module does not fit in this machine's memory.") from None


def _choose(symbols: Mapping[str, Operation], path: Path, wanted: str | None) -> Operation:
    functions = {
        name: each for name, each in symbols.items() if each.name == "func.func" and each.regions[0].operations
    }
    public = [name for name, each in functions.items() if each.text("sym_visibility") in ("", "public")]
    for each in list(functions.values()):
        for exported in each.attrs.get("tf_saved_model.exported_names", ()):
            functions.setdefault(exported.decode(errors="replace"), each)
    default = "serving_default" if "serving_default" in functions and "main" not in functions else "main"
    name = wanted.removeprefix("@") if wanted else public[0] if len(public) == 1 else default
    if name not in functions:
        choice = f" Name one with --signature: {', '.join((public or list(functions))[:8])}." if functions else ""
        raise InputError(f"{path}: The module has no function @{name}.{suggestion(name, functions)}{choice}")
    return functions[name]


class _Reader:
    def __init__(
        self, module: Operation, path: Path, tpu: Slice, name: str | None, inputs: Mapping[str, Array]
    ) -> None:
        self._module, self._tpu, self._library = module, tpu, Library(Graph(()))
        self._importer = Importer(module, tpu, self._library)
        self._function = function = _choose(self._importer.functions.symbols, path, name)
        (self._block,) = function.regions
        self._arguments = [f"arg{index}" for index in range(len(self._block.arguments))]
        self._results = [f"out{index}" for index in range(len(self._block.operations[-1].operands))]
        self._scope = Scope(function, [*self._arguments, *self._results])
        self._first: list[str] = []
        self._inputs = self._by_argument(inputs)

    def _by_argument(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """An argument also goes by the name that it had in its graph."""
        listed = self._function.attrs.get("tf.entry_function")
        names = listed.get("inputs") if isinstance(listed, dict) else None
        aliases: dict[str, str] = {}
        if isinstance(names, bytes):
            for alias, argument in zip(names.decode(errors="replace").split(","), self._arguments, strict=False):
                aliases |= dict.fromkeys((alias.removesuffix(":0"), f"{alias.removesuffix(':0')}:0"), argument)
        found: dict[str, Array] = {}
        for key, value in inputs.items():
            if (name := key if key in self._arguments else aliases.get(key, key)) in found:
                raise InputError(f"The inputs give '{name}' twice, under two of its names.")
            found[name] = value
        return found

    def read(self, init: Sequence[str]) -> Entry:
        scope, context = self._scope, Context()
        for index, value in enumerate(self._block.arguments):
            scope.values[value] = self._argument(index, value)
        arguments = dict(zip(self._arguments, scope.refs(self._block.arguments), strict=True))
        results = dict(zip(self._results, self._importer.block(self._block, scope, context), strict=True))
        effects = unique((*scope.must_run, *context.order.last()))
        done = [scope.put(make_node(scope.names.fresh("done"), "NoOp", control=effects)).node] if effects else []
        written = {name: ref for name, ref in arguments.items() if name in scope.nodes and ref.node != name}
        outputs = {name: self._output(name, ref, done) for name, ref in (results | written).items()}
        turns = {name: node.attrs[RUNS_FIRST] for name, node in scope.nodes.items() if RUNS_FIRST in node.attrs}
        self._first += [*sorted(turns, key=turns.__getitem__), *map(self._initialiser, self._own_initialisers())]
        asked = [self._initialiser(name) for name in init]
        self._set_variables()
        self._check_inputs()
        versions = self._module.attrs.get("tf.versions")
        producer = versions.get("producer") if isinstance(versions, dict) else None
        graph = scope.finish(Graph(()), self._library)
        graph = replace(graph, functions=self._library.functions, gradients=self._importer.functions.gradients)
        verify_graph(graph := replace(graph, producer=producer) if isinstance(producer, int) else graph)
        graph = as_clusters(graph, self._tpu)
        return Entry(graph, self._inputs, outputs, done, unique((*self._first, *asked)))

    def _node(self, name: str, op: str, *inputs: Ref, control: Sequence[str] = (), **attrs: object) -> Ref:
        return self._scope.put(make_node(name, op, inputs, attrs, control=control, source=self._function.source))

    def _argument(self, index: int, value: Value) -> Ref:
        """A resource is a variable, and its input is the value that it starts with."""
        name, dtype, fresh = self._arguments[index], argument_dtype(self._function, value), self._scope.names.fresh
        if dtype is DType.VARIANT:
            raise self._function.error(f"takes a variant as {name}, and only tensors and variables can be given")
        if dtype is not DType.RESOURCE:
            return self._node(name, "Placeholder", dtype=dtype, shape=value.type.shape)
        bound = argument_attrs(self._function, index).get("tf_saved_model.bound_input")
        holder = self._importer.functions.symbols.get(bound.name) if isinstance(bound, FunctionRef) else None
        saved = holder.attrs.get("value") if holder and name not in self._inputs else None
        given, held = self._inputs.get(name, saved), value.type.held
        if held and held.dtype:
            dtype, shape = held.dtype, held.shape
        elif isinstance(given, np.ndarray) and given.dtype in {each.numpy for each in DType}:
            dtype, shape = DType.of(given.dtype), Shape(given.shape)
        else:
            raise self._function.error(
                f"does not say what the resource {name} holds. Give a variable's value as input. An iterator, a table "
                "or a summary writer cannot be given: make it inside the function"
            )
        variable = fresh(f"{name}/variable")
        handle = self._node(variable, "VarHandleOp", dtype=dtype, shape=shape, shared_name=variable.encode())
        if isinstance(saved, np.ndarray):
            start = self._scope.put(make_constant(fresh(f"{name}/saved"), saved))
        else:
            start = self._node(name, "Placeholder", dtype=dtype, shape=shape)
        self._assign(handle, start, dtype)
        return handle

    def _assign(self, handle: Ref, value: Ref, dtype: DType) -> None:
        name = self._scope.names.fresh(f"{handle.node}/set")
        self._first.append(self._node(name, "AssignVariableOp", handle, value, dtype=dtype).node)

    def _output(self, name: str, ref: Ref, done: Sequence[str]) -> str:
        """A variable is read once all else has run."""
        scope = self._scope
        own, source = name if name in self._results else scope.names.fresh(f"{name}/final"), scope.nodes[ref.node]
        if (dtype := source.dtypes[ref.slot]) not in (DType.RESOURCE, DType.VARIANT):
            return self._node(own, "Identity", ref, T=dtype).node
        while source.op == "Identity":
            source = scope.nodes[source.inputs[0].node]
        if source.op != "VarHandleOp":
            raise self._function.error(f"returns a {dtype} as {name}, and only tensors and variables can be fetched")
        return self._node(own, "ReadVariableOp", ref, control=done, dtype=source.attrs["dtype"]).node

    def _variables(self) -> dict[str, Node]:
        nodes = (*self._library.graph.all_nodes(), *self._scope.nodes.values())
        return {node.text("shared_name"): node for node in nodes if node.op == "VarHandleOp"}

    def _set_variables(self) -> None:
        """An input that has the shared name of a variable is the value that it starts with."""
        for key, variable in self._variables().items():
            if key in self._inputs and key not in self._arguments:
                fresh, attrs = self._scope.names.fresh, variable.attrs
                handle = self._scope.put(make_node(fresh(f"{key}/variable"), "VarHandleOp", attrs=attrs))
                start = self._node(fresh(key), "Placeholder", dtype=attrs["dtype"], shape=attrs["shape"])
                self._assign(handle, start, attrs["dtype"])
                self._inputs[start.node] = self._inputs.pop(key)

    def _own_initialisers(self) -> list[str]:
        operations = self._module.regions[0].operations
        listed = (
            each.attrs["initializers"] for each in operations if each.name == "tf_saved_model.session_initializer"
        )
        return [reference.name for each in listed for reference in each]

    def _initialiser(self, name: str) -> str:
        if name in self._scope.nodes or name.removeprefix("@") not in self._importer.functions.symbols:
            return name
        function = self._importer.functions.called(FunctionRef(name.removeprefix("@")), self._function, Context())
        if function.arguments:
            raise InputError(f"@{function.name} takes arguments, so it cannot be an initialiser.")
        dtypes = tuple(map(function.dtype, function.results))
        call = Node(self._scope.names.fresh("initialiser"), function.name, dtypes=dtypes)
        return self._scope.put(call).node

    def _check_inputs(self) -> None:
        for name in self._inputs:
            if name.removesuffix(":0") not in self._scope.nodes:
                count, variables = len(self._arguments), [each for each in self._variables() if "/variable" not in each]
                others = f" Its variables are: {', '.join(variables[:8])}." if variables else ""
                raise InputError(
                    f"@{self._function.text('sym_name')} has {count} argument{'s' * (count != 1)}, named from arg0, "
                    f"and none is '{name}'.{others}"
                )
