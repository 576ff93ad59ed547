import numpy as np
import pytest

import tpusim
from support.programs import messages

jax = pytest.importorskip("jax")
jnp = jax.numpy


def abstract(mesh, shape, *spec):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def abstract_mesh(*sizes):
    return jax.sharding.AbstractMesh(sizes, ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)


def two_layers(x, first, second):
    return jax.lax.with_sharding_constraint(jnp.tanh(x @ first) @ second, jax.P("data"))


def layers_on(mesh, rows=64):
    return (
        abstract(mesh, (rows, 128), "data"),
        abstract(mesh, (128, 256), "data", "model"),
        abstract(mesh, (256, 128), "model"),
    )


def test_a_plain_function_is_priced_on_one_core():
    square = jax.ShapeDtypeStruct((32768, 32768), jnp.bfloat16)
    estimate = tpusim.estimate(lambda x, y: x @ y, square, square, tpu="v5e-8")
    assert (estimate.cores, estimate.flops, estimate.memory["peak_bytes"]) == (1, 2 * 32768**3, 3 * 2**31)
    assert estimate.matrix_utilisation == pytest.approx(0.94, abs=0.01)
    assert "test_estimating_functions.py" in estimate.time_by_place[0].place


def test_it_agrees_with_a_run_on_the_mesh_that_jax_would_make():
    estimated = tpusim.estimate(jax.jit(two_layers), *layers_on(abstract_mesh(2, 4)), tpu="v3-8")
    with tpusim.simulate_jax("v3-8") as sim:
        mesh = jax.make_mesh((2, 4), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
        assert [device.id for device in mesh.devices.flat] != list(range(8))
        arguments = [jax.device_put(np.ones(each.shape, np.float32), each.sharding) for each in layers_on(mesh)]
        with jax.set_mesh(mesh):
            jax.jit(two_layers)(*arguments)
            inside = tpusim.estimate(two_layers, *arguments, tpu="v3-8")
        ran = sim.report()
    assert estimated.time["collective"] > 0
    for cause in ("compute", "collective"):
        assert estimated.time[cause] == pytest.approx(ran.time[cause]) == inside.time[cause]
    assert (estimated.flops, estimated.memory) == (ran.flops, ran.memory)


def test_a_pod_needs_no_devices():
    small = tpusim.estimate(two_layers, *layers_on(abstract_mesh(16, 4), 16 * 8), tpu="v5p-128")
    large = tpusim.estimate(two_layers, *layers_on(abstract_mesh(128, 4), 128 * 8), tpu="v5p-1024")
    assert (large.cores, large.flops) == (512, small.flops)
    assert large.time["collective"] > small.time["collective"]


def test_a_mesh_must_fit_the_slice():
    with pytest.raises(tpusim.InputError, match="over 64 devices, but v5e-8 has 8"):
        tpusim.estimate(two_layers, *layers_on(abstract_mesh(16, 4)), tpu="v5e-8")


def test_loops_are_multiplied_or_named_and_callbacks_are_not_called():
    def function(x):
        x = jax.lax.fori_loop(0, 1000, lambda _, y: jax.pure_callback(lambda _: 1 // 0, y, y), x)
        return jax.lax.while_loop(lambda y: y.sum() < 9, jnp.exp, x)

    estimate = tpusim.estimate(function, jax.ShapeDtypeStruct((4,), jnp.float32))
    assert estimate.host_round_trips == 1000
    assert estimate.time["host_wait"] == pytest.approx(1000 * 105e-6, rel=0.01)
    assert [finding.kind for finding in estimate.findings] == ["host_transfer", "assumed_loop"]
    assert "while" in messages(estimate)


def test_donation_decides_whether_it_fits():
    weights = jax.ShapeDtypeStruct((50000, 65536), jnp.float32)
    kept, donated = (jax.jit(jnp.tanh, donate_argnums=which) for which in ((), 0))
    assert "donate" in messages(tpusim.estimate(kept, weights, tpu="v5e-1"))
    assert [each.status for each in tpusim.estimate(donated, weights, tpu=["v2-8", "v5e-1"]).comparison] == [
        "out_of_memory",
        "ok",
    ]
