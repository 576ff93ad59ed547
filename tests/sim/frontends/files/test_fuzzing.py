"""A damaged file is refused with InputError, or runs to a report. Set FUZZ_ROUNDS for a longer hunt."""

import copy
import io
import json
import os
import random
import zipfile
from collections import Counter

import numpy as np
import pytest

import tpusim
from support.graphs import Builder
from support.instructions import Listing, array, binary, matrix_product, window
from support.mutations import damage_bytes, damage_message, damage_text
from support.programs import everyone, replicated, round_trip, rows, save, split_by_hand
from support.recordings import rewritten, stored_tracks
from tpusim.devices.hlo import wire
from tpusim.devices.hlo.ir import Module
from tpusim.devices.hlo.writer import serialize_module
from tpusim.recording import container
from tpusim.recording.reading import open_recording
from tpusim.tf.graph import values
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.writer import format_graph, serialize_graph

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "60"))


@pytest.fixture(autouse=True)
def only_built_in_kernels(monkeypatch):
    monkeypatch.setattr("tpusim.tf.extra.is_available", lambda: False)


def fuzz(path, damaged, use):
    """`damaged(draw)` makes a file, and `use(path)` a report. Both outcomes must occur, or the test shows little."""
    outcomes = Counter()
    for seed in range(ROUNDS):
        path.write_bytes(damaged(random.Random(seed)))
        try:
            outcomes[bool(str(use(path)))] += 1
        except tpusim.InputError:
            outcomes[False] += 1
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert outcomes[True]
    assert outcomes[False]


def damaged_proto(proto):
    def damaged(draw):
        damage_message(changed := copy.deepcopy(proto), draw)
        return changed.SerializeToString()

    return damaged


def training_graph():
    g = Builder()
    weights = g.variable("w", [1.0, 2.0, 3.0])

    def body(g, x):
        (x,) = g.repeat(
            2, lambda f, y: [f.Sin(f.Neg(y), host="loop")], g.Mul(x, g.ReadVariableOp(weights, dtype=DType.FLOAT))
        )
        positive = g.Greater(g.Sum(x, g.const(0)), g.const(0.0))
        x = g.cond(positive, lambda f, y: [f.Cos(f.Neg(y), host="then")], lambda f, y: [f.Identity(y)], x)
        x = g.StringToNumber(g.AsString(x, host="text"), host="text")
        total = g.CrossReplicaSum(g.Reshape(x, g.const([3], np.int32)), everyone(g, 2))
        return g.Identity(total, after=[g.AssignAddVariableOp(weights, total)])

    return replicated(body, g=g)


GRAPHS = {
    "training": (training_graph, {"inputs": rows(), "init": "w/init"}),
    "split": (
        lambda: split_by_hand(lambda g, receive, send: [send(g.Cos(receive()))]),
        {"inputs": rows(1), "target": "host"},
    ),
}


@pytest.mark.parametrize("form", ["bytes", "fields", "text"])
@pytest.mark.parametrize("name", GRAPHS)
def test_graphs(tmp_path, name, form):
    build, options = GRAPHS[name]
    data, text = serialize_graph(build().graph()), format_graph(build().graph())
    damaged = {
        "bytes": lambda draw: damage_bytes(data, draw),
        "fields": damaged_proto(values.messages().GraphDef.FromString(data)),
        "text": lambda draw: damage_text(text, draw).encode(),
    }
    fuzz(tmp_path / "graph.pb", damaged[form], lambda path: tpusim.run(path, fetch="y", max_iterations=20, **options))


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [('key: "out_type"', 'key: "output_shapes"', "ok"), ("i: -1", "i: 99999999999", "runtime_error")],
    ids=["an attribute of another op", "too many digits"],
)
def test_what_longer_hunts_have_found(tmp_path, old, new, status):
    build, options = GRAPHS["training"]
    text = format_graph(build().graph())
    assert old in text
    (tmp_path / "graph.pb").write_text(text.replace(old, new))
    assert tpusim.run(tmp_path / "graph.pb", fetch="y", **options).status == status


