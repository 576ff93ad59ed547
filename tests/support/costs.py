"""Small shape-only programs for the cost and memory models."""

import ml_dtypes
import numpy as np

from tpusim.devices.builder import control
from tpusim.devices.builder.ops import Builder
from tpusim.devices.builder.reductions import dot
from tpusim.devices.hlo.ir import Module
from tpusim.devices.hlo.types import ArrayType

MIB = 2**20


def array(dtype, *shape):
    return ArrayType(np.dtype(getattr(ml_dtypes, dtype, dtype)), shape)


def f32(*shape):
    return array("float32", *shape)


def bf16(*shape):
    return array("bfloat16", *shape)


def program(function, *types, **donation):
    builder = Builder("main")
    results = function(*(builder.parameter(number, type_) for number, type_ in enumerate(types)))
    root = builder.pack(results if isinstance(results, list | tuple) else [results])
    return Module("main", builder.finish(root), **donation)


def matmul(x, y):
    return dot(x, y, [(x.rank - 1, 0)])


def loop(initial, condition, body):
    """`condition` and `body` take the state's values as arguments."""
    builder = initial[0].builder
    regions = []
    for function in (lambda *state: [condition(*state)], body):
        scope = builder.region("region")
        with builder.inside(scope):
            state = [builder.slot(each.type) for each in initial]
            regions.append(control.Region(scope, function(*state), state))
    return control.while_loop(builder, initial, *regions)


def repeat(trips, body, x):
    """`body(index, x)`, applied `trips` times."""
    start = x.builder.constant(0, np.int32)
    return loop([start, x], lambda i, x: i < trips, lambda i, x: [i + 1, body(i, x)])[1]
