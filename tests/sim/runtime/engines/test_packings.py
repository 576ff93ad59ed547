"""However the cores are packed into actors, and the actors under hosts, the results are the local engine's."""

import os
import sys
from contextlib import closing, contextmanager

import numpy as np
import pytest
import ray
from numpy.testing import assert_array_equal

import tpusim
from tpusim.devices.actors import fleet
from tpusim.devices.actors.cores import RayCores
from tpusim.devices.actors.packing import Packing
from tpusim.devices.hardware.slices import find_slice
from tpusim.frontends.frameworks import _CallerSimulator as CallerSimulator
from tpusim.runtime.engines.ray_instance import placed_on_ray
from tpusim.runtime.session import core_options

on_ray = pytest.mark.usefixtures("ray_instance")


def mixed_step(sim):
    """Every kind of collective, a callback and a variable."""
    count, total = sim.slice.num_devices, tpusim.Variable(np.float32(0))

    @tpusim.replicate(sim)
    def step(x):
        halves = [list(range(0, count, 2)), list(range(1, count, 2))]
        x = tpusim.collective_permute(x, [(source, (source + 3) % count) for source in range(count)])
        x = tpusim.all_to_all(x + tpusim.cross_replica_sum(np.sin(x), halves), 0, 0)
        total.assign_add(tpusim.cross_replica_sum(tpusim.outside_compilation(np.median, x, returns=np.float32(0))))
        return x * total

    return step


def two_steps(make=tpusim.Simulator, tpu="v5e-16", width=3, **choices):
    with make(tpu, **choices) as sim:
        step, count = mixed_step(sim), sim.slice.num_devices
        result = step(step(np.random.default_rng(0).random((count, count, width), np.float32)))
    return result, sim.report()


def processes(report, kind):
    return {device.name: device.pid for device in report.devices if device.kind == kind}


@pytest.mark.parametrize("cores_per_actor", range(1, 20))
def test_an_actor_holds_no_more_cores_than_asked_and_only_those_of_its_station(cores_per_actor):
    tpu = find_slice("v5e-32")
    packing = Packing(tpu, cores_per_actor)
    assert max(map(packing.seats.count, packing.seats)) <= cores_per_actor
    assert all(device.host in packing.hosts_of(packing.seats[device.id].station) for device in tpu.devices)
    assert [host for station in range(packing.num_stations) for host in packing.hosts_of(station)] == list(range(8))


@on_ray
@pytest.mark.parametrize(("cores_per_actor", "hosts", "cores"), [(1, 4, 16), (3, 4, 8), (8, 2, 2), (100, 1, 1)])
def test_digests_do_not_depend_on_the_packing(cores_per_actor, hosts, cores):
    (expected, local), (result, report) = two_steps(), two_steps(cores_per_actor=cores_per_actor)
    assert_array_equal(result, expected)
    assert (report.engine, report.digest, report.timing_digest) == ("ray", local.digest, local.timing_digest)
    host_pids, core_pids = processes(report, "host"), processes(report, "core")
    assert (list(host_pids), len(core_pids)) == (["host 0", "host 1", "host 2", "host 3"], 16)
    assert (len(set(host_pids.values())), len(set(core_pids.values()))) == (hosts, cores)
    assert len({os.getpid(), *host_pids.values(), *core_pids.values()}) == 1 + hosts + cores


@on_ray
@pytest.mark.parametrize("make", [tpusim.Simulator, CallerSimulator])
def test_large_tensors_arrive_whole_and_writable(make):
    (expected, local), (result, report) = two_steps(width=4000), two_steps(make, width=4000, cores_per_actor=8)
    assert_array_equal(result, expected)
    assert result.flags.writeable
    assert report.digest == local.digest
    assert (processes(report, "host")["host 0"] == os.getpid()) == (make is CallerSimulator)


@pytest.fixture
def cores_called_from_here(monkeypatch):
    """What host 0's actor does for a CallerSimulator is done in this process, where a test can look into it."""

    @contextmanager
    def open_cores(settings, tpu):
        with placed_on_ray(settings, tpu) as (place, _), closing(RayCores(core_options(settings, tpu), place)) as cores:
            yield cores

    monkeypatch.setattr("tpusim.runtime.engines.caller.open_cores", open_cores)


@pytest.fixture
def calls(monkeypatch, cores_called_from_here):
    """Host 0's calls to core actors, and the bytes that go either way."""
    seen = {"methods": [], "bytes": 0}
    send, unseal = fleet.Fleet.send, fleet.unseal

    def measuring(envelope):
        seen["bytes"] += len(ray.cloudpickle.dumps(envelope))
        return envelope

    def counting(self, method, envelopes):
        seen["methods"] += [method] * len(envelopes)
        return send(self, method, {seat: measuring(each) for seat, each in envelopes.items()})

    monkeypatch.setattr(fleet.Fleet, "send", counting)
    monkeypatch.setattr(fleet, "unseal", lambda envelope: unseal(measuring(envelope)))
    return seen


