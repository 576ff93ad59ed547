"""The program of integers.tpurec. It has no rounding, so every CPU gives its recording's bits."""

import ml_dtypes
import numpy as np

import tpusim

with tpusim.Simulator("v3-8") as sim:
    table = tpusim.Variable(np.arange(24).reshape(4, 6))

    @tpusim.replicate(sim, replicas=4)
    def step(x, flags):
        ranks = tpusim.outside_compilation(np.argsort, x * 3 + tpusim.infeed(x), returns=x)
        spread = tpusim.all_to_all(table + ranks, 0, 0)
        table.assign(spread % 100 + tpusim.cross_replica_sum(ranks))
        tpusim.outfeed(np.where(flags, ranks, -1))
        return ranks.astype(ml_dtypes.bfloat16), ranks > 2, ranks.sum()

    for number in range(18):
        x = np.arange(24).reshape(4, 6) * (number + 5) % 29
        step.enqueue(np.zeros_like(x) + np.arange(6) % 3)
        step(x, x % 2 == 0)
        step.dequeue()
    table.numpy()
