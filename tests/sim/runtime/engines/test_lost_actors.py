"""A killed actor ends the run as `device_lost`, whatever the run is doing at the time."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import tpusim
from support.ray_nodes import is_alive, wait_until

pytestmark = pytest.mark.usefixtures("ray_instance")


def quick(sim):
    return tpusim.replicate(sim)(lambda x: tpusim.cross_replica_sum(x))


def endless_on_core_0(sim):
    return tpusim.replicate(sim, replicas=1)(lambda x: tpusim.while_loop(lambda y: y > 0, np.sqrt, x))


def asleep_on_host_0(sim):
    return tpusim.replicate(sim, replicas=1)(
        lambda x: tpusim.outside_compilation(lambda _: time.sleep(999), x, returns=x)
    )


def asleep_on_the_last_host(sim):
    def nap(replica):
        time.sleep(999 * int(replica == 15))
        return 0

    return tpusim.replicate(sim)(lambda x: tpusim.outside_compilation(nap, tpusim.replica_id(), returns=0))


@pytest.mark.parametrize(
    ("victim", "named", "busy"),
    [
        ("core 0", "process of cores 0-7 died", quick),
        ("core 9", "process of cores 8-15 died", endless_on_core_0),
        ("core 9", "process of cores 8-15 died", asleep_on_host_0),
        ("core 0", "process of cores 0-7 died", asleep_on_the_last_host),
        ("host 2", "hosts 2-3", quick),
        ("host 0", "process of host 0 died", quick),
    ],
)
def test_the_loss_is_named_and_the_recording_replays(tmp_path, victim, named, busy):
    with tpusim.Simulator("v5e-16", cores_per_actor=8, record=tmp_path / "run") as sim:
        quick(sim)(np.ones(16))
        step = busy(sim)
        pids = {device.name: device.pid for device in sim.report().devices}
        threading.Timer(1, os.kill, (pids[victim], signal.SIGKILL)).start()
        with pytest.raises(tpusim.DeviceLost, match=named):  # noqa: PT012
            while True:
                step(np.ones(step.replicas))
        with pytest.raises(tpusim.DeviceLost, match=named):
            step(np.ones(step.replicas))
    report, replayed = sim.report(), tpusim.replay(tmp_path / "run")
    assert report.status == replayed.status == "device_lost", replayed.findings
    assert named in report.findings[0].message
    assert replayed.launches >= 1
    wait_until(lambda: not any(map(is_alive, pids.values())), "every actor is gone")


@pytest.mark.parametrize(("victim", "named"), [("core 9", "cores 8-15"), ("host 0", "host 0")])
def test_a_frozen_process_is_not_said_to_have_died(victim, named):
    with tpusim.Simulator("v5e-16", cores_per_actor=8) as sim:
        step = quick(sim)
        step(np.ones(16))
        pids = {device.name: device.pid for device in sim.report().devices}
        os.kill(pids[victim], signal.SIGSTOP)
        with pytest.raises(tpusim.DeviceLost, match=f"process of {named} stopped answering and is suspended"):
            step(np.ones(16))
    wait_until(lambda: not any(map(is_alive, pids.values())), "every actor is gone")
