"""Programs of the kinds that people estimate, in plain JAX, for model_accuracy_memory.py.

Each maker returns a function, its abstract arguments, and how many of the first it donates and returns updated.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import P, lax

HALF, FULL = jnp.bfloat16, jnp.float32


@dataclass(frozen=True)
class Abstract:
    """An argument, and its sharding over a mesh with the axes `data` and `tensor`."""

    shape: tuple
    dtype: type
    spec: tuple


def array(*shape, dtype=FULL, spec=()):
    return Abstract(shape, dtype, spec)


def plain(function, *arguments, donated=0):
    return function, arguments, donated


def training(loss, weights, *batch, optimizer="adam", clips=False, microbatches=1):
    def slopes_of(weights, batch):
        if microbatches == 1:
            return jax.value_and_grad(loss)(weights, *batch)

        def accumulate(total, part):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(weights, *part)), None

        parts = [each.reshape(microbatches, -1, *each.shape[1:]) for each in batch]
        return lax.scan(accumulate, (0.0, jax.tree.map(jnp.zeros_like, weights)), parts)[0]

    def step(weights, moments, *batch):
        value, slopes = slopes_of(weights, batch)
        if clips:
            norm = jnp.sqrt(sum((each**2).sum() for each in jax.tree.leaves(slopes)))
            slopes = jax.tree.map(lambda each: each / jnp.maximum(norm, 1), slopes)
        if optimizer == "momentum":
            slopes = jax.tree.map(lambda mean, slope: 0.9 * mean + slope, moments[0], slopes)
            moments = [slopes]
        elif optimizer == "adam":
            first = jax.tree.map(lambda mean, slope: 0.9 * mean + 0.1 * slope, moments[0], slopes)
            second = jax.tree.map(lambda mean, slope: 0.99 * mean + 0.01 * slope**2, moments[1], slopes)
            slopes = jax.tree.map(lambda w, m, v: m / (jnp.sqrt(v) + 1e-8) + 0.1 * w, weights, first, second)
            moments = [first, second]
        return jax.tree.map(lambda weight, slope: weight - 1e-3 * slope, weights, slopes), moments, value

    return step, (weights, [weights] * ("sgd", "momentum", "adam").index(optimizer), *batch), 2


def cross_entropy(logits, labels, gathers=False):
    logs = jax.nn.log_softmax(logits.astype(FULL))
    if gathers:
        return -jnp.take_along_axis(logs, labels[..., None], -1).mean()
    return -(logs * jax.nn.one_hot(labels, logs.shape[-1])).sum(-1).mean()


def normalise(x, scale, centres=False, axes=-1):
    y = x.astype(FULL)
    y = y - y.mean(axes, keepdims=True) if centres else y
    return (y * lax.rsqrt((y * y).mean(axes, keepdims=True) + 1e-6) * scale).astype(x.dtype)


def attend(queries, keys, values, style):
    """Axes are batch, position, head and feature. `style` has any of: causal, narrow (no float32), library."""
    if "library" in style:
        return jax.nn.dot_product_attention(queries, keys, values, is_causal="causal" in style)
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys)
    scores = (scores if "narrow" in style else scores.astype(FULL)) * queries.shape[-1] ** -0.5
    if "causal" in style:
        scores = jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(values.dtype), values)


def attention(*shape, style="", gradient=False, dtype=HALF):
    forward = partial(attend, style=style)
    backward = jax.grad(lambda *each: forward(*each).astype(FULL).sum(), (0, 1, 2))
    return plain(backward if gradient else forward, *[array(*shape, dtype=dtype)] * 3)


def rotated(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1).astype(x.dtype)


def decoder(layers, width, heads, words, batch, length, style="causal", remat=None, dtype=HALF, **options):
    """`style` adds to those of `attend`: gpt (not Llama's layer), unrolled, gathers (the labels), forward."""
    is_gpt, hidden = "gpt" in style, 4 * width if "gpt" in style else 11 * width // 4
    by_row, by_feature = P("data"), P("data", None, "tensor")

    def layer(x, own):
        def project(x, name, spec):
            return lax.with_sharding_constraint(x @ own[name].astype(dtype), spec)

        normed = normalise(x, own["first"], is_gpt)
        q, k, v = (project(normed, name, by_feature).reshape(*x.shape[:2], heads, -1) for name in "qkv")
        q, k = (q, k) if is_gpt else (rotated(q), rotated(k))
        x += project(attend(q, k, v, style).reshape(x.shape), "mix", by_row)
        normed = normalise(x, own["second"], is_gpt)
        up = project(normed, "up", by_feature)
        up = jax.nn.gelu(up) if is_gpt else jax.nn.silu(project(normed, "gate", by_feature)) * up
        return x + project(up, "down", by_row), None

    def loss(weights, text, labels):
        run = jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, remat)) if remat else layer
        x = lax.with_sharding_constraint(weights["words"][text].astype(dtype), by_row)
        if "unrolled" in style:
            for own in weights["layers"]:
                x, _ = run(x, own)
        else:
            x, _ = lax.scan(run, x, weights["layers"])
        logits = normalise(x, 1, is_gpt) @ (weights["words"].T if is_gpt else weights["logits"]).astype(dtype)
        return cross_entropy(lax.with_sharding_constraint(logits, by_feature), labels, "gathers" in style)

    def one_layer(*stack):
        wide, narrow = ((None,) * len(stack) + spec for spec in (("data", "tensor"), ("tensor", "data")))
        return (
            dict.fromkeys(("first", "second"), array(*stack, width))
            | dict.fromkeys("qkv", array(*stack, width, width, spec=wide))
            | dict.fromkeys(("up",) if is_gpt else ("up", "gate"), array(*stack, width, hidden, spec=wide))
            | {"mix": array(*stack, width, width, spec=narrow), "down": array(*stack, hidden, width, spec=narrow)}
        )

    weights = {"words": array(words, width, spec=("tensor", "data"))}
    weights |= {} if is_gpt else {"logits": array(width, words, spec=("data", "tensor"))}
    weights["layers"] = [one_layer()] * layers if "unrolled" in style else one_layer(layers)
    text = array(batch, length, dtype=jnp.int32, spec=by_row)
    return plain(loss, weights, text, text) if "forward" in style else training(loss, weights, text, text, **options)


