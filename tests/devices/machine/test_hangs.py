import numpy as np
import pytest

import tpusim
from support.programs import KEY, everyone, messages, replicated, rows, save, split_by_hand
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Shape


def run_split(tmp_path, host, **options):
    return tpusim.run(save(split_by_hand(host, **options), tmp_path), inputs=rows(1), fetch="y", target="host")


def test_a_graph_that_is_already_split_runs(tmp_path):
    report = run_split(tmp_path, lambda g, receive, send: [send(g.Cos(receive()))])
    np.testing.assert_allclose(report.outputs["y"], np.cos(rows(1)["x"]), rtol=1e-6)
    assert [(each.key, each.messages, each.bytes) for each in report.channels] == [(KEY, 2, 24)]
    assert report.host_round_trips == 1


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        (lambda g, receive, send: [receive()], f"nothing that the host can still run sends on {KEY} to core 0"),
        (lambda g, receive, send: [send(receive("other"))], f"sends on {KEY}, not other"),
        (
            lambda g, receive, send: [send(receive(ordinal=1))],
            "is awaited for core 1, but its messages lie unread for core 0",
        ),
        (lambda g, receive, send: [send(receive(), ordinal=3)], "lie unread for core 3"),
        (lambda g, receive, send: [send(g.AddV2(receive(), receive()))], f"receives on {KEY} again before it answers"),
        (lambda g, receive, send: [send(receive(), "typo")], "What it sent on typo lies unread"),
        (lambda g, receive, send: [send(receive(), after=["y"])], "it depends on the results of the waiting cluster"),
        (lambda g, receive, send: [send(receive()) and "y"], "but nothing that is fetched needs it"),
        (lambda g, receive, send: [receive(after=[send(receive())])], "core 0 finished after sending 1"),
    ],
)
def test_a_hang_names_its_likely_cause(tmp_path, host, cause):
    report = run_split(tmp_path, host)
    assert (report.status, report.exit_code) == ("deadlock", 1)
    assert cause in messages(report)


def test_a_hang_lists_who_waits_for_whom(tmp_path):
    report = run_split(tmp_path, lambda g, receive, send: [send(receive("other", name="on_host"))])
    assert {(edge.waiter, edge.awaited, edge.on, edge.place) for edge in report.waits} == {
        ("core 0", "the host", KEY, "XlaHostCompute 'on_core'"),
        ("the host", "core 0", "other", "_XlaRecvAtHost 'on_host'"),
    }


def test_a_reply_of_the_wrong_shape_is_a_channel_error(tmp_path):
    report = run_split(tmp_path, lambda g, receive, send: [send(receive())], reply=(4,))
    assert report.status == "channel_error"
    assert "sent float32[3] but core 0 expects float32[4]" in messages(report)


def test_a_message_that_nobody_reads_is_reported(tmp_path):
    report = run_split(tmp_path, lambda g, receive, send: [send(g.const([1, 2, 3], np.float32))])
    assert (report.status, [finding.kind for finding in report.findings][:1]) == ("ok", ["unread_messages"])


def test_replicas_in_different_collectives_wait_for_each_other(tmp_path):
    def body(g, x):
        def swap(f, x):
            return [f.CollectivePermute(x, f.const([[0, 1], [1, 0]], np.int32), name="swap")]

        is_positive = g.Greater(g.Sum(x, g.const(0)), g.const(0.0))
        return g.cond(is_positive, lambda f, x: [f.CrossReplicaSum(x, everyone(f, 2), name="total")], swap, x)

    report = tpusim.run(save(replicated(body), tmp_path), inputs={"x": [[1, 1, 1], [-1, -1, -1]]}, fetch="y")
    assert "core 0 reached CrossReplicaSum 'total', while core 1 reached CollectivePermute 'swap'" in messages(report)


def test_alike_collectives_in_opposite_branches_meet_with_a_warning(tmp_path):
    def body(g, x):
        branches = [lambda f, x, name=name: [f.CrossReplicaSum(x, everyone(f, 2), name=name)] for name in "ab"]
        return g.cond(g.Greater(g.Sum(x, g.const(0)), g.const(0.0)), *branches, x)

    report = tpusim.run(save(replicated(body), tmp_path), inputs={"x": [[3, 3, 3], [-1, -1, -1]]}, fetch="y")
    assert report.outputs["y"].tolist() == [[2, 2, 2]] * 2
    assert "Some cores ran CrossReplicaSum 'a' and others CrossReplicaSum 'b'" in messages(report)


def test_a_starved_infeed_says_how_much_came(tmp_path):
    def take(f, x):
        return [f.AddV2(x, f.InfeedDequeue(dtype=DType.FLOAT, shape=Shape((3,))))]

    g = replicated(lambda g, x: g.repeat(3, take, x)[0], replicas=1)
    g.InfeedEnqueue(g.const([1, 2, 3], np.float32), shape=Shape((3,)), device_ordinal=0, name="feed")
    report = tpusim.run(save(g, tmp_path), inputs=rows(1), fetch="y", target="feed")
    assert "the infeed of core 0 ran dry: the host enqueued 1" in messages(report)


def test_a_simulator_goes_on_after_a_hang():
    with tpusim.Simulator() as sim:

        @tpusim.replicate(sim, replicas=2)
        def step(x):
            return tpusim.cond(x > 0, tpusim.cross_replica_sum, lambda x: x, x)

        with pytest.raises(tpusim.Deadlock, match="core 1 finished without the collective"):
            step(np.array([1.0, -1.0]))
        assert step(np.array([1.0, 2.0])).tolist() == [3, 3]


@pytest.mark.parametrize("on_host", [False, True])
def test_an_endless_loop_can_be_bounded(on_host):
    def spin(x):
        return tpusim.while_loop(lambda x: x > 0, lambda x: x + 1.0, x)

    with tpusim.Simulator(max_iterations=3000) as sim:
        step = tpusim.replicate(sim, replicas=1)(lambda x: tpusim.outside_compilation(spin, x) if on_host else spin(x))
        with pytest.raises(tpusim.RuntimeFault, match=r"limit of 3,000 loop iterations at .*test_hangs.py"):
            step(np.ones(1))
