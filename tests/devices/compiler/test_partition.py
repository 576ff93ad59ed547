"""The parts of a program, run with crossings that block both sides, must give what the whole program gives."""

import random

import numpy as np
import pytest

from support.lowering import F32, RESOURCE, Sketch, instructions, run, verify
from tpusim.devices.compiler.partition import partition
from tpusim.devices.executors.numpy import evaluate
from tpusim.tf.graph.ir import Shape

X = np.linspace(-1, 2, 4, dtype=np.float32)


def interpret(computation, arguments):
    """Yields each crossing with its operand, and is sent the result."""
    values = []
    for each in computation.instructions:
        operands = [values[position] for position in each.operands]
        if each.opcode == "parameter":
            value = arguments[each.attrs["parameter_number"]]
        elif each.opcode == "collective-permute":
            value = yield each.attrs, operands[0]
        elif each.opcode == "while":
            value = operands[0]
            while (yield from interpret(each.called[1], [value])):
                value = yield from interpret(each.called[0], [value])
        elif each.opcode == "conditional":
            taken = int(not operands[0])
            value = yield from interpret(each.called[taken], [operands[1 + taken]])
        else:
            value = evaluate(each, operands)
        values.append(value)
    return values[computation.root]


def run_parts(parts, arguments):
    cores = [interpret(part.module.entry, [arguments[i] for i in part.parameters]) for part in parts]
    waiting, results = {}, []

    def resume(core, value):
        try:
            waiting[core] = cores[core].send(value)
        except StopIteration as stop:
            waiting.pop(core, None)
            results.extend(zip(parts[core].results, stop.value, strict=True))

    for core in range(len(cores)):
        resume(core, None)
    while waiting:
        pairs = [attrs["source_target_pairs"][0] for attrs, _ in waiting.values()]
        ready = [(a, b) for a, b in pairs if a in waiting and b in waiting and waiting[a][0] == waiting[b][0]]
        assert ready, "the cores hang"
        source, target = ready[0]
        value = waiting[source][1]
        resume(source, np.zeros_like(value))
        resume(target, value)
    assert sorted(index for index, _ in results) == list(range(len(results)))
    return [value for _, value in sorted(results, key=lambda pair: pair[0])]


def random_steps(rng, f, values, depth):
    values = list(values)

    def nested(f, *inputs):
        return random_steps(rng, f, inputs, depth - 1)

    for _ in range(4):
        x, y, core, kind = *rng.choices(values, k=2), rng.choice([None, 0, 1, 2]), rng.randrange(5 if depth else 3)
        if kind == 3:
            values += f.branch(f("Less", f("Sum", x, 0, core=core), 1.0), nested, nested, x, y)
        elif kind == 4:
            values += f.loop(
                lambda f, i, *_, core=core: [f("Less", i, 2, core=core)],
                lambda f, i, x, y: [f("AddV2", i, 1), nested(f, x, y)[0], rng.choice([x, y])],
                *(0, x, y),
            )[1:]
        else:
            values.append(f("Sin", f(["AddV2", "Sub", "Mul"][kind], x, rng.choice([y, X]), core=core)))
    return [values[-1], rng.choice(values)]


@pytest.mark.parametrize("seed", range(40))
def test_parts_agree_with_the_whole(seed):
    f = Sketch(F32, F32)
    lowered = f.lower(random_steps(random.Random(seed), f, f.arguments, 2), X, X, num_cores_per_replica=3)
    parts = partition(lowered.module, 3)
    for core, part in enumerate(parts):
        verify(part.module)
        tagged = {each.origin for each in instructions(lowered.module, "multiply") if each.logical_core == core}
        assert tagged <= {each.origin for each in instructions(part.module, "multiply")}
    np.testing.assert_array_equal(run_parts(parts, [X, X * X]), run(lowered, X, X * X))


def test_transfers_and_variables_stay_on_their_core():
    f = Sketch(F32, RESOURCE)
    x, variable = f.arguments
    fed = f("InfeedDequeue", dtype=F32, shape=Shape(X.shape))
    f("XlaSendToHost", f("Mul", x, fed), key="k_dtoh_0", core=1)
    f("AssignAddVariableOp", variable, X, core=1)
    first, second = partition(f.lower([], X, X, num_cores_per_replica=2).module, 2)
    assert first.module.entry.opcodes & {"infeed", "send"} == {"infeed"}
    assert second.module.entry.opcodes & {"infeed", "send"} == {"send"}
    assert (first.parameters, second.parameters, second.results, second.module.aliases) == ((0,), (1,), (0,), ((0, 0),))
