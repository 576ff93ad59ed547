import numpy as np
import pytest

import tpusim
from tpusim.channels.faults import CompileError
from tpusim.devices.hlo.ir import Instruction
from tpusim.devices.hlo.participants import Grid, participant_groups
from tpusim.devices.hlo.types import TOKEN
from tpusim.runtime.session import Session


def collective(opcode, groups=(), channel=0, flattened=False, pairs=()):
    attrs = {"replica_groups": groups, "channel_id": channel, "use_global_device_ids": flattened}
    return Instruction("it", opcode, TOKEN, attrs=attrs | {"source_target_pairs": pairs})


# The examples of the StableHLO specification's "Parallel execution", for 4 replicas of 2 partitions.
@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        (collective("all-reduce", ((0, 1), (2, 3))), [(0, 2), (1, 3), (4, 6), (5, 7)]),
        (collective("all-to-all", ((0, 1),), channel=1), [(0, 1), (2, 3), (4, 5), (6, 7)]),
        (collective("all-gather", ((0, 1), (2, 3)), channel=1), [(0, 2, 1, 3), (4, 6, 5, 7)]),
        (collective("all-reduce", ((0, 1, 2, 3), (4, 5, 6, 7)), 1, True), [(0, 1, 2, 3), (4, 5, 6, 7)]),
        (collective("all-reduce"), [(0, 2, 4, 6), (1, 3, 5, 7)]),
        (collective("collective-permute", pairs=((1, 0), (2, 1))), [(4, 2, 0), (5, 3, 1)]),
    ],
)
def test_group_modes(instruction, expected):
    assert list(participant_groups(instruction, Grid(4, 2))) == expected


@pytest.mark.parametrize("groups", [((0, 1),), ((0, 1), (1, 2, 3)), ((0, 1, 2, 3, 4),)])
def test_groups_must_cover_the_cores_once(groups):
    with pytest.raises(CompileError, match="as many cores as it was built for"):
        participant_groups(collective("all-reduce", groups), Grid(4, 1))


@pytest.fixture
def compiled(monkeypatch):
    executables, compile_ = [], Session.compile
    monkeypatch.setattr(Session, "compile", lambda *a, **k: executables.append(compile_(*a, **k)) or executables[-1])
    return executables


def test_independent_collectives_share_one_meeting(compiled):
    def step(x):
        first = tpusim.cross_replica_sum(np.exp(x))
        second = tpusim.cross_replica_sum(np.sin(x))
        return tpusim.cross_replica_sum(first * second)

    x = np.array([0.25, 0.5])
    with tpusim.Simulator() as sim:
        result = tpusim.replicate(sim, replicas=2)(step)(x)
    np.testing.assert_allclose(result, [2 * np.exp(x).sum() * np.sin(x).sum()] * 2, rtol=1e-6)
    assert [len(exchange.collectives) for exchange in compiled[0].exchanges] == [1, 2]


@pytest.mark.parametrize("executor", ["numpy", "xla"])
def test_a_broadcast_is_made_in_the_stretch_that_uses_it(compiled, executor):
    def step(x, scale):
        wide = np.broadcast_to(scale, x.shape)
        return tpusim.cross_replica_sum(x) * wide, wide

    if executor == "xla":
        pytest.importorskip("jax")
    x, scale = np.ones((2, 64, 64)), np.array([3.0, 5.0])
    with tpusim.Simulator(executor=executor) as sim:
        scaled, wide = tpusim.replicate(sim, replicas=2)(step)(x, scale)
    np.testing.assert_array_equal(wide, x * scale[:, None, None])
    np.testing.assert_array_equal(scaled, 2 * wide)
    after_sum = compiled[0].plan.steps[-1].action.computation
    assert sorted(each.size for each in after_sum.parameter_types) == [1, 64 * 64]


def test_a_loop_s_cost_follows_its_trips_whether_or_not_they_are_known():
    def flops(limit, given):
        def step(x, n):
            bound = n if given else limit
            return tpusim.while_loop(lambda s: s[0] < bound, lambda s: (s[0] + 1, s[1] @ s[1]), (0, x))[1]

        with tpusim.Simulator() as sim:
            tpusim.replicate(sim, replicas=1)(step)(np.eye(64)[None], np.array([limit]))
        return sim.report().flops

    for given in (False, True):
        assert flops(10, given) == pytest.approx(10 * 2 * 64**3, rel=0.01)
