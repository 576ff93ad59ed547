from dataclasses import replace

import numpy as np
import pytest

from support import machines
from support.costs import MIB, array, bf16, f32, loop, matmul, program, repeat
from tpusim.devices.builder import control
from tpusim.devices.builder.arrays import dynamic_slice, gather
from tpusim.devices.cost.compute import KernelCosts
from tpusim.devices.cost.estimate import Prices
from tpusim.devices.cost.fusion import Fused
from tpusim.devices.cost.graph import Graph
from tpusim.devices.cost.network import collective_seconds
from tpusim.devices.hardware.chips import builtin_chip
from tpusim.devices.hardware.slices import find_slice
from tpusim.devices.hlo.ir import Origin
from tpusim.devices.hlo.participants import Grid
from tpusim.devices.machine.mirrors import Mirror

V5E = builtin_chip("v5e")
EIGHT = find_slice("v5e-8")
EVERYONE = (tuple(range(8)),)
LARGE = bf16(8192, 8192)


def cost(function, *types, chip=V5E):
    return KernelCosts(Fused(Graph(program(function, *types).entry, chip)), chip).total


def estimate_module(module, tpu, replicas):
    return Prices(module, tpu, Grid(replicas)).estimate()


def all_gather(x):
    shape = (x.shape[0] * 8, *x.shape[1:])
    return x.derive("all-gather", shape=shape, replica_groups=EVERYONE, channel_id=0, dimensions=(0,))


# Timings of real chips: the SCALE-Sim authors' for v4 and v6e, JAX's Pallas tutorial for v5e.
@pytest.mark.parametrize(
    ("chip", "rows", "depth", "columns", "microseconds", "bound"),
    [
        ("v4", 768, 4096, 2048, 52.9, "matrix"),
        ("v4", 8200, 64, 8192, 131.9, "memory"),
        ("v4", 10, 1657, 4230, 5.2, "memory"),
        ("v4", 1, 3966, 3312, 30.2, "memory"),
        ("v5e", 8192, 8192, 8192, 6047, "matrix"),
        ("v6e", 4913, 5573, 4631, 334.4, "matrix"),
        ("v6e", 69, 174, 4844, 1.96, "latency"),
    ],
)
def test_matmuls_take_what_was_measured(chip, rows, depth, columns, microseconds, bound):
    found = cost(matmul, bf16(rows, depth), bf16(depth, columns), chip=builtin_chip(chip))
    assert found.seconds * 1e6 == pytest.approx(microseconds, rel=0.1)
    assert found.flops == 2 * rows * depth * columns
    assert found.dominant[0].bound == bound


def test_a_contraction_is_padded_to_whole_tiles():
    def seconds(depth):
        return cost(matmul, bf16(16384, depth), bf16(depth, 16384)).seconds

    assert seconds(1025) == pytest.approx(seconds(1152), rel=0.01)
    assert seconds(1025) / seconds(1024) == pytest.approx(9 / 8, rel=0.01)


@pytest.mark.parametrize(
    ("dtype", "precision", "ratio"),
    [("float32", "HIGH", 3), ("float32", "HIGHEST", 6), ("float32", "DEFAULT", 1), ("int8", "DEFAULT", 0.5)],
)
def test_precision_sets_the_number_of_passes(dtype, precision, ratio):
    def product(x):
        result = matmul(x, x)
        result.attrs = {
            **result.attrs,
            "precision_config": {"operand_precision": (precision,) * 2, "algorithm": "ALG_UNSET"},
        }
        return result

    base = cost(matmul, LARGE, LARGE).seconds
    assert cost(product, array(dtype, 8192, 8192)).seconds / base == pytest.approx(ratio, rel=0.01)


def test_fused_elementwise_work_is_one_pass_over_memory():
    at_the_published_bandwidth = 3 * 256 * MIB / 819e9
    found = cost(lambda x, y: ((x + y) * y - x).map("tanh"), f32(8192, 8192), f32(8192, 8192))
    assert found.seconds == pytest.approx(cost(lambda x, y: x + y, f32(8192, 8192), f32(8192, 8192)).seconds, rel=0.01)
    assert 1 <= found.seconds / at_the_published_bandwidth < 1.3
    assert found.flops == 4 * 8192**2


def test_a_gather_pays_for_the_rows_it_takes_and_not_for_the_table():
    def seconds(table_rows, taken):
        return cost(lambda t, i: gather(t, i, [0]), f32(table_rows, 128), array("int32", taken, 1)).seconds

    assert seconds(10**7, 10**4) == seconds(10**6, 10**4)
    assert seconds(10**6, 10**5) / seconds(10**6, 10**4) == pytest.approx(10, rel=0.05)


def test_a_loop_multiplies_its_body_and_the_dominant_op_is_named():
    def body(_, x):
        x.builder.origin = Origin("MatMul", "layer", "model.py:3")
        return matmul(x, x)

    found = cost(lambda x: repeat(7, body, x), LARGE)
    assert found.seconds == pytest.approx(7 * cost(matmul, LARGE, LARGE).seconds, rel=0.001)
    assert found.dominant[0].place == "MatMul 'layer' (model.py:3)"
    assert found.dominant[0].seconds == pytest.approx(found.seconds, rel=0.001)


