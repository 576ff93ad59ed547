"""A mistake is reported at once, at the user's line, with its remedy."""

import numpy as np
import pytest

import tpusim
from support.steps import run_traced, simulator
from tpusim.channels.faults import CompileError, InputError

MISTAKES = [
    (lambda x, w, h: x + np.ones(4), r"np.add: the shapes \(2, 3\) and \(4,\) do not broadcast"),
    (lambda x, w, h: x @ x, r"np.matmul: the shapes \(2, 3\) and \(2, 3\) do not line up"),
    (lambda x, w, h: np.einsum("ab,ba", x, x), "Einsum"),
    (lambda x, w, h: x.reshape(4), "cannot reshape"),
    (lambda x, w, h: x.sum(axis=2), "axis 2 is out of bounds"),
    (lambda x, w, h: np.sum(x, where=x > 0), "np.sum: .*'where'"),
    (lambda x, w, h: np.median(x), r"(?s)np.median cannot be traced.*outside_compilation\(np.median"),
    (lambda x, w, h: np.linalg.inv(x), "np.linalg.inv cannot be traced"),
    (lambda x, w, h: np.add.reduce(x), "np.add.reduce cannot be traced"),
    (lambda x, w, h: np.add(x, x, out=np.ones((2, 3))), "cannot write into an array"),
    (lambda x, w, h: x + "one", "not on str values"),
    (lambda x, w, h: x.astype(np.int8) + 300, "300 does not fit in int8"),
    (lambda x, w, h: x + 1e60, r"1e\+60 does not fit in float32"),
    (lambda x, w, h: x.astype(np.float16) + 1e60, r"1e\+60 does not fit in float32"),
    (lambda x, w, h: x & x, "needs integers or booleans"),
    (lambda x, w, h: x if x.sum() > 0 else -x, "cannot branch on it.\n  fix: use tpusim.cond"),
    (lambda x, w, h: float(x.sum()), "cannot be a Python number"),
    (lambda x, w, h: x[: x.argmax()], "a slice's bound"),
    (lambda x, w, h: np.array([x, x]), "Join tensors with np.stack"),
    (lambda x, w, h: f"{x.sum():.2f}", "host_print"),
    (lambda x, w, h: x[x > 0], "depends on data"),
    (lambda x, w, h: x[2], "index 2 is out of bounds"),
    (lambda x, w, h: x.__setitem__(0, 1), "elements cannot be assigned"),
    (lambda x, w, h: "done", "the step's result: .* not on str values"),
    (lambda x, w, h: w.assign(x), r"the variable is float32\[3\], but the value is float32\[2,3\]"),
    (lambda x, w, h: w.__isub__(x[0]), r"w.assign\(w - x\)"),
    (lambda x, w, h: w.numpy(), "fix: use the variable itself"),
    (lambda x, w, h: tpusim.Variable(0), "fix: make it before the step"),
    (lambda x, w, h: x + h, "a core cannot reach a host Variable"),
    (lambda x, w, h: tpusim.outside_compilation(w.assign, x[0]), "runs on a core, not on the host"),
    (lambda x, w, h: tpusim.outside_compilation(tpusim.cross_replica_sum, x), "runs on a core, not on the host"),
    (lambda x, w, h: tpusim.outside_compilation(np.median, x), r"(?s)np.median.*returns=np.float32\(0\)"),
    (lambda x, w, h: tpusim.outside_compilation(print, x), r"(?s)returns=\(\).*host_print"),
    (lambda x, w, h: tpusim.outside_compilation(np.sum, x, returns=np.float32), "`returns` takes examples"),
    (lambda x, w, h: tpusim.outside_compilation(np.sum, x, tpu_core=1), "no logical core 1"),
    (lambda x, w, h: tpusim.logical_core(1), "fix: set cores_per_replica"),
    (lambda x, w, h: tpusim.while_loop(lambda v: v > 0, abs, x), r"scalar bool, not bool\[2,3\]"),
    (lambda x, w, h: tpusim.while_loop(lambda i: i < 3, lambda i: i + 0.5, 0), r"gets int32\[\] but returns float32"),
    (lambda x, w, h: tpusim.cond(True, lambda: x, lambda: (x, x)), "one branch returns"),
    (lambda x, w, h: tpusim.switch(x.sum(), [lambda: x]), "the index must be a scalar int32"),
    (lambda x, w, h: tpusim.cross_replica_sum(x, [[0], [0]]), "each of replicas 0 to 1 once"),
    (lambda x, w, h: tpusim.all_to_all(x, 1, 0), "does not divide among 2 replicas"),
    (lambda x, w, h: tpusim.collective_permute(x, [(0, 1), (1, 1)]), "receives twice"),
    (lambda x, w, h: tpusim.infeed(tpusim.TensorSpec((-1, 3))), "every size in advance"),
]


