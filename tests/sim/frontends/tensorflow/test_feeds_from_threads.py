"""Threads that feed a running step, or drain it. Events force each order, so nothing depends on real time."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tpusim
from tpusim.runtime.threads.turns import Turns

tf = pytest.importorskip("tensorflow")
v1, raw = tf.compat.v1, tf.raw_ops
ENTRY = {"dtype": tf.float32, "shape": []}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("tpusim.runtime.threads.patience._PARKED_SECONDS", 0.2)
    monkeypatch.setattr("tpusim.runtime.threads.vigil._OVERFEEDING_SECONDS", 0.2)


@pytest.fixture
def stalls(monkeypatch):
    """It is released each time that a thread finds that it has to wait for another."""
    semaphore, wait = threading.Semaphore(0), Turns._wait
    monkeypatch.setattr(Turns, "_wait", lambda *args, **kwargs: (semaphore.release(), wait(*args, **kwargs)))
    return semaphore


def await_a_stall(stalls):
    while stalls.acquire(blocking=False):
        pass
    assert stalls.acquire(timeout=20)


def enqueue(value, core=0):
    return raw.InfeedEnqueue(input=tf.cast(value, tf.float32), shape=[], device_ordinal=core)


def dequeue(core=0):
    return raw.OutfeedDequeue(**ENTRY, device_ordinal=core)


def loop(trips, *, takes=True, gives=True, then=lambda total: total):
    """It sums its infeed, and gives each running total to its outfeed."""

    def body(trip, total):
        total = then(total + (raw.InfeedDequeue(**ENTRY) if takes else 1.0))
        with tf.control_dependencies([raw.OutfeedEnqueue(input=total)] if gives else []):
            return trip + 1, tf.identity(total)

    return lambda: tf.while_loop(lambda trip, _: trip < trips, body, (0, 0.0))[1]


def step_of(computation, replicas=1):
    def step():
        return v1.tpu.replicate(computation, [[]] * replicas)[0][0]

    return tf.function(step, autograph=False)


def started(function, *arguments, daemon=False):
    thread = threading.Thread(target=function, args=arguments, daemon=daemon)
    thread.start()
    return thread


def outcome(report):
    return report.digest, report.timing_digest, report.simulated_seconds


def test_eager_feed_ops_find_their_core_by_ordinal_or_by_device():
    with tpusim.simulate_tensorflow("v3-32") as simulator:
        raw.InfeedEnqueueTuple(inputs=[tf.constant([1, 2])], shapes=[[2]], device_ordinal=3)
        with tf.device("/job:worker/task:1/device:TPU:3"):
            raw.InfeedEnqueueTuple(inputs=[tf.constant([3, 4])], shapes=[[2]])
        for task, expected in enumerate(([2, 4], [6, 8])):
            with tf.device(f"/job:worker/task:{task}/device:TPU:3"):
                raw.OutfeedEnqueue(input=2 * raw.InfeedDequeueTuple(dtypes=[tf.int32], shapes=[[2]])[0])
            with tf.device(f"/job:worker/task:{task}/device:CPU:0"):
                assert raw.OutfeedDequeueV2(device_ordinal=3, dtype=tf.int32, shape=[2]).numpy().tolist() == expected
        assert "unread_messages" not in [each.kind for each in simulator.report().findings]


def test_nothing_depends_on_which_thread_is_faster(stalls, tmp_path):
    def run(order, record=None):
        def feed():
            for value in range(6):
                if order == "late":
                    await_a_stall(stalls)
                enqueue(value)
            for _ in range(3 * (order == "early")):  # As a feeder that never ends would have.
                enqueue(-1)

        with tpusim.simulate_tensorflow(queue_depth=2, record=record) as simulator:
            step, totals = step_of(loop(6)), []
            step.get_concrete_function()
            feeder, drain = started(feed), started(lambda: totals.extend(float(dequeue()) for _ in range(6)))
            if order == "early":
                feeder.join()
            assert step() == 15
            feeder.join()
            drain.join()
        assert totals == np.cumsum(range(6)).tolist()
        return simulator.report()

    late = run("late", tmp_path / "run.tpurec")
    assert outcome(late) == outcome(run("early")) == outcome(run("as they come"))
    assert outcome(tpusim.replay(tmp_path / "run.tpurec")) == outcome(late)


def test_a_late_feeder_does_not_reorder_the_steps_host_work(stalls):
    def run(is_late):
        def note(value):
            return tf.ensure_shape(
                tf.numpy_function(lambda value: seen.append(value) or value, [value], tf.float32), []
            )

        def feed():
            for core in (1, 0):
                for value in range(2):
                    if is_late and core == 0:
                        await_a_stall(stalls)
                    enqueue(10 * core + value, core)

        seen = []
        with tpusim.simulate_tensorflow() as simulator:
            body = loop(2, gives=False, then=lambda total: v1.tpu.outside_compilation(note, total))
            step = step_of(body, 2).get_concrete_function()
            feeder = started(feed)
            feeder.join(0 if is_late else None)
            step()
            feeder.join()
        return seen, outcome(simulator.report())

    assert run(is_late=True) == run(is_late=False)


def test_the_main_thread_may_feed_a_step_that_a_pool_runs(stalls):
    with tpusim.simulate_tensorflow() as simulator, ThreadPoolExecutor(2) as pool:
        result = pool.submit(step_of(loop(3, gives=False)))
        await_a_stall(stalls)
        for value in range(3):
            enqueue(value)
        assert result.result() == 3
        assert simulator.session.machine.now().seconds == simulator.report().simulated_seconds > 0


def test_an_outfeed_that_nobody_reads_is_a_hang_that_replays(tmp_path):
    with tpusim.simulate_tensorflow(record=tmp_path / "run.tpurec") as simulator:
        with pytest.raises(tpusim.Deadlock, match=r"(?s)outfeed of core 0 is full: it holds 1,024 .*--queue-depth"):
            step_of(loop(10**9, takes=False))()
        assert step_of(loop(1024, takes=False))() == 1024
    replayed = tpusim.replay(tmp_path / "run.tpurec")
    assert (replayed.status, replayed.digest) == ("deadlock", simulator.report().digest)
    assert [(each.waiter, each.on) for each in replayed.waits] == [("core 0", "a full outfeed")]


def test_any_number_of_entries_may_be_enqueued_ahead():
    with tpusim.simulate_tensorflow(queue_depth=2):
        for value in range(10):
            enqueue(value)
        started(lambda: [enqueue(value) for value in range(10, 20)]).join()
        enqueue(0.5)
        assert step_of(loop(20, gives=False))() == sum(range(20))
        assert step_of(loop(1, gives=False))() == 0.5


def test_a_step_that_fills_one_infeed_before_it_feeds_the_other_hangs():
    def run(depth):
        def in_turn():
            before = []
            for core in (0, 1):
                for _ in range(6):
                    with tf.control_dependencies(before):
                        before = [enqueue(tf.identity(1.0), core)]
            return before

        with tpusim.simulate_tensorflow(queue_depth=depth), tf.Graph().as_default(), v1.Session() as session:
            step = v1.tpu.replicate(loop(6, gives=False, then=v1.tpu.cross_replica_sum), [[], []])
            with tf.control_dependencies([tf.reduce_sum(tf.random.normal([9]))]):  # So the step is launched first.
                feeding = in_turn()
            return session.run([step, feeding])[0]

    assert run(depth=6) == [[126], [126]]
    with pytest.raises(tpusim.Deadlock, match="a full infeed"):
        run(depth=2)


def test_a_verdict_says_which_threads_it_rests_on():
    def feed_for_ever():
        while not done.is_set():
            enqueue(0, core=1)

    done = threading.Event()
    with tpusim.simulate_tensorflow(queue_depth=4):
        step = step_of(loop(1, gives=False))
        with pytest.raises(tpusim.Deadlock) as alone:
            step()
        assert "other threads" not in str(alone.value)
        threads = []
        try:
            for work, caveat in ((done.wait, "stayed parked"), (feed_for_ever, "only added to queues that are full")):
                threads.append(started(work))
                with pytest.raises(tpusim.Deadlock, match=f"other threads of the script {caveat}"):
                    step()
        finally:
            done.set()
            for each in threads:
                each.join()


def test_a_feeder_that_waits_for_data_does_not_hold_the_step_up():
    def numbers():
        yield 2.0
        assert has_stepped.wait(20)
        yield 3.0

    has_stepped = threading.Event()
    with tpusim.simulate_tensorflow():
        data = iter(tf.data.Dataset.from_generator(numbers, output_signature=tf.TensorSpec([])))
        step, feed = step_of(loop(1, gives=False)), tf.function(lambda: (enqueue(next(data)), None)[1])
        feeder = started(lambda: (feed(), feed()))
        assert step() == 2
        has_stepped.set()
        assert step() == 3
        feeder.join()


def test_a_sessions_threads_feed_drain_time_out_and_are_cancelled(stalls):
    def drain():
        totals.extend(session.run(taken) for _ in range(5))
        has_all.set()
        with pytest.raises(tf.errors.CancelledError):
            session.run(taken)
        totals.append("cancelled")

    totals, has_all = [], threading.Event()
    with tpusim.simulate_tensorflow(queue_depth=2) as simulator, tf.Graph().as_default():
        value = v1.placeholder(tf.float32, [])
        given, taken, (step,) = enqueue(value), dequeue(), v1.tpu.rewrite(loop(5))
        with v1.Session() as session:
            with pytest.raises(tf.errors.DeadlineExceededError):
                session.run(taken, options=v1.RunOptions(timeout_in_ms=1))
            threads = started(drain), started(lambda: [session.run(given, {value: each}) for each in range(5)])
            assert session.run(step) == 10, totals
            assert has_all.wait(20)
            await_a_stall(stalls)
        for each in threads:
            each.join()
    assert totals == [0, 1, 3, 6, 10, "cancelled"]
    assert simulator.report().ok


def test_a_step_waits_for_a_thread_that_fills_a_queue_of_the_host(stalls):
    with tpusim.simulate_tensorflow(), tf.Graph().as_default(), v1.Session() as session:
        queue = tf.queue.FIFOQueue(2, tf.float32, [[]])
        fill, (step,) = queue.enqueue(3.0), v1.tpu.rewrite(tf.square, [queue.dequeue()])
        thread = started(lambda: (stalls.acquire(timeout=20), session.run(fill)))
        assert session.run(step) == 9
        thread.join()


def test_a_daemon_that_still_waits_ends_with_the_block(stalls):
    with tpusim.simulate_tensorflow() as simulator:
        daemon = started(dequeue, daemon=True)
        await_a_stall(stalls)
    daemon.join()
    assert simulator.report().ok


def test_a_feeder_that_never_ends_is_held_to_the_pace_of_the_steps(monkeypatch):
    monkeypatch.setattr("tpusim.runtime.threads.turns._UNHELD_BYTES_MAX", 0)
    stop, fed = threading.Event(), []

    def feed():
        while not stop.is_set():
            fed.append(enqueue(1))

    with tpusim.simulate_tensorflow(queue_depth=2):
        step = step_of(loop(1, gives=False))
        enqueue(1)
        step()
        feeder = started(feed)
        while len(fed) < 2:
            time.sleep(0.01)
        for _ in range(3):
            time.sleep(0.2)
            assert step() == 1
        count = len(fed)
        stop.set()
        feeder.join()
    assert count < 12


def test_entries_ahead_of_the_first_step_are_not_held(monkeypatch):
    monkeypatch.setattr("tpusim.runtime.threads.turns._UNHELD_BYTES_MAX", 0)
    monkeypatch.setattr("tpusim.runtime.threads.turns._HOLD_SECONDS", 600)
    with tpusim.simulate_tensorflow(queue_depth=2):
        feeder, deadline = started(lambda: [enqueue(each) for each in range(6)]), time.monotonic() + 60
        while feeder.is_alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not feeder.is_alive()
        assert step_of(loop(6, gives=False))() == 15


def test_an_eager_shutdown_empties_the_feeds():
    with tpusim.simulate_tensorflow():
        resolver, step = tf.distribute.cluster_resolver.TPUClusterResolver(""), step_of(loop(1, gives=False))
        enqueue(1)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        enqueue(2)
        assert step() == 1
        tf.tpu.experimental.shutdown_tpu_system(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        enqueue(3)
        assert step() == 3
