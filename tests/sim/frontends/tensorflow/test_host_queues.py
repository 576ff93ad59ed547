"""The host's queues in a step. What ends must end as in plain TensorFlow, and what would block there is a deadlock."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import tpusim

tf = pytest.importorskip("tensorflow")
v1, raw = tf.compat.v1, tf.raw_ops


def on_a_core(x):
    return v1.tpu.rewrite(tf.negative, [x])[0]


def in_a_step(work, negate=on_a_core):
    """It runs in one function with a cluster, so it is the simulator's to run."""

    def step():
        tensors = [each for each in tf.nest.flatten(work()) if isinstance(each, tf.Tensor)]
        return tensors, negate(tf.constant(1.0))

    return tf.function(step, autograph=False)()[0]


def both_ways(make_queue, script):
    """`script` is given the queue, what runs a step, and a thread."""
    found = []
    for context, negate in ((nullcontext, tf.negative), (tpusim.simulate_tensorflow, on_a_core)):
        with context(), ThreadPoolExecutor(1) as thread:
            queue = make_queue()
            try:
                found.append(script(queue, partial(in_a_step, negate=negate), thread))
            finally:
                queue.close(cancel_pending_enqueues=True)
    return found


def overfill_own_queue():
    handle = raw.FIFOQueueV2(component_types=[tf.float32], shapes=[()], capacity=1, shared_name="own")
    raw.QueueEnqueueManyV2(handle=handle, components=[[1.0, 2.0]])


def staged(times):
    area = {"dtypes": [tf.float32], "capacity": 1, "shared_name": f"staged_{times}"}
    for key in range(times):
        raw.MapStage(key=np.int64(key), indices=[0], values=[1.0], **area)


def unstage_another_key():
    area = {"dtypes": [tf.float32], "shared_name": "lacks_a_key"}
    raw.MapStage(key=np.int64(0), indices=[0], values=[1.0], **area)
    return raw.MapUnstage(key=np.int64(1), indices=[0], **area)


def take_too_many_gradients():
    handle = raw.ResourceConditionalAccumulator(dtype=tf.float32, shape=(), shared_name="gradients")
    raw.ResourceAccumulatorApplyGradient(handle=handle, local_step=np.int64(0), gradient=1.0)
    return raw.ResourceAccumulatorTakeGradient(handle=handle, num_required=2, dtype=tf.float32)


@pytest.mark.parametrize(
    "work",
    [
        lambda queue: [queue.enqueue(1.0) for _ in range(3)],
        lambda queue: queue.enqueue_many([[1.0, 2.0, 3.0]]),
        lambda queue: (queue.enqueue_many([[1.0, 2.0]]), queue.dequeue_many(3)),
        lambda queue: overfill_own_queue(),
        lambda queue: staged(2),
        lambda queue: unstage_another_key(),
        lambda queue: [raw.Stage(values=[np.ones(2)], memory_limit=24, shared_name="of_24_bytes") for _ in range(2)],
        lambda queue: take_too_many_gradients(),
    ],
    ids=["enqueue", "enqueue_many", "dequeue_many", "a queue of the step's", "MapStage", "key", "bytes", "gradients"],
)
def test_waiting_in_vain_is_a_deadlock(work):
    with tpusim.simulate_tensorflow():
        queue = tf.queue.FIFOQueue(2, tf.float32, [()])
        with pytest.raises(tpusim.Deadlock, match="for data, or for room"):
            in_a_step(lambda: work(queue))


def test_a_key_that_comes_late_from_another_thread():
    area = {"dtypes": [tf.float32], "indices": [0], "shared_name": "late_key"}
    with tpusim.simulate_tensorflow():
        raw.MapStage(key=np.int64(0), values=[1.0], **area)
        stager = threading.Timer(4, lambda: raw.MapStage(key=np.int64(1), values=[7.0], **area))
        stager.start()
        assert in_a_step(lambda: [raw.MapUnstage(key=np.int64(key), **area) for key in (1, 0)]) == [7, 1]
        stager.join()


