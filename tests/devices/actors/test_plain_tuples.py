"""What crosses between actors as tuples comes out as an ordinary pickle would give it."""

import pickle

import ml_dtypes
import numpy as np

import tpusim
from tpusim.devices.actors import plain_tuples
from tpusim.devices.core.core import Core


def test_every_order_and_progress_of_a_run_survives(monkeypatch):
    advance, seen = Core.advance, []

    def checked(core, order, *share):
        progress, payload = advance(core, order, *share)
        seen.append((order, plain_tuples.write_order, plain_tuples.read_order))
        seen.append((progress, plain_tuples.write_progress, plain_tuples.read_progress))
        return progress, payload

    def step(x):
        sent = x, x.T, x[:0], x[0, 0] > 0, x.astype(ml_dtypes.bfloat16), np.broadcast_to(x, (999, 2, 3))
        back = tpusim.outside_compilation(lambda *arrays: arrays, *sent, returns=sent)
        return tpusim.cross_replica_sum(back[0] @ back[1])

    monkeypatch.setattr(Core, "advance", checked)
    with tpusim.Simulator() as sim:
        tpusim.replicate(sim, replicas=2)(step)(np.arange(12.0).reshape(2, 2, 3))
    assert sum(len(getattr(value, "sent", ())) for value, _, _ in seen) == 12
    for value, write, read in seen:
        assert repr(read(pickle.loads(pickle.dumps(write(value))))) == repr(value)