# Timings of real chips, from the JAX scaling book and Google's accelerator microbenchmarks.
@pytest.mark.parametrize(
    ("tpu", "opcode", "nbytes", "group", "microseconds"),
    [
        ("v5e-32", "all-gather", 8 * MIB, range(4), 680),
        ("v5e-32", "all-gather", 32768, range(4), 8),
        ("tpu7x-8", "all-gather", 64 * MIB, range(0, 8, 2), 2252),
        ("tpu7x-8", "all-gather", MIB, range(0, 8, 2), 48.7),
        ("v6e-256", "all-reduce", 17408**2 * 2, range(256), 5121),
    ],
)
def test_collectives_take_what_was_measured(tpu, opcode, nbytes, group, microseconds):
    assert collective_seconds(opcode, nbytes, group, find_slice(tpu)) * 1e6 == pytest.approx(microseconds, rel=0.1)


def test_bandwidth_grows_with_rings_and_axes_and_is_shared_by_interleaved_groups():
    def rate(tpu, group):
        moved = 2**32 * (1 - 1 / len(group))
        return moved / collective_seconds("reduce-scatter", 2**32, group, find_slice(tpu))

    line = rate("v5p-64", range(0, 32, 8))
    assert rate("v5p-128", range(4)) == pytest.approx(2 * line, rel=0.01)
    assert rate("v5p-128", range(64)) == pytest.approx(6 * line, rel=0.01)
    assert rate("v5p-1024", range(0, 8, 2)) == pytest.approx(line, rel=0.01)
    assert collective_seconds("all-reduce", MIB, [3], EIGHT) == 0


def test_a_sliced_all_reduce_costs_a_reduce_scatter():
    def summed(rows):
        def main(x, start):
            return dynamic_slice(control.all_reduce(x, "add", EVERYONE), [start, 0], (rows, 8192))

        return estimate_module(program(main, LARGE, array("int32")), EIGHT, 8).collective

    assert summed(4096) == collective_seconds("all-reduce", 128 * MIB, range(8), EIGHT)
    assert summed(1024) == pytest.approx(summed(4096) / 2, rel=0.01)


def test_gathers_of_later_weights_hide_behind_earlier_layers():
    def layers(x, *shards):
        for shard in shards:
            x = matmul(x, all_gather(shard))
        return x

    module = program(layers, LARGE, *[bf16(1024, 8192)] * 4)
    one = collective_seconds("all-gather", 16 * MIB, range(8), EIGHT)
    assert estimate_module(module, EIGHT, 8).collective == pytest.approx(one)
    serial = replace(EIGHT, chip=replace(V5E, overlapped_collectives=()))
    assert estimate_module(module, serial, 8).collective == pytest.approx(4 * one)


def test_a_round_trip_waits_for_the_hosts_stated_time():
    def ten_trips(milliseconds):
        def body(_, x):
            control.send_to_host(x, "out")
            return control.receive_from_host(x.builder, x.type, "back", {"cost_estimate_ns": f"{milliseconds}000000"})

        return estimate_module(program(lambda x: repeat(10, body, x), f32(1024)), EIGHT, 1)

    assert ten_trips(5).host_wait - ten_trips(3).host_wait == pytest.approx(0.02)
    assert 0.03 < ten_trips(3).host_wait < 0.035
    assert ten_trips(3).places[0].bound == "host"


def test_an_unknown_trip_count_is_reported_and_a_branch_counts_as_its_slowest():
    def main(x, limit, flag):
        builder = x.builder
        branches = []
        for function in (lambda: x * 2, lambda: matmul(x, x)):
            with builder.inside(scope := builder.region("branch")):
                branches.append(control.Region(scope, [function()]))
        (chosen,) = control.conditional(flag, branches)
        control.outfeed(control.infeed(builder, f32(8)))
        builder.origin = Origin("While", "decode", "model.py:9")
        state = [builder.constant(0, np.int32), chosen]
        return loop(state, lambda i, x: i < limit, lambda i, x: [i + 1, matmul(x, x)])[1]

    estimate = estimate_module(program(main, LARGE, array("int32"), array("bool")), EIGHT, 1)
    assert estimate.assumed_loops == ("While 'decode' (model.py:9)",)
    assert estimate.compute == pytest.approx(2 * cost(matmul, LARGE, LARGE).seconds, rel=0.001)


def test_an_estimate_is_what_the_cores_of_a_run_add_up():
    def layer(x):
        wide = x.broadcast((2, 256, 256), (0,))
        square = matmul(wide.reshape((512, 256)), (wide * 3).map("tanh").reshape((256, 512)))
        return control.all_reduce(square, "add", (machines.ALL,))

    executable = machines.compiled(lambda x: repeat(3, lambda _, y: y + layer(x), layer(x)), len(machines.ALL))
    with machines.two_hosts() as machine:
        arguments = dict.fromkeys(machines.ALL, Mirror.of(machines.pair(1)))
        machine.wait(machine.submit(machines.launch(machine, executable, arguments)))
    estimate = estimate_module(executable.module, machines.TPU, len(machines.ALL))
    assert machine.report.flops == estimate.flops > 2 * 512 * 256 * 512
    assert machine.report.time["compute"] == pytest.approx(estimate.compute)
    assert machine.report.time["collective"] == pytest.approx(estimate.collective)
    assert estimate.collective > 0