def test_a_wait_in_vain_for_a_key_takes_nothing_later():
    area = {"dtypes": [tf.float32], "indices": [0], "shared_name": "wanted_twice"}
    with tpusim.simulate_tensorflow():
        raw.MapStage(key=np.int64(0), values=[1.0], **area)
        with pytest.raises(tpusim.Deadlock):
            in_a_step(lambda: raw.MapUnstage(key=np.int64(1), **area))
        raw.MapStage(key=np.int64(1), values=[7.0], **area)
        assert in_a_step(lambda: raw.MapUnstage(key=np.int64(1), **area)) == [7]


def test_one_run_takes_the_gradient_that_its_cluster_makes():
    with tpusim.simulate_tensorflow(), tf.Graph().as_default(), v1.Session() as session:
        accumulator = v1.ConditionalAccumulator(tf.float32, ())
        applied = accumulator.apply_grad(on_a_core(tf.constant(2.0)))
        assert session.run([accumulator.take_grad(1), applied])[0] == -2


def test_a_kernels_error_comes_back_from_its_thread():
    with tpusim.simulate_tensorflow(), pytest.raises(tf.errors.ResourceExhaustedError, match="memory limit"):
        in_a_step(lambda: raw.Stage(values=[np.ones(4)], memory_limit=24, shared_name="too_small"))


def test_a_shuffling_queue_keeps_its_least_until_it_is_closed():
    with tpusim.simulate_tensorflow():
        queue = tf.queue.RandomShuffleQueue(8, 2, tf.int32, [()])
        queue.enqueue_many([[1, 2, 3]])
        (first,) = in_a_step(queue.dequeue)
        with pytest.raises(tpusim.Deadlock, match="QueueDequeueV2"):
            in_a_step(queue.dequeue)
        queue.close()
        assert sorted([first, *in_a_step(lambda: queue.dequeue_many(2))[0]]) == [1, 2, 3]


def test_a_step_enqueues_more_than_fits_while_a_thread_drains():
    def script(queue, step, thread):
        drained = thread.submit(queue.dequeue_many, 7)
        step(lambda: queue.enqueue_many([list(range(7)), list("abcdefg")]))
        return [each.numpy().tolist() for each in drained.result()]

    plain, simulated = both_ways(lambda: tf.queue.FIFOQueue(2, [tf.int32, tf.string], [(), ()]), script)
    assert simulated == plain


@pytest.mark.parametrize(("method", "count"), [("dequeue_many", 5), ("dequeue_up_to", 5), ("dequeue_up_to", 9)])
def test_a_step_dequeues_more_than_fits_while_a_thread_fills(method, count):
    def fill(queue):
        for size in (1, 0, 3, 2, 1):
            queue.enqueue([np.ones((size, 3 - size), np.float32), np.array([b"x"] * size, object)])
        queue.close()

    def script(queue, step, thread):
        thread.submit(fill, queue)
        return [each.numpy().tolist() for each in step(lambda: getattr(queue, method)(count))]

    plain, simulated = both_ways(
        lambda: tf.queue.PaddingFIFOQueue(2, [tf.float32, tf.string], [(None, None), (None,)]), script
    )
    assert simulated == plain


def test_a_queue_that_closes_short_of_a_batch_is_out_of_range():
    def script(queue, step, thread):
        thread.submit(lambda: (queue.enqueue_many([[1, 2, 3]]), queue.close()))
        with pytest.raises(tf.errors.OutOfRangeError):
            step(lambda: queue.dequeue_many(5))

    both_ways(lambda: tf.queue.FIFOQueue(2, tf.int32, [()]), script)


def test_one_run_of_a_session_passes_a_batch_through_a_smaller_queue():
    with tpusim.simulate_tensorflow(), tf.Graph().as_default(), v1.Session() as session:
        queue = tf.queue.FIFOQueue(2, tf.float32, [()])
        fill = queue.enqueue_many([on_a_core(tf.range(5.0))])
        assert session.run([queue.dequeue_many(5), fill])[0].tolist() == [0, -1, -2, -3, -4]
