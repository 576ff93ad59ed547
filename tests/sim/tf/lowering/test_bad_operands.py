"""Whatever the shapes and values of its operands, an op gives valid HLO or a message."""

import random

import numpy as np
import pytest

from support.lowering import F32, I32, RESOURCE, Sketch
from tpusim.channels.faults import CompileError
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ops import signature
from tpusim.tf.lowering.ops import FAMILIES

SHAPES = [(), (), (), (0,), (1,), (2,), (2,), (4,), (2, 2), (1, 2), (2, 0), (4, 2), (2, 2, 2), (2, 2, 2, 2)]


def random_attribute(rng, spec):
    if spec.allowed:
        return F32 if F32 in spec.allowed else rng.choice(spec.allowed)
    number = max(rng.randint(-1, 3), -1 if spec.minimum is None else spec.minimum)
    sizes = tuple(rng.choice([1, 1, 1, 2]) for _ in range(rng.choice([4, 4, 5])))
    return {"int": number, "bool": number > 0, "type": F32, "list(int)": sizes}.get(spec.kind, spec.default)


def lower_at_random(rng, op):
    """False if the op has attributes that cannot be made up."""
    declared = signature(op)
    attrs = {
        name: spec.default if spec.kind == "type" and spec.default else random_attribute(rng, spec)
        for name, spec in declared.attrs.items()
    }
    attrs |= {name: I32 for name, spec in declared.attrs.items() if I32 in spec.allowed and len(spec.allowed) <= 3}
    attrs |= {each.number: 2 for each in declared.inputs if each.number}
    if any(value is None for value in attrs.values()):
        return False
    dtypes = [dtype for each in declared.inputs for dtype in each.dtypes(attrs)]
    f = Sketch(*(dtype for dtype in dtypes if dtype is RESOURCE))

    def operand(dtype):
        shape = rng.choice(SHAPES)
        return np.array(rng.choices([-1, 0, 1, 1, 2, 2], k=int(np.prod(shape)))).reshape(shape).astype(dtype.numpy)

    inputs = [*f.arguments, *map(operand, dtypes[len(f.arguments) :])]
    outputs = f(op, *inputs, **attrs)
    state = DType.INT64 if op == "RngReadAndSkip" else F32
    f.lower(outputs if isinstance(outputs, list) else [outputs], *(operand(state) for _ in f.arguments))
    return True


@pytest.mark.parametrize("family", [each for each in FAMILIES if each.on_host], ids=lambda family: family.title)
def test_random_operands_give_valid_hlo_or_a_finding(family):
    rng, lowered = random.Random(0), 0
    for op in list(family.rules) * max(400 // len(family.rules), 3):
        try:
            lowered += lower_at_random(rng, op)
        except CompileError as error:
            if op not in str(error) and "cannot return" not in str(error):
                raise
    assert lowered
