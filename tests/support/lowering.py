"""Builds small functions by hand, and runs what they are lowered to."""

import dataclasses

import numpy as np

from tpusim.devices.executors.numpy import compile_computation
from tpusim.devices.hlo.opcodes import verify_instruction
from tpusim.devices.hlo.types import ArrayType
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Function, FunctionRef, Graph, Node, Ref
from tpusim.tf.graph.ops import make_node, signature
from tpusim.tf.lowering.function import Argument, lower_function

F32, I32, BOOL, RESOURCE = DType.FLOAT, DType.INT32, DType.BOOL, DType.RESOURCE


def argument_node(name, index, dtype):
    return Node(name, "_Arg", attrs={"T": dtype, "index": index}, dtypes=(dtype,))


def typed_node(name, op, refs, dtypes, /, *, device="", **attrs):
    """A node whose type and count attributes follow from the types of its inputs."""
    declared, derived, rest = signature(op), {}, list(dtypes)
    for position, spec in enumerate(declared.inputs):
        is_list = isinstance(spec.type, str) and declared.attrs[spec.type].kind == "list(type)"
        count = len(rest) - len(declared.inputs[position + 1 :]) if is_list or spec.number else 1
        taken, rest = tuple(rest[:count]), rest[count:]
        if spec.number:
            derived[spec.number] = count
        if isinstance(spec.type, str):
            derived[spec.type] = taken if is_list else taken[0]
    spelled = {key: value.encode() if isinstance(value, str) else value for key, value in attrs.items()}
    return make_node(name, op, refs, derived | spelled, device=device, source=f"model.py:{name}")


def node_for(op, *arrays, **attrs):
    refs = [Ref(f"input{index}") for index in range(len(arrays))]
    return typed_node("it", op, refs, [DType.FLOAT if x is None else DType.of(x.dtype) for x in arrays], **attrs)


class Sketch:
    """A function under construction. Calling it adds a node; a NumPy value among the inputs becomes a Const."""

    def __init__(self, *dtypes, name="main", library=None):
        self.name, self.library = name, {} if library is None else library
        self.nodes = {f"arg{i}": argument_node(f"arg{i}", i, dtype) for i, dtype in enumerate(dtypes)}
        self.arguments = [Ref(name) for name in self.nodes]

    def dtypes(self, refs):
        return tuple(self.nodes[ref.node].dtypes[ref.slot] for ref in refs)

    def ref(self, value):
        if isinstance(value, Ref):
            return value
        array = np.asarray(value, {int: np.int32, float: np.float32, bytes: object}.get(type(value)))
        return self("Const", value=array, dtype=DType.of(array.dtype))

    def __call__(self, op, *inputs, core=None, **attrs):
        refs = [self.ref(each) for each in inputs]
        device = "" if core is None else f"/device:TPU_REPLICATED_CORE:{core}"
        node = typed_node(f"{op}_{len(self.nodes)}", op, refs, self.dtypes(refs), device=device, **attrs)
        self.nodes[node.name] = node
        outputs = [Ref(node.name, slot) for slot in range(len(node.dtypes))]
        return outputs[0] if len(outputs) == 1 else outputs

    def finish(self, *results):
        results = tuple(map(self.ref, results))
        self.library[self.name] = Function(tuple(self.nodes.values()), self.name, results)
        return self.library[self.name]

    def define(self, body, dtypes):
        """`body(sketch, *arguments)` as a library function, and the types of its results."""
        inner = Sketch(*dtypes, name=f"{self.name}_{len(self.library)}", library=self.library)
        self.library[inner.name] = None
        return FunctionRef(inner.name), inner.dtypes(inner.finish(*body(inner, *inner.arguments)).results)

    def loop(self, condition, body, *state):
        refs = [self.ref(each) for each in state]
        functions = [self.define(each, self.dtypes(refs))[0] for each in (condition, body)]
        return self("While", *refs, cond=functions[0], body=functions[1])

    def branch(self, predicate, then, otherwise, *inputs):
        (first, results), (second, _) = (self.define(each, self.dtypes(inputs)) for each in (then, otherwise))
        return self("If", predicate, *inputs, then_branch=first, else_branch=second, Tout=results)

    def call(self, body, *inputs):
        function, results = self.define(body, self.dtypes(inputs))
        return self("StatefulPartitionedCall", *inputs, f=function, Tout=results)

    @property
    def graph(self):
        return Graph((), self.library)

    def lower(self, results, *arguments, **options):
        """An argument is an Argument, or an array whose type it has."""
        described = [
            x if isinstance(x, Argument) else Argument(ArrayType.of(np.asarray(x)), dtype is RESOURCE)
            for x, dtype in zip(arguments, self.dtypes(self.arguments), strict=True)
        ]
        function = self.finish(*results)
        lowered = lower_function(self.graph, function, described, **options)
        verify(lowered.module)
        return lowered


def verify(module):
    """The reader's checks, which also reach what the builder adds unchecked or lays out last."""
    for computation in module.entry.reachable():
        for each in computation.instructions:
            verify_instruction(each, [computation.instructions[position].type for position in each.operands])


def run(lowered, *arguments):
    return compile_computation(lowered.module.entry)([np.asarray(arguments[index]) for index in lowered.parameters])


def instructions(module, *opcodes):
    return [each for body in module.entry.reachable() for each in body.instructions if each.opcode in opcodes]


def as_function(graph, input_names, output_names):
    """A traced graph, with its placeholders as arguments."""
    index = {name: position for position, name in enumerate(input_names)}
    nodes = [argument_node(n.name, index[n.name], n.dtypes[0]) if n.name in index else n for n in graph.nodes]
    nodes = [dataclasses.replace(n, attrs={k: v for k, v in n.attrs.items() if k != "_output_shapes"}) for n in nodes]
    return Function(tuple(nodes), "main", tuple(map(Ref, output_names)))
