"""Joining a cluster of real Ray nodes on loopback."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest

import tpusim
from support.ray_nodes import PATIENCE_SECONDS, descendants, free_port, running_cluster, wait_until
from tpusim.runtime.engines.ray_settings import ON_LOOPBACK

SCRIPT = """
import os, sys, numpy as np, tpusim

with tpusim.Simulator() as sim:
    @tpusim.replicate(sim)
    def step(x):
        x = tpusim.all_to_all(np.sin(x) + tpusim.cross_replica_sum(x), 0, 0)
        return x - tpusim.outside_compilation(np.median, x, returns=np.float32(0))

    x = step(np.random.default_rng(0).random((16, 16, 2000)))
    print("running", flush=True)
    for _ in sys.stdin:
        x = step(x)
"""


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(nodes=2) as cluster:
        yield cluster


class Run:
    """The script takes a step, and another for each line of its input."""

    def __init__(self, folder, environment, *words):
        folder.mkdir(exist_ok=True)
        (folder / "script.py").write_text(SCRIPT)
        self._report = folder / "report.json"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "tpusim", *words, "--json", self._report]
        self.process = subprocess.Popen(
            command, cwd=folder, env=environment, text=True, start_new_session=True, **pipes
        )

    def wait_for_first_step(self):
        assert self.process.stdout.readline() == "running\n", self.process.stderr.read()

    def finish(self, steps=0):
        self.err = self.process.communicate("\n" * steps, PATIENCE_SECONDS)[1]
        return json.loads(self._report.read_text()) if self._report.exists() else None


def run_script(folder, cluster, *flags, address=None, **environment):
    words = ("run", "script.py", "--tpu", "v5e-16", "--cores-per-actor", "8", "--address", address or cluster.address)
    return Run(folder, cluster.environment | environment, *words, *flags)


def test_two_runs_share_the_cluster_and_spread_their_hosts(cluster, tmp_path):
    runs = [
        run_script(tmp_path / "first", cluster),
        # This is how a submitted job is told where its cluster is.
        run_script(tmp_path / "second", cluster, address="auto", RAY_ADDRESS=cluster.address),
    ]
    local = Run(tmp_path / "local", None, "run", "script.py", "--tpu", "v5e-16").finish(steps=1)
    for run in runs:
        run.wait_for_first_step()
    assert len(cluster.actors()) == 8
    for run in runs:
        report = run.finish(steps=1)
        assert run.err.startswith("ok: "), run.err
        assert (report["digest"], report["timing_digest"]) == (local["digest"], local["timing_digest"])
        nodes = {device["name"]: device["node"] for device in report["devices"]}
        assert nodes["host 0"] != nodes["host 3"]
        for device in tpusim.Simulator("v5e-16").slice.devices:
            assert nodes[f"core {device.id}"] == nodes[f"host {device.host}"]
    wait_until(lambda: not cluster.actors(), "the actors are gone")


def test_joining_takes_no_private_name_in_any_process(tmp_path):
    """`auto` has to find the cluster by itself, and under `uv run` no folder may be uploaded."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tpusim.runtime.engines.ray_private'] = None")
    (tmp_path / "uv").symlink_to(sys.executable)
    (tmp_path / "run").write_text(f"import subprocess; exit(subprocess.call([{sys.executable!r}, 'script.py']))")
    report = "import ray\n    print(ray.get_runtime_context().runtime_env, sim.report().engine)\n    for"
    script = SCRIPT.replace("Simulator()", "Simulator('v5e-16', cores_per_actor=8, address='auto')")
    (tmp_path / "script.py").write_text(script.replace("for", report))
    with running_cluster(nodes=1, forking=False, PYTHONPATH=str(tmp_path)) as cluster:
        environment = {name: value for name, value in cluster.environment.items() if name not in ON_LOOPBACK}
        done = subprocess.run(
            [tmp_path / "uv", "run"], cwd=tmp_path, env=environment, input="", capture_output=True, text=True
        )
    assert (done.stdout, done.stderr) == ("running\n{} ray\n", "")


