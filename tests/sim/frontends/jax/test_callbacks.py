import inspect

import numpy as np
import pytest

import tpusim

jax = pytest.importorskip("jax")
from jax.experimental import io_callback  # noqa: E402

jnp = jax.numpy
X = np.arange(3, dtype=np.float32)


def next_line():
    return f"test_callbacks.py:{inspect.currentframe().f_back.f_lineno + 1}"


def test_callbacks_are_transfers_in_program_order(capsys):
    def log(i, total):
        print("host", int(i))
        return total + 1

    def body(i, total):
        jax.debug.print("core {}", i, ordered=True)
        return io_callback(log, total, i, total, ordered=True)

    with tpusim.simulate_jax("v5e-8") as simulator:
        assert jax.jit(lambda: jax.lax.fori_loop(0, 2, body, X))().tolist() == [2, 3, 4]
    assert capsys.readouterr().out == "core 0\nhost 0\ncore 1\nhost 1\n"
    assert [(each.key, each.messages, each.bytes) for each in simulator.report().channels] == [
        ("host_compute_channel_0_args", 2, 8),
        ("host_compute_channel_0_retvals", 2, 8),
        ("host_compute_channel_1_args", 4, 32),
        ("host_compute_channel_1_retvals", 2, 24),
    ]


def test_jax_inside_a_callback_runs_on_the_host():
    platforms = []

    def host(x):
        result = jnp.cumsum(x) + jnp.ones(3)
        platforms.append(result.device.platform)
        return result

    with tpusim.simulate_jax("v5e-8") as simulator:
        assert jax.pure_callback(host, X, X).tolist() == [1, 2, 4]
    assert (platforms, simulator.report().launches) == (["cpu"], 1)


def test_a_callback_may_reuse_the_array_that_it_returned():
    buffer = np.zeros(3, np.float32)

    def read():
        buffer[:] += 1
        return buffer

    with tpusim.simulate_jax("v5e-8"):
        first, second = (io_callback(read, X) for _ in range(2))
        assert (first[0], second[0]) == (1, 2)


@pytest.mark.parametrize("call", [lambda f, x: jax.pure_callback(f, x, x), jax.debug.callback], ids=["pure", "debug"])
def test_a_callback_that_raises_is_a_finding_at_its_line(call, caplog):
    def broken(_):
        raise KeyError("row")

    line = f"test_callbacks.py:{broken.__code__.co_firstlineno + 1}"
    with tpusim.simulate_jax("v5e-8") as simulator:
        with pytest.raises(tpusim.RuntimeFault, match=rf"raised KeyError.*\n  in broken \({line}\)"):
            jax.jit(lambda x: call(broken, x))(X)
        assert jnp.sum(X) == 3
    assert simulator.report().status == "runtime_error"
    assert not caplog.records


@pytest.mark.parametrize(
    ("returned", "complaint"),
    [
        (np.ones(4, np.float32), r"returned float32\[4\], but the program declares float32\[3\]"),
        (np.ones(3, np.int32), r"returned int32\[3\]"),
        ((X, X), "returned 2 results"),
        (None, "returned 0 results"),
        (object(), "no array"),
    ],
)
def test_a_wrong_result_is_a_finding_at_the_call(returned, complaint):
    line = next_line()
    call = jax.jit(lambda x: jax.pure_callback(lambda _: returned, x, x))
    with tpusim.simulate_jax("v5e-8") as simulator, pytest.raises(tpusim.ChannelError, match=complaint):
        call(X)
    assert line in simulator.report().findings[0].message


def test_a_launch_from_a_callback_on_the_waiting_core_is_a_deadlock():
    with tpusim.simulate_jax("v5e-8"):
        table = jax.device_put(X, jax.devices()[0])
        with pytest.raises(tpusim.Deadlock, match="core 0 is taken"):
            jax.pure_callback(lambda _: table * 2, X, X)