@on_ray
@pytest.mark.parametrize("elements", [16_000, 160_000])  # Ray would inline the first in a reply, and not the second.
def test_collectives_pass_host_0_by_and_an_actors_cores_share_calls(calls, elements):
    with CallerSimulator("v5e-16", cores_per_actor=8) as sim:

        @tpusim.replicate(sim)
        def step(x):
            return tpusim.cross_replica_sum(np.tile(x, elements)).max()

        assert_array_equal(step(np.ones((16, 1))), np.full(16, 16))
    assert calls["methods"] == ["load"] * 2 + ["advance"] * 2 + ["combine"] + ["advance"] * 2
    assert calls["bytes"] < 4 * 16_000


@on_ray
def test_a_callback_runs_on_its_replicas_host(capfd):
    def where(replica):
        print("replica", replica)
        os.write(2, b"natively\n" * int(replica == 15))
        return os.getpid()

    def in_a_host_branch(replica):
        return tpusim.cond(replica >= 0, lambda: tpusim.outside_compilation(os.getpid, returns=0), lambda: replica)

    with tpusim.Simulator("v5e-16", cores_per_actor=4) as sim:

        @tpusim.replicate(sim)
        def step():
            replica = tpusim.replica_id()
            direct = tpusim.outside_compilation(where, replica, returns=0)
            return direct, tpusim.outside_compilation(in_a_host_branch, replica)

        pids, hosts = step(), processes(sim.report(), "host")
    hosts["host 0"] = os.getpid()  # Its callbacks are the script's own.
    assert_array_equal(pids, [[hosts[f"host {replica // 4}"] for replica in range(16)]] * 2)
    printed = capfd.readouterr()
    assert sorted(printed.out.splitlines()) == sorted(f"replica {replica}" for replica in range(16))
    assert printed.err == "natively\n"


@on_ray
def test_a_callback_fails_on_another_host_as_it_does_locally():
    def picky(replica):
        return 1 // (int(replica) - 13)

    messages = []
    for choices in ({}, {"cores_per_actor": 8}):
        with tpusim.Simulator("v5e-16", **choices) as sim, pytest.raises(tpusim.RuntimeFault) as caught:
            tpusim.replicate(sim)(lambda: tpusim.outside_compilation(picky, tpusim.replica_id(), returns=0))()
        messages.append(str(caught.value))
    assert "ZeroDivisionError" in messages[0]
    assert messages[0] == messages[1]


@on_ray
def test_a_recording_replays_on_any_packing(tmp_path):
    _, recorded = two_steps(record=tmp_path / "run", cores_per_actor=16)
    for choices in ({}, {"cores_per_actor": 8}):
        replayed = tpusim.replay(tmp_path / "run", **choices)
        assert (replayed.status, replayed.digest) == ("ok", recorded.digest)
    assert len(set(processes(replayed, "core").values())) == 2


@on_ray
def test_host_0_compiles_an_xla_stretch_once_and_cores_run_that_code(monkeypatch, cores_called_from_here):
    pytest.importorskip("jax")
    from tpusim.devices.executors import xla

    export, exported = xla.export_kernel, []

    def export_a_cosine(*arguments):
        exported.append(export(*arguments))
        return exported[0]

    monkeypatch.setattr(xla, "export_kernel", export_a_cosine)
    x = np.arange(4, dtype=np.float32)
    with CallerSimulator("v4-8", executor="xla", cores_per_actor=2) as sim:
        results = [tpusim.replicate(sim)(lambda x, function=function: function(x))(x) for function in (np.cos, np.sin)]
    assert len(exported) == 2
    np.testing.assert_allclose(results, [np.cos(x)] * 2, atol=1e-6)


@on_ray
def test_more_processes_than_memory_holds_are_refused(monkeypatch, cores_called_from_here):
    monkeypatch.setattr("tpusim.devices.actors.placement._PROCESS_BYTES", sys.maxsize)
    with pytest.raises(tpusim.InputError, match=r"would take 20 processes.*--cores-per-actor"):
        two_steps(CallerSimulator, engine="ray")


@on_ray
def test_a_process_cannot_join_a_second_cluster():
    with pytest.raises(tpusim.InputError, match="Ray allows one connection"):
        tpusim.Simulator(address="127.0.0.1:1")


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"cores_per_actor": 0}, "at least 1 core"),
        ({"engine": "local", "cores_per_actor": 2}, "only to the ray engine"),
        ({"engine": "local", "address": "auto"}, "only to the ray engine"),
    ],
)
def test_choices_that_make_no_sense_are_refused(choices, message):
    with pytest.raises(tpusim.InputError, match=message):
        tpusim.run("host_round_trip", **choices)
