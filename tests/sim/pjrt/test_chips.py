"""JAX on the chips and slices that nothing else here is tried on."""

import numpy as np
import pytest

import tpusim
from tpusim.devices.hardware.slices import find_slice

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402
from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental import topologies  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402
from jax.sharding import AxisType, NamedSharding, PartitionSpec  # noqa: E402

SLICES = ("v4i-4", "tpu7-8", "tpu8i-16", "tpu8t-4")
X = np.arange(128 * 128, dtype=np.float32).reshape(128, 128) % 7


def square(x):
    def kernel(source, target):
        target[...] = jnp.dot(source[...], source[...])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@pytest.mark.parametrize("name", SLICES)
def test_a_sharded_product_and_a_kernel_run(name):
    with tpusim.simulate_jax(name):
        mesh = jax.make_mesh((jax.device_count() // 2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
        sharded = jax.device_put(X, NamedSharding(mesh, PartitionSpec("a", "b")))
        np.testing.assert_array_equal(sharded @ sharded, X @ X)
        np.testing.assert_array_equal(square(X), X @ X)


@pytest.mark.parametrize("name", SLICES)
def test_the_figures_are_those_of_jaxs_table(name):
    chip = find_slice(name).chip
    if chip.name == "tpu8t" and not hasattr(pltpu.ChipVersion, "TPU_8T"):
        pytest.skip("This JAX's table lacks the chip.")
    with tpusim.simulate_jax(name):
        info = pltpu.get_tpu_info()
    narrow = info.int8_ops_per_second, info.int4_ops_per_second, info.fp8_ops_per_second
    speedups = [max(each / info.bf16_ops_per_second, 1) for each in narrow]
    assert [chip.int8_speedup, chip.int4_speedup, chip.float8_speedup] == pytest.approx(speedups, rel=0.01)
    rates = info.bf16_ops_per_second, info.mem_bw_bytes_per_second
    assert (chip.matrix_flops, chip.hbm_bytes_per_second) == pytest.approx(rates, rel=0.01)
    assert 0.95 < chip.hbm_bytes / info.hbm_capacity_bytes < 1
    assert (chip.vmem_bytes, chip.matrix_size) == (info.vmem_capacity_bytes, info.mxu_column_size)
    assert chip.devices_per_chip == info.chip_version.num_physical_tensor_cores_per_chip
    assert chip.sparse_cores == (info.sparse_core.num_cores if info.sparse_core else 0)


@pytest.mark.parametrize("name", ["v5p:4x4x8_twisted", "v5p:4x4x8_untwisted"])
def test_a_program_is_compiled_for_a_slice_that_can_be_twisted(name):
    with tpusim.simulate_jax("v5e-1"):
        devices = topologies.get_topology_desc(name, "tpu").devices
        mesh = jax.make_mesh((32, 4), ("a", "b"), devices=devices, axis_types=(AxisType.Auto,) * 2)
        x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, PartitionSpec("a", "b")))
        assert "all-reduce" in jax.jit(jnp.sum).lower(x).compile().as_text()
    assert tuple(devices[-1].coords) == (3, 3, 7)
