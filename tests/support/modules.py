"""MLIR modules, as TensorFlow prints a traced program at each stage of its bridge. Needs TensorFlow."""

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import types_pb2
from tensorflow.python import pywrap_mlir

import tpusim

v1 = tf.compat.v1

_DEVICES = ("CPU:0", "TPU_SYSTEM:0", *(f"TPU:{index}" for index in range(8)))
_PRUNE = "tf-executor-graph-pruning{ops-to-preserve=tf.TPUReplicateMetadata,tf.TPUReplicatedOutput}"
_BRIDGE = "tf-replicated-clustering-bridge-v2"
STAGES = {
    "imported": "",
    "one island": f"func.func({_PRUNE},tf-executor-island-coarsening)",
    "plain": f"func.func({_PRUNE},tf-executor-to-functional-conversion)",
    "bridged": _BRIDGE,
    "functional": f"{_BRIDGE},tf-region-control-flow-to-functional",
    "exported": f"{_BRIDGE},tf-dialect-to-executor-v2",  # With replicas, only if they have no exchanges.
}


def outside(function, *arguments):
    return v1.tpu.outside_compilation(function, *arguments)


def in_place(function, *arguments):
    return function(*arguments)


def traced(build, *arrays, shapes=None):
    """`build` takes a Placeholder for each array. Its results are named y0, y1 and so on."""
    with tf.Graph().as_default() as graph:
        pairs = enumerate(zip(arrays, shapes or [x.shape for x in arrays], strict=True))
        results = build(*(v1.placeholder(x.dtype, shape, name=f"x{index}") for index, (x, shape) in pairs))
        for index, result in enumerate(tf.nest.flatten(results)):
            tf.identity(result, name=f"y{index}")
    return graph


def _named(graph, letter):
    return [op for op in graph.get_operations() if op.name[0] == letter and op.name[1:].isdecimal()]


def on_cpu(build, *arrays):
    graph = traced(build, *arrays)
    with v1.Session(graph=graph) as session:
        feeds = {op.outputs[0]: x for op, x in zip(_named(graph, "x"), arrays, strict=True)}
        return session.run([op.outputs[0] for op in _named(graph, "y")], feeds)


def as_text(graph):
    """The importer takes `str` of what it is given, and TensorFlow 2.19 cannot read that of some graphs."""
    return text_format.MessageToString(graph.as_graph_def(add_shapes=True), as_utf8=False)


def printed(graph, stage, *, with_names=False):
    inputs = [op.outputs[0] for op in _named(graph, "x")]
    text = pywrap_mlir.import_graphdef(
        as_text(graph),
        "",
        with_names,
        [x.op.name for x in inputs],
        [types_pb2.DataType.Name(x.dtype.as_datatype_enum) for x in inputs],
        [",".join("?" if size is None else str(size) for size in x.shape) for x in inputs],
        [op.name for op in _named(graph, "y")],
    )
    return _after(stage, text, with_names)


def converted(function, stage):
    """A concrete function. The stage "default" is what `convert_function` prints by itself."""
    if stage == "default":
        return tf.mlir.experimental.convert_function(function)
    text = tf.mlir.experimental.convert_function(function, pass_pipeline="")
    return _after(stage, text.replace(f"@{function.name.decode()}(", "@main("), with_names=False)


def _after(stage, text, with_names):
    devices = ", ".join(f'"/job:localhost/replica:0/task:0/device:{each}"' for each in _DEVICES)
    text = text.replace("module attributes {", f"module attributes {{tf.devices = [{devices}], ", 1)
    return tf.mlir.experimental.run_pass_pipeline(text, STAGES[stage], with_names)


def saved(text, folder, name="module.mlir"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


def arguments(*arrays):
    return {f"arg{index}": x for index, x in enumerate(arrays)}


def results(path, inputs=None, **options):
    """The values and the report of a run that must succeed."""
    report = tpusim.run(path, inputs=inputs, precision="exact", **options)
    assert report.ok, [finding.message for finding in report.findings]
    return list(report.outputs.values()), report
