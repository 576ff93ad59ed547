"""A terse way to build graphs: `g.Sin(x, host="a")` adds a node and gives its output."""

import numpy as np

from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Function, FunctionRef, Graph, Ref, Shape
from tpusim.tf.graph.ops import make_node, signature


class Builder:
    """Type and count attributes come from the inputs. `host` is an outside-compilation label, `after` control inputs.

    A node with one output gives a Ref, with several a list, and with none its name.
    """

    def __init__(self, functions=None):
        self.nodes, self.functions, self.tags = {}, {} if functions is None else functions, {}

    def __getattr__(self, op):
        return lambda *inputs, **attrs: self.add(op, *inputs, **attrs)

    def dtype(self, ref):
        return self.nodes[ref.node].dtypes[ref.slot]

    def add(self, op, *inputs, name=None, host=None, after=(), device="", **attrs):
        refs = []
        for spec, given in zip(signature(op).inputs, inputs, strict=True):
            each = given if isinstance(given, list) else [given]
            types = tuple(map(self.dtype, each))
            refs.extend(each)
            if spec.number:
                attrs[spec.number] = len(each)
            if isinstance(spec.type, str):
                attrs[spec.type] = types if signature(op).attrs[spec.type].kind == "list(type)" else types[0]
        if host:
            attrs["_xla_outside_compilation"] = host.encode()
        control = [each if isinstance(each, str) else each.node for each in after]
        node = make_node(name or f"{op}_{len(self.nodes)}", op, refs, self.tags | attrs, control=control, device=device)
        self.nodes[node.name] = node
        outputs = [Ref(node.name, slot) for slot in range(len(node.dtypes))]
        return outputs[0] if len(outputs) == 1 else outputs or node.name

    def const(self, value, dtype=None, **options):
        array = np.array(value, dtype or {bytes: object, int: np.int32}.get(type(value), np.float32))
        return self.Const(value=array, dtype=DType.of(array.dtype), **options)

    def placeholder(self, name, *dims, dtype=DType.FLOAT, **attrs):
        return self.Placeholder(name=name, dtype=dtype, shape=Shape(dims), **attrs)

    def variable(self, name, value):
        """Its initializer is the node `<name>/init`."""
        handle = self.VarHandleOp(name=name, shared_name=name.encode(), dtype=DType.FLOAT, shape=Shape(np.shape(value)))
        self.AssignVariableOp(handle, self.const(value), name=f"{name}/init")
        return handle

    def function(self, body, inputs):
        """`body(builder, *arguments)` gives a list of results. Returns the function's reference and result types."""
        inner = Builder(self.functions)
        arguments = [inner.add("_Arg", name=f"arg{i}", T=self.dtype(ref), index=i) for i, ref in enumerate(inputs)]
        results = tuple(body(inner, *arguments))
        name = f"f{len(self.functions)}"
        effects = tuple(n.name for n in inner.nodes.values() if n.op != "_Arg" and signature(n.op).is_stateful)
        self.functions[name] = Function(tuple(inner.nodes.values()), name, results, effects)
        return FunctionRef(name), tuple(map(inner.dtype, results))

    def call(self, body, *inputs, **options):
        function, types = self.function(body, inputs)
        return self.StatefulPartitionedCall(list(inputs), f=function, Tout=types, **options)

    def cond(self, predicate, then, otherwise, *inputs, **options):
        (first, types), (second, _) = self.function(then, inputs), self.function(otherwise, inputs)
        return self.If(predicate, list(inputs), then_branch=first, else_branch=second, Tout=types, **options)

    def case(self, index, branches, *inputs, **options):
        functions, types = zip(*(self.function(each, inputs) for each in branches), strict=True)
        return self.Case(index, list(inputs), branches=functions, Tout=types[0], **options)

    def repeat(self, times, body, *state, **options):
        """A counted loop. Gives the final state, as a list."""
        inputs = [self.const(0), *state]
        condition, _ = self.function(lambda f, i, *_: [f.Less(i, f.const(times))], inputs)
        step, _ = self.function(lambda f, i, *rest: [f.AddV2(i, f.const(1)), *body(f, *rest)], inputs)
        return self.While(inputs, cond=condition, body=step, **options)[1:]

    def replicate(self, body, *inputs, replicas=1, cluster="c", **metadata):
        """Each input, and the result, is a list with a value for each replica. `body` gives one value."""
        arguments = [self.TPUReplicatedInput(each) for each in inputs]
        self.tags = {"_tpu_replicate": cluster.encode()}
        self.TPUReplicateMetadata(num_replicas=replicas, **metadata)
        result = body(*arguments)
        self.tags = {}
        results = self.TPUReplicatedOutput(result, num_replicas=replicas)
        return results if replicas > 1 else [results]

    def graph(self):
        return Graph(tuple(self.nodes.values()), self.functions)