def module_bytes():
    vector, matrix = array("float32", 4), array("float32", 2, 2)
    listing, add = Listing(vector), binary("add", "float32")
    zero = listing.constant(np.float32(0))
    pooled = listing("reduce-window", vector, 0, zero, called=[add], window=window(2, low=1))
    attrs = {"replica_groups": ((0, 1),), "channel_id": 0, "use_global_device_ids": False}
    summed = listing("all-reduce", vector, pooled, called=[add], **attrs)
    moved = listing("collective-permute", vector, summed, source_target_pairs=((0, 1),), channel_id=0)
    square = listing("transpose", matrix, listing("reshape", matrix, moved), dimensions=(1, 0))
    product = listing("call", matrix, square, square, called=[matrix_product(matrix, matrix)])
    listing.tuple(listing("reduce", array("float32", 2), product, zero, called=[add], dimensions=(1,)), moved)
    return serialize_module(Module("sample", listing.done(), aliases=((1, 0),)))


@pytest.mark.parametrize("form", ["bytes", "fields"])
def test_hlo_modules(tmp_path, form):
    data, inputs = module_bytes(), {"arg0": rows(2, 4)["x"]}
    damaged = {
        "bytes": lambda draw: damage_bytes(data, draw),
        "fields": damaged_proto(wire.messages().Module.FromString(data)),
    }
    fuzz(tmp_path / "module.hlo.pb", damaged[form], lambda path: tpusim.run(path, inputs=inputs))


@pytest.mark.parametrize("form", ["archive", "member"])
def test_input_arrays(tmp_path, form):
    graph, whole, member = save(round_trip(), tmp_path), io.BytesIO(), io.BytesIO()
    np.savez_compressed(whole, **rows())
    np.save(member, rows()["x"])

    def with_damaged_member(draw):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr("x.npy", damage_bytes(member.getvalue(), draw))
        return file.getvalue()

    damaged = {"archive": lambda draw: damage_bytes(whole.getvalue(), draw), "member": with_damaged_member}
    fuzz(tmp_path / "inputs.npz", damaged[form], lambda path: tpusim.run(graph, inputs=path, fetch="y"))


@pytest.mark.parametrize("form", ["bytes", "record_bytes", "records", "verdict"])
def test_recordings(tmp_path, form):
    path, options = tmp_path / "run.tpusim", GRAPHS["training"][1]
    assert tpusim.run(
        save(training_graph(), tmp_path), fetch="y", steps=2, max_iterations=20, record=path, **options
    ).ok
    data, (track,), scratch = path.read_bytes(), stored_tracks(path), tmp_path / "scratch"
    killed = container.head(0) + data[20:]  # No change to a finished one is accepted.
    with open_recording(path) as recording:
        verdict = json.dumps(recording.verdict)

    def with_damaged_verdict(draw):
        fields = json.loads(verdict)
        fields[draw.choice(sorted(fields))] = draw.choice([None, 3, "text", [], [1], {}, [{"kind": 1, "message": 2}]])
        last = container.messages().Records(records=[{"verdict": {"report": json.dumps(fields)}}])
        return rewritten(scratch, [track.SerializeToString(), last.SerializeToString()])

    def replay_and_compare(damaged_path):
        return f"{tpusim.diff(path, damaged_path)}{tpusim.replay(damaged_path)}"

    damaged = {
        "bytes": lambda draw: damage_bytes(draw.choice([data, killed]), draw),
        "record_bytes": lambda draw: rewritten(scratch, [damage_bytes(track.SerializeToString(), draw)]),
        "records": lambda draw: rewritten(scratch, [damaged_proto(track)(draw)]),
        "verdict": with_damaged_verdict,
    }
    fuzz(tmp_path / "damaged.tpusim", damaged[form], replay_and_compare)
