"""Generated graphs under TensorFlow's own auto-clustering on a CPU, read back from its graph dumps."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import tpusim
from support.clustering import X, generated, marked_groups, saved, stages
from support.paths import TESTS
from tpusim.frontends.scenario.link import link_to
from tpusim.tf.graph.reader import read_graph

pytestmark = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
COUNT = 12


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    command = [sys.executable, "-m", "support.tensorflow_clustering", folder, str(COUNT)]
    subprocess.run(command, cwd=TESTS, check=True)
    return folder


def main_graph(dumps, seed, stage):
    """Dumps are numbered, and those of functions come later."""
    return read_graph(min((dumps / str(seed)).glob(f"{stage}*"), key=lambda path: (len(path.name), path.name)))


@pytest.mark.parametrize("seed", range(COUNT))
def test_the_same_clusters_and_values(seed, dumps, tmp_path):
    graph, fetches = generated(seed)
    theirs = main_graph(dumps, seed, "encapsulate_subgraphs_before")
    assert marked_groups(stages(graph, fetches, ["update"])["decluster"]) == marked_groups(theirs)
    options = {"fetch": list(map(str, fetches)), "target": "update", "init": "init", "steps": 2}
    report = tpusim.run(saved(graph, tmp_path), inputs={"x": X}, auto_cluster=True, **options)
    np.testing.assert_allclose(list(report.outputs.values()), np.load(dumps / f"{seed}.npy"), atol=1e-5)


def test_the_launch_ops_that_tensorflow_builds_run(dumps):
    checked = 0
    for seed in range(COUNT):
        graph = main_graph(dumps, seed, "build_xla_ops")
        ops = {node.op for node in graph.nodes}
        if "_XlaRun" in ops and ops.isdisjoint({"VarHandleOp", "Unstage"}):  # The dump has no initialisers.
            ends = sorted((node for node in graph.nodes if node.op == "_Retval"), key=lambda node: node.attrs["index"])
            feeds = {node.name: X for node in graph.nodes if node.op == "_Arg"}
            with tpusim.Simulator() as simulator:
                values = link_to(simulator).run(graph, feeds, [node.inputs[0] for node in ends])
            by_name = np.argsort(list(map(str, generated(seed)[1])))  # A session sorts its fetches.
            np.testing.assert_allclose(values, np.load(dumps / f"{seed}.npy")[by_name], atol=1e-5)
            checked += simulator.report().compilations > 0
    assert checked
