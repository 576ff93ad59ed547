"""Graphs and scripts as files, for tests that go through the public functions."""

import subprocess
import sys
import textwrap

import numpy as np

from support.graphs import Builder
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import FunctionRef, Shape
from tpusim.tf.graph.writer import serialize_graph

KEY = "host_compute_channel_c_c_0"


def save(builder, folder, name="graph.pb"):
    (folder / name).write_bytes(serialize_graph(builder.graph()))
    return folder / name


def script(folder, body, name="script.py"):
    (folder / name).write_text("import numpy as np\nimport tpusim\n" + textwrap.dedent(body))
    return folder / name


def command(*words, cwd=None, **options):
    words = [sys.executable, "-m", "tpusim", *map(str, words)]
    return subprocess.run(words, cwd=cwd, capture_output=True, text=True, check=False, **options)


def replicated(body, replicas=2, width=3, g=None, **metadata):
    """y = body(g, x) on each replica, for the rows of the placeholder x."""
    g = g or Builder()
    rows = g.Unpack(g.placeholder("x", replicas, width), num=replicas)
    results = g.replicate(lambda x: body(g, x), rows if replicas > 1 else [rows], replicas=replicas, **metadata)
    g.Pack(results, name="y")
    return g


def everyone(g, replicas):
    return g.const([list(range(replicas))], np.int32)


def round_trip(replicas=2, width=3):
    """y = the sum over replicas of exp(sin(x * x)), with the sine on the host."""

    def body(g, x):
        return g.CrossReplicaSum(g.Exp(g.Sin(g.Square(x), host="0")), everyone(g, replicas))

    return replicated(body, replicas, width)


def split_by_hand(host, *, reply=(3,)):
    """One core sends x on KEY and waits for a reply. `host(g, receive, send)` gives the host's last nodes."""

    def body(g, x):
        attrs = {"key": KEY.encode(), "Toutputs": (DType.FLOAT,), "shapes": (Shape(reply),), "ancestors": ()}
        return g.XlaHostCompute([x], shape_inference_graph=FunctionRef(), name="on_core", **attrs)

    g = replicated(body, replicas=1)
    key = g.placeholder("key", 3, dtype=DType.STRING, _host_compute_call_node=b"c")

    def receive(on=KEY, ordinal=0, **options):
        return g.add("_XlaRecvAtHost", key, Toutputs=(DType.FLOAT,), key=on.encode(), device_ordinal=ordinal, **options)

    def send(value, on=KEY, ordinal=0, **options):
        return g.add("_XlaSendFromHost", [value], key, key=on.encode(), device_ordinal=ordinal, **options)

    g.NoOp(name="host", after=host(g, receive, send))
    return g


def rows(replicas=2, width=3, seed=0):
    return {"x": np.random.default_rng(seed).normal(size=(replicas, width)).astype(np.float32)}


def messages(report):
    return "\n".join(finding.message for finding in report.findings)
