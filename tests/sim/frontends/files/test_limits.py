"""Input past a stated limit is refused by a process that could never have held it."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from support.graphs import Builder
from support.programs import replicated, round_trip, rows, save
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Shape
from tpusim.tf.graph.reader import MAX_CALL_DEPTH

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")

UNDER_A_CAP = """
import contextlib, io, json, os, resource, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from tpusim.cli import main
results = {}
for name, words in json.load(sys.stdin).items():
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(text):
        results[name] = main(words), text.getvalue()
print(json.dumps(results))
"""
EXPECTED = {
    "large_graph": (2, "the limit for such a file is 2 GiB"),
    "large_module": (2, "the limit for such a file is 2 GiB"),
    "large_recording": (2, "the limit for such a file is 64 GiB"),
    "file_beyond_memory": (2, "does not fit in this machine's memory"),
    "endless_file": (2, "it is a device"),
    "large_archive": (2, "the limit for such a file is 64 GiB"),
    "large_array": (2, "Cannot read 'x.npy'"),
    "nested_calls": (2, f"nest deeper than the limit of {MAX_CALL_DEPTH}"),
    "nested_text": (2, "is not a GraphDef in text format"),
    "expanding_constant": (2, "above the limit of 2 GiB"),
    "many_outputs": (2, "above the limit of 1048576"),
    "many_chips": (2, "more than 65536 chips"),
    "many_replicas": (1, "v3-8 has only 8 cores"),
    "host_tensor": (1, "above the limit of 64 GiB"),
    "host_constant": (1, "above the limit of 64 GiB"),
    "host_beyond_memory": (1, "more memory than this machine has"),
    "fetch_beyond_memory": (1, "This machine ran out of memory"),
    "variable_beyond_hbm": (1, "GiB of HBM"),
}


def one_host_op(build):
    g = Builder()
    g.Identity(build(g), name="y")
    return g


def filled(g, *sizes):
    return g.Fill(g.const(sizes, np.int32), g.const(1.0))


def splat(g, *sizes):
    return g.Const(value=np.broadcast_to(np.float32(1), sizes), dtype=DType.FLOAT)


def nested(g, x, depth):
    return g.call(lambda f, y: [nested(f, y, depth - 1)], x) if depth else g.Neg(x)


def with_a_huge_variable():
    g, sizes = Builder(), (80_000, 80_000)
    handle = g.VarHandleOp(shared_name=b"w", dtype=DType.FLOAT, shape=Shape(sizes))
    g.AssignVariableOp(handle, filled(g, *sizes), name="init")
    return replicated(lambda g, x: g.Sum(g.ReadVariableOp(handle, dtype=DType.FLOAT), g.const(0)), g=g)


def commands(folder):
    def hollow(name, size):
        with (folder / name).open("wb") as file:
            file.truncate(size)
        return name

    def written(name, text):
        (folder / name).write_text(text)
        return name

    def run(name, graph, *flags):
        return ["run", save(graph, folder, f"{name}.pb").name, "--fetch", "y", *flags]

    def archive(name, shape, claimed_bytes=None):
        with zipfile.ZipFile(folder / name, "w") as file:
            with file.open("x.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
            file.filelist[0].file_size = claimed_bytes or file.filelist[0].file_size
        return run("trip", round_trip(), "--inputs", name)

    np.savez(folder / "rows.npz", **rows())
    np.savez(folder / "many_rows.npz", **rows(100))
    tensor = "tensor { dtype: DT_FLOAT tensor_shape { dim { size: 10000000000 } } float_val: [1, 2] }"
    constant = 'node { name: "y" op: "Const" attr { key: "value" value { ' + tensor + " } } }"
    unpack = 'node { name: "y" op: "Unpack" attr { key: "T" value { type: DT_FLOAT } } attr { key: "num" value { i: '
    deep = 'node { name: "y" op: "NoOp" ' + 'attr { key: "_f" value { func { ' * 5000
    return {
        "large_graph": ["compile", hollow("large.pb", 3 << 30)],
        "large_module": ["compile", hollow("large.hlo.pb", 3 << 30)],
        "large_recording": ["replay", hollow("large.tpusim", 65 << 30)],
        "file_beyond_memory": ["compile", hollow("fair.pb", 3 << 29)],
        "endless_file": ["compile", "/dev/zero"],
        "large_archive": archive("bomb.npz", (2, 3), 1 << 40),
        "large_array": archive("claim.npz", (1 << 40,)),
        "nested_calls": run("nested", one_host_op(lambda g: nested(g, g.const(1.0), MAX_CALL_DEPTH + 1))),
        "nested_text": ["compile", written("deep.pbtxt", deep)],
        "expanding_constant": ["compile", written("constant.pbtxt", constant)],
        "many_outputs": ["compile", written("unpack.pbtxt", unpack + "1000000000000 } } }")],
        "many_chips": run("trip", round_trip(), "--tpu", written("t.toml", 'base = "v5e"\ntopology = "99999x99999"')),
        "many_replicas": run("replicas", round_trip(100), "--inputs", "many_rows.npz"),
        "host_tensor": run("fill", one_host_op(lambda g: filled(g, 10**6, 10**6))),
        "host_constant": run("splat", one_host_op(lambda g: g.AsString(splat(g, 10**6, 10**6)))),
        "host_beyond_memory": run("fair_fill", one_host_op(lambda g: g.Sin(filled(g, 10**5, 10**4)))),
        "fetch_beyond_memory": run("fair_splat", one_host_op(lambda g: splat(g, 10**5, 10**4))),
        "variable_beyond_hbm": run("variable", with_a_huge_variable(), "--init", "init", "--inputs", "rows.npz"),
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    words, given = [sys.executable, "-c", UNDER_A_CAP], json.dumps(commands(folder))
    done = subprocess.run(words, input=given, cwd=folder, capture_output=True, text=True, check=False)
    for path in folder.iterdir():
        path.unlink()
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_refusal_names_the_limit(results, name):
    (code, text), (expected_code, complaint) = results[name], EXPECTED[name]
    assert complaint in text
    assert code == expected_code
