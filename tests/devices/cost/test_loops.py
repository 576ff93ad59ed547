import operator
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.costs import array, loop, program
from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.loops import trip_count

DIRECTIONS = ["LT", "LE", "GT", "GE", "EQ", "NE"]


def trips(module):
    entry = module.entry
    return [trip_count(entry, each) for each in entry.instructions if each.opcode == "while"]


def counting(condition, body, *initial, dtype=np.int32):
    """None in `initial` stands for a value that is known only at run time."""

    def main(unknown):
        state = [unknown if each is None else unknown.builder.constant(each, dtype) for each in initial]
        return loop(state, condition, body)

    return program(main, array(np.dtype(dtype).name))


@settings(max_examples=400)
@given(st.integers(-128, 127), st.integers(-9, 9), st.integers(-128, 127), st.sampled_from(DIRECTIONS), st.booleans())
def test_a_count_is_what_running_the_loop_gives_unless_the_counter_wraps(start, step, bound, direction, mirrored):
    def condition(i):
        return i.builder.compare(direction, *((bound, i) if mirrored else (i, bound)))

    holds = getattr(operator, direction.lower())
    counter, count = start, 0
    while -128 <= counter <= 127 and count <= 256 and (holds(bound, counter) if mirrored else holds(counter, bound)):
        counter, count = counter + step, count + 1
    expected = count if -128 <= counter <= 127 and count <= 256 else None
    assert trips(counting(condition, lambda i: [i + step], start, dtype=np.int8)) == [expected]


def test_a_bound_and_a_step_may_ride_in_the_state():
    assert trips(counting(lambda i, n, k: i < n, lambda i, n, k: [i + k, n, k], 1, 10, 2)) == [5]


def test_two_counters_stop_at_the_first_bound():
    assert trips(counting(lambda i, j: (i < 2**31 - 1) & (j > 0), lambda i, j: [i + 1, j - 1], 0, 7)) == [7]


@pytest.mark.parametrize(
    ("condition", "body", "initial"),
    [
        (lambda i, n: i < n, lambda i, n: [i + 1, n], (0, None)),
        (lambda i, n: i < n, lambda i, n: [i + 1, n], (None, 5)),
        (lambda i, n: i < n, lambda i, n: [i + 1, n - 1], (0, 10)),
        (lambda i, n: i < 10, lambda i, n: [i * 2, n], (1, 0)),
        (lambda i, n: i < 10, lambda i, n: [n + 1, i + 1], (0, 5)),
        (lambda i, n: i < 10, lambda i, n: [i + n, n + 1], (0, 1)),
        (lambda i, n: (i < 10) & (n > 0), lambda i, n: [i + 1, n - 1], (0, None)),
        (lambda i, n: (i < 10) | (n < 20), lambda i, n: [i + 1, n + 1], (0, 0)),
    ],
)
def test_what_is_not_proven_is_none(condition, body, initial):
    assert trips(counting(condition, body, *initial)) == [None]


def test_a_body_behind_a_call_and_a_copy_is_seen_through():
    entry = counting(lambda i: i < 12, lambda i: [i + 3], 0).entry
    (at,) = (at for at, each in enumerate(entry.instructions) if each.opcode == "while")
    body, condition = entry.instructions[at].called
    state = body.result_type
    steps = (
        Instruction("state", "parameter", state, attrs={"parameter_number": 0}),
        Instruction("call", "call", state, (0,), called=(body,)),
        Instruction("copy", "copy", state, (1,)),
    )
    wrapped = replace(entry.instructions[at], called=(Computation("wrapper", steps, 2), condition))
    assert trip_count(Computation("main", (*entry.instructions[:at], wrapped), at), wrapped) == 4


def test_jax_loops():
    jax = pytest.importorskip("jax")
    from tpusim.devices.hlo.reader import parse_module

    def main(x):
        x = jax.lax.fori_loop(3, 10, lambda i, x: x * 2, x)
        x = jax.lax.scan(lambda x, row: (x + row, None), x, np.ones((5, 4), np.float32), reverse=True)[0]
        return jax.lax.while_loop(lambda x: x.sum() < 1e6, lambda x: x * 2, x)

    hlo = jax.jit(main).lower(np.ones(4, np.float32)).compiler_ir("hlo")
    assert trips(parse_module(hlo.as_serialized_hlo_module_proto())) == [7, 5, None]


def test_tensorflow_loops():
    tf = pytest.importorskip("tensorflow")
    from tpusim.devices.hlo.reader import parse_module

    @tf.function(jit_compile=True, autograph=False)
    def main(x):
        return tf.while_loop(lambda i, x: i < 9, lambda i, x: (i + 2, x * x), (0, x), maximum_iterations=100)[1]

    hlo = main.experimental_get_compiler_ir(tf.ones(4))(stage="hlo_serialized")
    assert trips(parse_module(hlo)) == [5]
