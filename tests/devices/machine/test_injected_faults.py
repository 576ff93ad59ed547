import numpy as np
import pytest

import tpusim
from support.programs import messages, round_trip, rows, save


@pytest.fixture
def run(tmp_path):
    path = save(round_trip(4), tmp_path)
    return lambda *faults, **options: tpusim.run(path, inputs=rows(4), fetch="y", steps=4, faults=faults, **options)


def test_a_slow_core_costs_time_from_its_step_and_changes_no_value(run):
    usual, late, early = run(), run("slow_core:core=1,factor=50,step=3"), run("slow_core:core=1,factor=50")
    assert usual.digest == late.digest == early.digest
    lost_late, lost_early = (each.simulated_seconds - usual.simulated_seconds for each in (late, early))
    assert lost_early == pytest.approx(2 * lost_late)
    assert lost_late > 0


def test_a_slow_link_holds_up_transfers_and_collectives(run):
    usual, slow = run(), run("slow_link:core=0,factor=10")
    assert slow.digest == usual.digest
    assert slow.time["compute"] == usual.time["compute"]
    assert slow.simulated_seconds > 3 * usual.simulated_seconds


def test_a_lost_message_hangs_the_step(run):
    report = run("lost_message:core=2,step=2")
    assert (report.status, report.launches) == ("deadlock", 2)
    assert "of core 2, was lost in step 2" in messages(report)
    assert "likely cause: a planted fault dropped a message" in report.findings[0].message


@pytest.mark.parametrize(("fault", "victim"), [("preempt_core:core=3", "Core 3"), ("preempt_host:host=0", "Host 0")])
def test_a_preemption_strikes_at_its_time(run, fault, victim):
    moment = 0.6 * run().simulated_seconds
    report = run(f"{fault},time={moment}")
    assert report.status == "device_lost"
    assert f"{victim} was preempted in step 3" in messages(report)


def test_the_seed_picks_the_victim(run):
    victims = [run("preempt_core", seed=seed).findings[0].message for seed in (0, 0, 1, 2, 3, 4)]
    assert victims[0] == victims[1]
    assert len(set(victims)) > 1


def test_a_lost_message_without_a_core_is_one_that_is_really_sent():
    def call_back_from_replica_0(x):
        ask = lambda: -tpusim.outside_compilation(np.sin, -x)  # noqa: E731
        return tpusim.cond(tpusim.replica_id() == 0, ask, lambda: x)

    with tpusim.Simulator(faults=["lost_message"]) as sim, pytest.raises(tpusim.Deadlock):
        tpusim.replicate(sim)(call_back_from_replica_0)(np.zeros(8))


@pytest.mark.parametrize("fault", ["preempt_core:step=9", "slow_core:time=60", "slow_link:time=60"])
def test_a_fault_that_never_strikes_says_so(run, fault):
    report = run(fault)
    assert report.ok
    assert "Nothing happened" in messages(report)


@pytest.mark.parametrize(
    "fault", ["slow_core:step=2", "slow_link:step=3", "lost_message:step=2", "preempt_core:step=3"]
)
def test_a_run_with_a_fault_replays(run, tmp_path, fault):
    report = run(fault, record=tmp_path / "run.tpurec", seed=5)
    again = tpusim.replay(tmp_path / "run.tpurec")
    assert (again.status, again.digest, again.timing_digest) == (report.status, report.digest, report.timing_digest)


@pytest.mark.parametrize(
    "fault", ["fire", "slow_core:core=8", "slow_core:factor=0.5", "slow_core:step=x", "lost_message:factor=2"]
)
def test_a_bad_fault_is_refused(run, fault):
    with pytest.raises(tpusim.InputError, match="fault"):
        run(fault)


def test_a_preempted_simulator_stays_lost():
    with tpusim.Simulator(faults=["preempt_host:step=2"]) as sim:
        step = tpusim.replicate(sim)(lambda x: x + 1)
        step(np.zeros(8))
        for _ in range(2):
            with pytest.raises(tpusim.DeviceLost):
                step(np.zeros(8))
