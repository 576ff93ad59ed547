"""Runs traced functions on a small simulator."""

import numpy as np

import tpusim
from tpusim.frontends.scenario.link import link_to


def simulator(tpu="v3-8"):
    return tpusim.Simulator(tpu, engine="local", executor="numpy", precision="exact")


def run_traced(function, *arrays):
    """`function(*arrays)` as one replica computes it."""
    with simulator() as sim:
        results = tpusim.replicate(sim, replicas=1)(function)(*(np.asarray(array)[None] for array in arrays))
    return [each[0] for each in results] if isinstance(results, list | tuple) else results[0]


def graphs_run_by(sim, monkeypatch):
    """A list that collects every graph that the simulator is given."""
    graphs, run_graph = [], link_to(sim).run
    monkeypatch.setattr(link_to(sim), "run", lambda graph, *a, **k: graphs.append(graph) or run_graph(graph, *a, **k))
    return graphs