@pytest.mark.parametrize(("function", "message"), MISTAKES)
def test_a_mistake_in_a_step(sim, function, message):
    w, h = tpusim.Variable(np.zeros(3)), tpusim.Variable(np.zeros(3), host=True)
    with pytest.raises(CompileError, match=message) as caught:
        tpusim.replicate(sim, replicas=2)(lambda x: function(x, w, h))(np.ones((2, 2, 3)))
    in_the_result = "result" in message
    assert f"test_mistakes.py:{'' if in_the_result else function.__code__.co_firstlineno}" in str(caught.value)


def test_a_tensor_cannot_escape_from_a_loop():
    def step(x):
        kept = []
        tpusim.while_loop(lambda v: v < 3, lambda v: kept.append(v + 1) or kept[0], x)
        return kept[0] * 2

    line = step.__code__.co_firstlineno
    with pytest.raises(CompileError, match=f":{line + 3}: the tensor made at .*:{line + 2} has escaped from its loop"):
        run_traced(step, 0)


def test_a_tensor_cannot_escape_from_a_step():
    kept = []
    run_traced(lambda x: kept.append(x) or x, 0)
    for use in (lambda: kept[0] + 1, lambda: np.asarray(kept[0]), lambda: run_traced(lambda: kept[0])):
        with pytest.raises(CompileError, match="has escaped from its step"):
            use()


def test_the_user_s_own_exception_in_host_code_gains_a_hint():
    with pytest.raises(AttributeError) as caught:
        run_traced(lambda x: tpusim.outside_compilation(lambda v: v.tolist(), x), 0)
    assert "`returns`" in caught.value.__notes__[0]


def test_a_failed_trace_leaves_the_step_usable(sim):
    step = tpusim.replicate(sim, replicas=1)(lambda x: x @ x)
    with pytest.raises(CompileError):
        step(np.ones((1, 2, 3)))
    assert step(np.ones((1, 3))) == [3]


def test_step_functions_need_a_step_and_a_step_cannot_call_one(sim):
    inner = tpusim.replicate(sim)(lambda: 0)
    with pytest.raises(CompileError, match="only inside a step"):
        tpusim.cross_replica_sum(1)
    with pytest.raises(CompileError, match="a step cannot call a step"):
        tpusim.replicate(sim)(lambda: inner())()


def test_a_variable_stays_with_its_simulator(sim):
    w = tpusim.Variable(0)
    tpusim.replicate(sim, replicas=1)(lambda: w)()
    with simulator() as other, pytest.raises(CompileError, match="another simulator"):
        tpusim.replicate(other)(lambda: w)()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda sim, step: step(np.ones((3, 2))), r"\(3, 2\) does not start with the number of replicas, 8"),
        (lambda sim, step: step("text"), "not on str values"),
        (lambda sim, step: step(2**40), "does not fit in int32"),
        (lambda sim, step: step(2**70), "does not fit in 64 bits"),
        (lambda sim, step: step(np.full(8, -1e60)), r"-1e\+60 does not fit in float32"),
        (lambda sim, step: step.enqueue(np.full(8, 1e60j)), "does not fit in complex64"),
        (lambda sim, step: tpusim.Variable([1.0, 1e60]), "does not fit in float32"),
        (lambda sim, step: tpusim.Variable(np.float16(0)).assign(1e5), "does not fit in float16"),
        (lambda sim, step: tpusim.Variable(np.int8(0)).assign_add(300), "does not fit in int8"),
        (lambda sim, step: step(tpusim.Variable(np.ones(8))), "Use it in the step directly"),
        (lambda sim, step: step.enqueue(()), "at least one array"),
        (lambda sim, step: step.dequeue(), "has not run a tpusim.outfeed"),
        (lambda sim, step: tpusim.replicate(sim, replicas=5, cores_per_replica=2), "v3-8, which has 8 cores"),
        (lambda sim, step: tpusim.replicate(sim, replicas=0), "do not fit"),
        (lambda sim, step: tpusim.replicate(abs), "needs the simulator"),
        (lambda sim, step: tpusim.Variable(0).assign([1, 2]), r"the variable is int32\[\]"),
        (lambda sim, step: tpusim.Variable(0).assign(0.5), "cannot be used as int32"),
    ],
)
def test_unusable_input(sim, use, message):
    with pytest.raises(InputError, match=f":{use.__code__.co_firstlineno}: .*{message}"):
        use(sim, tpusim.replicate(sim)(lambda x: x))
