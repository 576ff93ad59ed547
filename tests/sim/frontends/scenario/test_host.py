"""Outside compilation: traced functions, Python callbacks, prints, assertions and host variables."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tpusim
from support.steps import run_traced
from tpusim.channels.faults import ChannelError, RuntimeFault

ROWS = np.arange(8, dtype=np.float32).reshape(4, 2)


def test_a_traced_function_runs_on_the_host_between_two_parts_of_the_core_s_program(sim):
    scale = tpusim.Variable(2.0)

    @tpusim.replicate(sim, replicas=4)
    def step(x):
        scale.assign_add(1)
        return -tpusim.outside_compilation(lambda v: tpusim.cond(v[0] > 4, lambda: v * scale, lambda: v), x + 1)

    assert_array_equal(step(ROWS), [[-1, -2], [-3, -4], [-15, -18], [-21, -24]])
    assert sim.report().channels


def test_a_callback_gets_arrays_of_its_own_and_other_arguments_as_they_are():
    def callback(batch, label):
        batch["x"].sort()
        return {"sorted": batch["x"].tolist()[0], "length": len(label) + batch["bonus"]}

    def step(x):
        y = -x
        returns = {"sorted": tpusim.TensorSpec((), np.float16), "length": 0}
        results = tpusim.outside_compilation(callback, {"x": y, "bonus": 10}, "abc", returns=returns)
        return y, results["sorted"], results["length"]

    y, least, length = run_traced(step, [1.0, 2.0])
    assert (y.tolist(), least, least.dtype, length) == ([-1, -2], -2, np.float16, 13)


def test_effects_keep_program_order_even_when_no_result_needs_them(sim):
    log = []

    def note(*values):
        tpusim.outside_compilation(lambda *seen: log.append(" ".join(map(str, seen))), *values, returns=())

    @tpusim.replicate(sim, replicas=1)
    def step(count):
        note("start", count * 1)
        tpusim.while_loop(lambda i: i < count, lambda i: (note("turn", i), i + 1)[1], 0)
        tpusim.cond(count > 1, lambda: note("many"), lambda: note("few"))
        note("end")

    assert step(2) is None
    step(0)
    assert log == ["start 2", "turn 0", "turn 1", "many", "end", "start 0", "few", "end"]


def test_all_replicas_update_one_host_variable(sim):
    total = tpusim.Variable(np.zeros(2), host=True)

    @tpusim.replicate(sim, replicas=4)
    def step(x):
        def body(turn):
            tpusim.outside_compilation(total.assign_add, x * turn)
            return turn + 1

        tpusim.outside_compilation(total.assign_add, x + 1)
        tpusim.while_loop(lambda turn: turn < 3, body, 0)

    step(ROWS)
    step(ROWS)
    assert_array_equal(total.numpy(), 2 * (4 * ROWS + 1).sum(0))


def test_prints(capfd):
    def step(x):
        tpusim.host_print("100%s {}", {"x": x, "a": (x[1], None)}, 3)
        tpusim.outside_compilation(lambda: tpusim.host_print(x.sum()))
        return x

    run_traced(step, np.arange(8))
    assert capfd.readouterr().out == "100%s {} {'x': [0 1 2 ... 5 6 7], 'a': (1, None)} 3\n28\n"


def test_an_assertion_shows_its_values_and_line():
    def step(x):
        tpusim.host_assert(x.max() < 5, "too large:", x)
        return x

    assert_array_equal(run_traced(step, [1, 4]), [1, 4])
    with pytest.raises(RuntimeFault, match=r"test_host\.py:\d+.*too large: \[1 5\]"):
        run_traced(step, [1, 5])


@pytest.mark.parametrize(
    ("result", "returns", "message"),
    [
        ([1, 2, 3], np.zeros(2), r"returned float32\[3\], but the program declares float32\[2\]"),
        (0.5, 0, "float32 values cannot be used as int32"),
        (None, 0, "NoneType"),
        (1, (0, 0), r"returned int, .* declares \(int32\[\], int32\[\]\)"),
        ({"a": 1}, {"b": 0}, "returned {'a': int}"),
    ],
)
def test_a_callback_that_breaks_its_promise_is_a_fault(result, returns, message):
    with pytest.raises(ChannelError, match=rf"test_host\.py:\d+.*{message}"):
        run_traced(lambda: tpusim.outside_compilation(lambda: result, returns=returns))


def test_a_callback_that_raises_is_a_fault():
    with pytest.raises(RuntimeFault, match="division by zero"):
        run_traced(lambda: tpusim.outside_compilation(lambda: 1 / 0, returns=0.0))


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_what_a_callback_can_do_with_its_closure(engine, request):
    if engine == "ray":
        request.getfixturevalue("ray_instance")
    w = tpusim.Variable(1.0)

    def run(use):
        step = tpusim.replicate(sim, replicas=1)(
            lambda x: w + tpusim.outside_compilation(lambda: use(x, step), returns=0.0)
        )
        return step(0.0)

    with tpusim.Simulator(engine=engine) as sim:
        assert run(lambda x, step: step.replicas) == [2]
        for use in (lambda x, step: w.numpy(), lambda x, step: np.median(x), lambda x, step: step(1.0)):
            with pytest.raises(RuntimeFault, match="a Python callback cannot"):
                run(use)


def test_keys_name_the_step_and_do_not_change_with_its_arithmetic():
    def keys(extra):
        with tpusim.Simulator("v3-8") as sim:

            def train(x):
                turn = lambda v: extra(tpusim.outside_compilation(np.sin, -v)) + 9  # noqa: E731
                return tpusim.while_loop(lambda v: v < 5, turn, extra(x))

            for _ in range(2):
                tpusim.replicate(sim, replicas=1)(train)(1.0)
            return {channel.key for channel in sim.report().channels}

    clusters = ("cluster_train", "cluster_train_1")
    expected = {key for c in clusters for key in (f"host_compute_channel_{c}_{c}_0", f"oc_while_pred_{c}_while")}
    assert keys(lambda v: v) == keys(np.tanh) == expected


def test_a_callback_s_result_that_overflows_is_a_fault():
    with pytest.raises(ChannelError, match=r"1e\+60 does not fit in float32"):
        run_traced(lambda x: tpusim.outside_compilation(lambda _: 1e60, x, returns=np.float32(0)), [1.0])


def test_control_flow_on_the_host_sees_each_of_the_core_s_writes(sim):
    total = tpusim.Variable(1.0)

    def add_three_times(v):
        return tpusim.while_loop(lambda state: state[0] < 3, lambda state: (state[0] + 1, state[1] + total), (0, v))[1]

    @tpusim.replicate(sim, replicas=4)
    def step(x):
        total.assign_add(x[0])
        seen = tpusim.outside_compilation(lambda v: tpusim.cond(v[0] >= 0, lambda: v * total, lambda: v), x + 1)
        total.assign_add(seen[1])
        summed = tpusim.outside_compilation(add_three_times, x)
        total.assign(0.0)
        return summed * 2

    first = 1 + ROWS[:, :1]
    assert_array_equal(step(ROWS), (ROWS + 3 * (first + (ROWS[:, 1:] + 1) * first)) * 2)
