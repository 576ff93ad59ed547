"""Peak memory against figures that libtpu 0.0.42 gave for the same programs, compiling without a chip."""

import pytest

import tpusim

jax = pytest.importorskip("jax")
jnp = jax.numpy


def full(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def half(*shape):
    return full(*shape, dtype=jnp.bfloat16)


def ids(*shape):
    return full(*shape, dtype=jnp.int32)


def convolve(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def pool(x, side=2):
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, side, side, 1), (1, 2, 2, 1), "SAME")


def pooled(x, first, second):
    return convolve(pool(jax.nn.relu(convolve(x, first))), second).sum()


def upsampled(x, first, second):
    return convolve(convolve(x, first).repeat(2, 1).repeat(2, 2), second).sum()


def overlapping_pools(kernel, x):
    return (pool(jnp.tanh(convolve(x, kernel)), 3) ** 2).sum()


def attention(queries, keys, values):
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys).astype(jnp.float32) * 0.125
    weights = jax.nn.softmax(jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -1e9))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(values.dtype), values)


def embedding_step(table, momentum, rows):
    momentum = 0.9 * momentum + jax.grad(lambda table: (table[rows].sum(1) ** 2).mean())(table)
    return table - momentum, momentum


def labelled_loss(weight, x, labels):
    return jnp.take_along_axis(jax.nn.log_softmax((x @ weight).astype(jnp.float32)), labels, 1).sum()


def sampled(x, weight):
    return jax.random.categorical(jax.random.key(0), x @ weight)


def nearest(queries, keys):
    return (queries @ keys.T / jnp.linalg.norm(keys, axis=1)).argmax(1)


def scanned_loss(weights, x):
    return jax.lax.scan(lambda x, weight: (x + x @ weight, None), x, weights)[0].sum()


def deep_loss(weights, x):
    for weight in weights:
        x = jax.nn.gelu(x @ weight)
    return x.astype(jnp.float32).sum()


def deep(rows):
    return jax.grad(deep_loss), [half(1024, 1024)] * 6, half(rows * 1024, 1024)


IMAGE_KERNELS = full(3, 3, 3, 64), full(3, 3, 64, 128)
# The slice, the compiler's megabytes, the function and its arguments.
CASES = {
    "cumulative sum": ("v4", 1611, lambda x: (x * 2).cumsum(0), full(4096, 32768)),
    "Fourier transform": ("v5e", 1477, lambda x: abs(jnp.fft.rfft(x)), full(16384, 4096)),
    "reshape across tiles": ("v6e", 1416, lambda x: x.reshape(-1, 100, 3).sum(1), full(500_000, 300)),
    "reshape along tiles": ("v6e", 570, lambda x: x.reshape(-1, 16, 256).sum(1), full(524_288, 256)),
    "transpose in place": ("v3", 2147, jax.jit(lambda x: x + x.T, donate_argnums=0), full(16384, 16384)),
    "narrow gathered rows": ("v4", 1083, lambda x, rows: jnp.tanh(x[rows]).sum(0), full(200_000, 64), ids(2_000_000)),
    "embedding update": (
        *("v4", 3155, jax.jit(embedding_step, donate_argnums=(0, 1))),
        *(full(2_000_000, 128), full(2_000_000, 128), ids(65536, 32)),
    ),
    "gradient at labels": ("v5e", 1242, jax.grad(labelled_loss), half(1024, 32768), half(16384, 1024), ids(16384, 1)),
    "half-empty lanes": ("v5p", 1123, pooled, full(64, 224, 224, 3), *IMAGE_KERNELS),
    "full lanes": ("v5p", 1105, pooled, full(128, 224, 224, 3), *IMAGE_KERNELS),
    "upsampling": ("v3", 1959, upsampled, full(16, 256, 256, 3), *IMAGE_KERNELS),
    "gradient of pooling": ("v3", 944, jax.grad(overlapping_pools), IMAGE_KERNELS[0], full(128, 112, 112, 3)),
    "narrowed stack": ("v4", 3087, jax.grad(scanned_loss), full(16, 1024, 1024), full(65536, 1024)),
    "random bits": ("v5e", 570, sampled, full(4096, 2048), full(2048, 65536)),
    "reduced as it lies": ("v5e", 423, lambda x: x.reshape(700, -1).max(1), half(700, 130, 45, 45)),
    "operand made later": ("v6e", 126, nearest, full(16384, 384), full(65536, 384)),
    "shared mask": ("v5p", 1359, attention, *[half(1, 16384, 2, 64)] * 3),
    "long rows on v6e": ("v6e", 3355, attention, *[half(1, 8192, 8, 128)] * 3),
    "scarce bandwidth": (
        *("v5e", 4664, jax.grad(lambda *each: (attention(*each).astype(jnp.float32) ** 2).sum(), (0, 1, 2))),
        *[half(1, 16384, 4, 128)] * 3,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_peak_is_near_the_compilers(name):
    tpu, megabytes, *program = CASES[name]
    estimate = tpusim.estimate(*program, tpu=tpu)
    assert estimate.ok
    assert estimate.memory["peak_bytes"] / 1e6 == pytest.approx(megabytes, rel=0.2)


def test_recomputation_is_reported_and_takes_time_and_has_a_limit():
    """The compiler fits the first two, the second by recomputing, and refuses the third."""
    roomy, tight, refused = (tpusim.estimate(*deep(rows), tpu="v5e") for rows in (640, 1280, 2560))
    kinds = [[each.kind for each in estimate.findings if "memory" in each.kind] for estimate in (roomy, tight, refused)]
    assert kinds == [[], ["tight_memory"], ["out_of_memory"]]
    assert tight.simulated_seconds > 2.1 * roomy.simulated_seconds


@pytest.mark.parametrize(("batch", "length", "fits"), [(8, 4096, True), (2, 8192, False)])
def test_only_a_softmax_of_short_rows_is_folded_to_fit(batch, length, fits):
    assert tpusim.estimate(attention, *[half(batch, length, 16, 128)] * 3, tpu="v5e").ok == fits