def decoding(layers, batch, length, heads, scans):
    """One token, with a cache of keys and values."""

    def token(cache, weights, x, position):
        def layer(x, own):
            (keys, values), weight = own
            q, k, v = jnp.split((x @ weight).reshape(batch, 1, 3 * heads, 128), 3, 2)
            keys, values = (lax.dynamic_update_slice_in_dim(*each, position, 1) for each in ((keys, k), (values, v)))
            return x + attend(q, keys, values, "").reshape(x.shape), (keys, values)

        if scans:
            return lax.scan(layer, x, (cache, weights))[::-1]
        for index, own in enumerate(zip(cache, weights, strict=True)):
            x, cache[index] = layer(x, own)
        return cache, x

    stack, half = (layers,) * scans, partial(array, dtype=HALF)
    state = (half(*stack, batch, length, heads, 128),) * 2, half(*stack, heads * 128, 3 * heads * 128)
    state = state if scans else ([each] * layers for each in state)
    return plain(token, *state, half(batch, heads * 128), array(dtype=jnp.int32), donated=1)


def mlp(layers, width, batch, activation, remat_every=0, dtype=HALF, dropout=False, **options):
    def block(weights, x):
        for index, (weight, bias) in enumerate(weights):
            x = activation(x @ weight.astype(dtype) + bias.astype(dtype))
            x = jnp.where(jax.random.bernoulli(jax.random.key(index), 0.9, x.shape), x / 0.9, 0) if dropout else x
        return x

    def loss(weights, x, labels):
        for start in range(0, layers, stride := remat_every or layers):
            x = (jax.checkpoint(block) if remat_every else block)(weights[start : start + stride], x)
        return cross_entropy(x @ weights[-1].astype(dtype), labels)

    weights = [*[(array(width, width), array(width))] * layers, array(width, 1000)]
    rows = array(batch, width, dtype=dtype, spec=["data"]), array(batch, dtype=jnp.int32, spec=["data"])
    return training(loss, weights, *rows, **options)


