import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tpusim
from support.clustering import X, saved
from support.graphs import Builder
from tpusim.channels.faults import InputError
from tpusim.devices.executors.numpy import compile_computation
from tpusim.devices.hlo.participants import Grid
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.host import clusters, disk_cache
from tpusim.tf.host.cache_entries import decode_entry
from tpusim.tf.lowering.function import Argument, lower_function
from tpusim.tf.lowering.ops import RULES


@pytest.fixture
def lowerings(monkeypatch):
    """Grows by one for each function that is really lowered."""
    calls = []
    monkeypatch.setattr(clusters, "lower_function", lambda *a, **k: calls.append(a[1]) or lower_function(*a, **k))
    return calls


def run(folder, op="Sin", x=X, shape=(4,), **options):
    """`op` is in a function that the cluster calls."""
    g = Builder()
    inputs = g.placeholder("x", -1, -1), g.placeholder("shape", -1, dtype=DType.INT32)
    g.call(
        lambda f, x, s: [f.Reshape(f.call(lambda h, x: [h.add(op, x)], x), s)], *inputs, name="y", _XlaMustCompile=True
    )
    feeds = {"x": x, "shape": np.array(shape, np.int32)}
    return tpusim.run(saved(g.graph(), folder), inputs=feeds, fetch="y", **{"cache": folder / "cache", **options})


def findings(report):
    return [finding.message for finding in report.findings if finding.kind == "cache"]


def test_a_replicated_cluster_is_the_same_from_the_cache(tmp_path, lowerings):
    g = Builder()
    v, x = g.variable("v", X), g.placeholder("x", 2, 2)

    def body(x):
        write = g.AssignAddVariableOp(v, g.CrossReplicaSum(g.MatMul(x, x), g.const([[0, 1]], np.int32)))
        value = g.Cos(g.Sin(g.ReadVariableOp(v, dtype=DType.FLOAT, after=[write])), host="0")
        return g.repeat(3, lambda f, x: [f.Tanh(x)], value)[0]

    y = g.replicate(body, [x, g.Neg(x)], replicas=2)[1]
    options = {"inputs": {"x": X}, "fetch": str(y), "init": "v/init", "steps": 2}
    reports = [tpusim.run(saved(g.graph(), tmp_path), cache=c, **options) for c in (None, *[tmp_path / "cache"] * 2)]
    assert len(lowerings) == 2
    assert reports[0].ok
    assert reports[0].to_json() == reports[1].to_json() == reports[2].to_json()


@pytest.mark.parametrize("change", [{"op": "Cos"}, {"x": X.reshape(1, 4)}, {"shape": (-1,)}, {}])
def test_the_key_covers_callees_shapes_constants_and_the_lowering(tmp_path, lowerings, monkeypatch, change):
    run(tmp_path)
    if not change:
        monkeypatch.setattr(disk_cache, "lowering_version", lambda: "another")
    run(tmp_path, **change)
    run(tmp_path, **change)
    assert len(lowerings) == 2


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:60] + b"?" + data[61:]]
)
def test_a_damaged_entry_is_a_miss_and_is_made_again(tmp_path, damage):
    first = run(tmp_path)
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    second = run(tmp_path)
    assert (second.digest, len(findings(second))) == (first.digest, 1)
    assert findings(run(tmp_path)) == []


def test_a_newer_entry_is_a_miss_and_is_left_alone(tmp_path):
    first = run(tmp_path)
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(newer := entry.read_bytes()[:8] + b"\x63" + entry.read_bytes()[9:])
    second = run(tmp_path)
    assert (second.digest, entry.read_bytes()) == (first.digest, newer)
    assert "format 99" in findings(second)[0]


def test_an_entry_that_cannot_be_written_fails_no_run(tmp_path):
    run(tmp_path)
    (entry,) = (tmp_path / "cache").iterdir()
    entry.unlink()
    entry.mkdir()
    report = run(tmp_path)
    assert (report.ok, list(entry.parent.iterdir())) == (True, [entry])
    assert "Cannot write" in findings(report)[-1]


def test_a_file_is_refused_as_the_folder(tmp_path):
    with pytest.raises(InputError, match="as the cache folder"):
        run(tmp_path, cache=tmp_path / "graph.pb")


def test_racing_writers_and_readers_see_only_whole_entries(tmp_path):
    g, noted = Builder(), []
    ref, _ = g.function(lambda f: [f.const(np.arange(50_000))], [])
    graph = g.graph()
    lowered = lower_function(graph, graph.functions[ref.name], [])

    def race(_):
        cache = disk_cache.DiskCache(tmp_path, graph, noted.append)
        for size in range(15):
            cache.lowered(graph.functions[ref.name], Grid(), [Argument(None)] * size, lambda: lowered)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, range(4)))
    assert (noted, [path.suffix for path in tmp_path.iterdir()]) == ([], [".entry"] * 15)


def test_format_1_still_opens():
    """The entry is of `f(x, v)`, which adds x to the variable v, and returns twice x and v itself."""
    lowered = decode_entry("fixture", Path(__file__).with_name("format_1.entry").read_bytes())
    assert (lowered.parameters, lowered.updates, lowered.resource_results) == ((0, 1), (1,), {1: 1})
    np.testing.assert_array_equal(compile_computation(lowered.module.entry)([X, 3 * X]), [2 * X, 4 * X])


def test_a_hit_spares_the_import_of_tensorflow(tmp_path):
    pytest.importorskip("tensorflow")
    g = Builder()
    assert "RGBToHSV" not in RULES
    (y,) = g.replicate(g.RGBToHSV, [g.const([[0.1, 0.2, 0.3]])])
    options = {"fetch": str(y), "cache": str(tmp_path / "cache")}
    digest = tpusim.run(path := str(saved(g.graph(), tmp_path)), **options).digest
    code = f"import sys, tpusim; print(tpusim.run({path!r}, **{options!r}).digest, 'tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [digest, "False"]