def test_a_wrong_token_is_bad_input(cluster, tmp_path):
    run = run_script(tmp_path, cluster, RAY_AUTH_TOKEN="0" * 64)
    assert (run.finish(), run.process.returncode) == (None, 2)
    assert "RAY_AUTH_TOKEN" in run.err
    assert "disabled" not in run.err.splitlines()[-1]


@pytest.mark.skipif(version("ray") < "2.61", reason="the client of an older release offers its token and joins")
def test_a_cluster_without_authentication_is_joined_only_on_request(tmp_path):
    with running_cluster(nodes=1, RAY_AUTH_MODE="disabled") as cluster:
        run = run_script(tmp_path, cluster, RAY_AUTH_MODE="token")
        assert (run.finish(), run.process.returncode) == (None, 2)
        assert "authentication off" in run.err
        assert "RAY_AUTH_MODE=disabled" in run.err
        assert "RAY_AUTH_TOKEN" not in run.err.splitlines()[-1]  # Ray logs a line of its own first.
        assert run_script(tmp_path, cluster).finish()["status"] == "ok"


def test_a_dead_head_is_named_in_a_report(tmp_path):
    with running_cluster(nodes=1) as cluster:
        run = run_script(tmp_path, cluster)
        run.wait_for_first_step()
        (head,) = (process for process in descendants(cluster.nodes[0].pid) if process.name() == "gcs_server")
        head.kill()
        report = run.finish(steps=10**5)
        assert (report["status"], run.process.returncode) == ("device_lost", 1), run.err
        assert f"[device_lost] The Ray head at {cluster.address} died." in run.err


def test_a_node_needs_this_version_of_tpusim(cluster, tmp_path):
    other = tmp_path / "other"
    (other / "tpusim-0.0.1.dist-info").mkdir(parents=True)
    (other / "tpusim-0.0.1.dist-info" / "METADATA").write_text("Name: tpusim\nVersion: 0.0.1\n")
    node = cluster.add_node(forking=False, PYTHONPATH=str(other))
    try:
        for source, complaint in (("raise ImportError('it is missing')", "no working tpusim"), ("", "tpusim 0.0.1")):
            (other / "tpusim.py").write_text(source)
            run = run_script(tmp_path, cluster, "--cores-per-actor", "4")
            assert (run.finish(), run.process.returncode) == (None, 2)
            assert f"has {complaint}" in run.err
    finally:
        cluster.kill_node(node)


def test_a_killed_node_is_named_and_the_recording_replays(tmp_path):
    with running_cluster(nodes=2) as cluster:
        run = run_script(tmp_path, cluster, "--record", "run")
        run.wait_for_first_step()
        cluster.kill_node(cluster.nodes[1])
        report = run.finish(steps=1)
        assert (report["status"], run.process.returncode) == ("device_lost", 1), run.err
        node = next(device["node"] for device in report["devices"] if device["name"] == "host 2")
        assert f"hosts 2-3 and cores 8-15 died, on Ray node {node[:8]}" in report["findings"][0]["message"]
        wait_until(lambda: not cluster.actors(), "the other node's actors are gone")
    replayed = tpusim.replay(tmp_path / "run")
    assert (replayed.status, replayed.digest) == ("device_lost", report["digest"])


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{port}", "Nothing answers at 127.0.0.1:"),
        ("127.0.0.1", "is not the address of a Ray cluster's head"),
        ("ray://127.0.0.1:{port}", "is not the address of a Ray cluster's head"),
    ],
)
def test_an_address_that_leads_nowhere_is_bad_input(tmp_path, address, message):
    run = Run(tmp_path, None, "run", "script.py", "--address", address.format(port=free_port()))
    assert (run.finish(), run.process.returncode) == (None, 2)
    assert run.err.startswith("tpusim: ")
    assert message in run.err