def experts(count, tokens, width, sorts):
    """Each token goes to its best expert, by sorting or through one-hot matrices."""

    def loss(weights, x):
        router, up, down = (each.astype(HALF) for each in weights)
        gates, choices = lax.top_k(jax.nn.softmax((x @ router).astype(FULL)), 1)
        if sorts:
            order = jnp.argsort(choices[:, 0])
            y = (jax.nn.gelu(x[order].reshape(count, -1, width) @ up) @ down).reshape(x.shape)[jnp.argsort(order)]
        else:
            chosen = jax.nn.one_hot(choices[:, 0], count, dtype=jnp.int32)
            slots = jax.nn.one_hot(chosen.cumsum(0) * chosen - 1, 2 * tokens // count, dtype=HALF)
            y = jnp.einsum("ecd,tec->td", jax.nn.gelu(jnp.einsum("td,tec->ecd", x, slots) @ up) @ down, slots)
        return ((y * gates - x) ** 2).mean()

    weights = array(width, count), array(count, width, 4 * width), array(count, 4 * width, width)
    return training(loss, weights, array(tokens, width, dtype=HALF))


def convolve(x, kernel, stride=1):
    axes = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel.astype(x.dtype), (stride, stride), "SAME", dimension_numbers=axes)


def pool(x, side=2):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, side, side, 1), (1, 2, 2, 1), "SAME")


def convnet(kind, batch, side, widths, trains=True, dtype=HALF):
    def vgg(kernels, x):
        for kernel in kernels:
            x = pool(jax.nn.relu(convolve(x, kernel)))
        return x

    def resnet(kernels, x):
        norm = partial(normalise, scale=1, centres=True, axes=(0, 1, 2))
        x = pool(jax.nn.relu(norm(convolve(x, kernels[0], 2))), 3)
        for widening, same in zip(kernels[1 : len(widths)], kernels[len(widths) :], strict=True):
            x = jax.nn.relu(norm(convolve(x, widening, 2)))
            x = jax.nn.relu(x + norm(convolve(x, same)))
        return x

    def unet(kernels, x):
        skips = []
        for depth, kernel in enumerate(kernels[: len(widths)]):
            skips.append(x := jax.nn.silu(convolve(x, kernel, 2 if depth else 1)))
        for skip, kernel in zip(skips[-2::-1], kernels[: len(widths) - 1 : -1], strict=True):
            x = jax.nn.silu(convolve(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1), kernel))
        return x

    def loss(kernels, x):
        return ({"vgg": vgg, "resnet": resnet, "unet": unet}[kind](kernels, x).astype(FULL) ** 2).mean()

    more = {"vgg": [], "resnet": [(b, b) for b in widths[1:]], "unet": [(a + b, a) for a, b in pairwise(widths)]}
    kernels = [array(3, 3, *each) for each in (*pairwise([3, *widths]), *more[kind])]
    images = array(batch, side, side, 3, dtype=dtype, spec=["data"])
    return training(loss, kernels, images, optimizer="momentum") if trains else plain(loss, kernels, images)


def embeddings(tables, rows, width, batch, bag, **options):
    def loss(weights, ids):
        features = jnp.concatenate([table[ids[:, index]].sum(1) for index, table in enumerate(weights[1:])], -1)
        return (jax.nn.relu(features @ weights[0]) ** 2).mean()

    weights = [array(tables * width, 256), *[array(rows, width)] * tables]
    return training(loss, weights, array(batch, tables, bag, dtype=jnp.int32), **options)


def recurrent(steps, batch, width):
    def loss(weights, xs):
        def cell(state, x):
            update, reset = jnp.split(jax.nn.sigmoid(jnp.concatenate([x, state], -1) @ weights[0]), 2, -1)
            state += update * (jnp.tanh(jnp.concatenate([x, reset * state], -1) @ weights[1]) - state)
            return state, state

        return (lax.scan(cell, jnp.zeros((batch, width)), xs)[1] ** 2).mean()

    return training(loss, (array(2 * width, 2 * width), array(2 * width, width)), array(steps, batch, width))
