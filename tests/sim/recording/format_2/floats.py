"""The program of floats.tpurec. Nothing in it rounds, so every CPU gives its recording's bits.

Its argument scales the weights on the cores, from the sixth step on.
"""

import sys

import ml_dtypes
import numpy as np

import tpusim

scale = np.float32(sys.argv[1] if sys.argv[1:] else 1)

with tpusim.Simulator("v3-8") as sim:
    weights = tpusim.Variable(np.arange(5000.0) % 97 / 8)
    steps = tpusim.Variable(0)

    @tpusim.replicate(sim, replicas=2)
    def step(x):
        middle = tpusim.outside_compilation(np.median, x + steps, returns=np.float32(0))
        moved = np.roll(weights, 7) + tpusim.cross_replica_sum(middle)
        weights.assign(np.where(steps >= 5, moved * scale, moved))
        steps.assign(steps + 1)
        special = np.where(x > 20, np.inf, np.where(x < 3, np.nan, x))
        return special, x.astype(ml_dtypes.bfloat16), x.astype(np.complex64) * 1j, x.astype(np.int32)

    for number in range(8):
        step(np.arange(22.0).reshape(2, 11) * (number + 2) % 23)
