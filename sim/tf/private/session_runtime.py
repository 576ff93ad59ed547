"""The graph that a TensorFlow 1 Session really runs."""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from itertools import filterfalse
from typing import Any

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.framework import c_api_util

from tpusim.devices.common.walks import needs_first


class Runtime:
    """TensorFlow's side of a Session, which holds its resources.

    It runs a copy of the script's graph, so that we can add nodes without changing what the script saves. The runtime
    goes by names, so the script's own tensors still serve to feed and fetch.
    """

    def __init__(self, session: Any, graph: Any) -> None:
        self.graph = graph
        self._session = weakref.proxy(session)
        self._copy = session.graph
        self._growing = threading.RLock()
        self._definition = tf.compat.v1.GraphDef()
        self._defined_version = self._copied_version = -1
        self._names: set[str] = set()
        self._scopes: set[str] = set()  # Of those names, such as `a` and `a/b` for `a/b/c`.
        self._function_names: set[str] = set()

    def definition(self) -> Any:
        """Of the script's graph as it is now. It is not to be changed."""
        with self._growing:
            if (version := self.graph.version) != self._defined_version:
                self._definition, self._defined_version = self.graph.as_graph_def(), version
            return self._definition

    def catch_up(self) -> None:
        with self._growing:
            if self.graph.version != self._copied_version:
                self._extend(self.definition())
                self._copied_version = self._defined_version

    def add(self, graph_def: bytes) -> None:
        """Nodes of ours, whose inputs may be the script's."""
        self.catch_up()
        self._extend(tf.compat.v1.GraphDef.FromString(graph_def))

    def _extend(self, definition: Any) -> None:
        with self._growing:
            new = tf.compat.v1.GraphDef(versions=self._copy.graph_def_versions)
            new.node.extend(node for node in definition.node if node.name not in self._names)
            library, known = definition.library, self._function_names
            new.library.function.extend(each for each in library.function if each.signature.name not in known)
            new.library.gradient.extend(each for each in library.gradient if each.function_name not in known)
            for node in new.node:
                node.attr.pop("_class", None)  # An import cannot place a node beside an earlier one.
            if self._scopes.isdisjoint(node.name for node in new.node):
                self._import(new)
            else:
                self._import(tf.compat.v1.GraphDef(versions=new.versions, library=new.library))
                self._create(new.node)
            self._names.update(node.name for node in new.node)
            self._scopes.update(node.name[:at] for node in new.node for at, c in enumerate(node.name) if c == "/")
            known.update(each.signature.name for each in new.library.function)
            c_api.ExtendSession(self._session._session)

    def run(self, feeds: Mapping[str, Any], fetches: Sequence[str], targets: Sequence[str] = ()) -> list[Any]:
        self.catch_up()
        given = {self._output(name): value for name, value in feeds.items()}
        operations = [self._copy.get_operation_by_name(name)._c_op for name in targets]
        return list(self._session._call_tf_sessionrun(None, given, list(map(self._output, fetches)), operations, None))

    def _output(self, name: str) -> Any:
        return self._copy.get_tensor_by_name(name)._as_tf_output()

    def _import(self, new: Any) -> None:
        """`tf.import_graph_def` may rename nodes, and cannot make one wait for an earlier one that has no output."""
        scoped = c_api_util.ScopedTFImportGraphDefOptions()
        for text in {text for node in new.node for text in node.input}:
            name, _, slot = text.removeprefix("^").partition(":")
            if name in self._names and text.startswith("^"):
                operation = self._copy.get_operation_by_name(name)._c_op
                c_api.TF_ImportGraphDefOptionsRemapControlDependency(scoped.options, name, operation)
            elif name in self._names:
                output = self._output(f"{name}:{slot or 0}")
                c_api.TF_ImportGraphDefOptionsAddInputMapping(scoped.options, name, int(slot or 0), output)
        with c_api_util.tf_buffer(new.SerializeToString()) as data, self._copy._c_graph.get() as graph:
            results = c_api.TF_GraphImportGraphDefWithResults(graph, data, scoped.options)
        c_api.TF_DeleteImportGraphDefResults(results)
        self._copy._add_new_tf_operations(compute_devices=False)

    def _create(self, nodes: Sequence[Any]) -> None:
        """One at a time, since an import refuses a name that is the scope of an earlier node."""
        graph, by_name, back_edges = self._copy, {node.name: node for node in nodes}, []

        def source(text: str) -> str:
            return text.removeprefix("^").partition(":")[0]

        def closes_a_loop(text: str) -> bool:
            return source(text) in by_name and by_name[source(text)].op.endswith("NextIteration")

        def tensor(text: str) -> Any:
            return graph.get_tensor_by_name(text if ":" in text else f"{text}:0")

        def needs(name: str) -> Iterator[str]:
            return (source(text) for text in by_name[name].input if source(text) in by_name and not closes_a_loop(text))

        for node in map(by_name.__getitem__, needs_first(by_name, needs)):
            data = [text for text in node.input if not text.startswith("^")]
            back_edges += [(node.name, index, text) for index, text in enumerate(data) if closes_a_loop(text)]
            inputs = [tensor(next(filterfalse(closes_a_loop, data)) if closes_a_loop(text) else text) for text in data]
            controls = [graph.get_operation_by_name(text[1:]) for text in node.input[len(data) :]]
            del (bare := copy(node)).input[:]
            signature = graph.op_def_for_type(node.op)
            tf.Operation.from_node_def(bare, graph, inputs, control_inputs=controls, op_def=signature)
        for name, index, text in back_edges:
            graph.get_operation_by_name(name)._update_input(index, tensor(text))
