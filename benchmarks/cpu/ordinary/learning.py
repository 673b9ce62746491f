"""Ordinary programs from machine learning, with no convolution. Each function returns a program and its arguments."""

from __future__ import annotations

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks.cpu.ordinary.catalogue import Program, normal, program


def _layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


def _dense_layers(widths: list[int], dtype: str = "float32") -> list[tuple[jax.Array, jax.Array]]:
    pairs = itertools.pairwise(widths)
    return [(normal(m, n, dtype=dtype, scale=m**-0.5), normal(n, dtype=dtype, scale=0.1)) for m, n in pairs]


def _mlp(layers: Any, x: jax.Array) -> jax.Array:
    for kernel, bias in layers[:-1]:
        x = jnp.tanh(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


@program(
    small=(2, 8, 32, 64, "float32"),
    large=(4, 8, 128, 256, "float32"),
    narrow=(3, 32, 128, 64, "float32"),
    bfloat16=(2, 8, 128, 128, "bfloat16"),
)
def transformer(depth: int, batch: int, length: int, width: int, dtype: str) -> Program:
    def block(weights: Any, x: jax.Array) -> jax.Array:
        (mix, _), (out, _), (up, up_bias), (down, down_bias), first, second = weights
        q, k, v = jnp.split((_layer_norm(x, *first) @ mix).reshape(batch, length, 12, -1), 3, 2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ out
        return x + jax.nn.gelu(_layer_norm(x, *second) @ up + up_bias) @ down + down_bias

    def loss(blocks: Any, x: jax.Array) -> jax.Array:
        for weights in blocks:
            x = block(weights, x)
        return jnp.square(x.astype("float32")).mean()

    norm = jnp.ones(width, dtype), jnp.zeros(width, dtype)
    shapes = [width, 3 * width], [width, width], [width, 4 * width, width]
    weights = [*(layer for widths in shapes for layer in _dense_layers(widths, dtype)), norm, norm]
    return jax.grad(loss), ([weights] * depth, normal(batch, length, width, dtype=dtype))


@program()
def decoding_with_top_p() -> Program:
    def decode(embedding: jax.Array, key: jax.Array) -> jax.Array:
        def step(token: jax.Array, key: jax.Array) -> Any:
            logits = jnp.sort(embedding[token] @ embedding.T)[:, ::-1]
            is_kept = jnp.cumsum(jax.nn.softmax(logits), -1) < 0.9
            return (token := jax.random.categorical(key, jnp.where(is_kept, logits, -1e9))), token

        return lax.scan(step, jnp.arange(4), jax.random.split(key, 16))[1]

    return decode, (normal(2000, 64, scale=0.2), jax.random.key(0))


@program(
    tiny=(32, 16, "float32"),
    narrow=(16384, 64, "float32"),
    wide=(512, 1024, "float32"),
    bfloat16=(8192, 64, "bfloat16"),
)
def mlp_with_adam(batch: int, width: int, dtype: str) -> Program:
    optimizer = optax.adam(1e-3)
    layers = _dense_layers([8, width, width, width, 1], dtype)

    def step(layers: Any, state: Any, x: jax.Array) -> Any:
        updates, state = optimizer.update(jax.grad(lambda layers: jnp.square(_mlp(layers, x)).mean())(layers), state)
        return optax.apply_updates(layers, updates), state

    return step, (layers, optimizer.init(layers), normal(batch, 8, dtype=dtype))


@program()
def mlp_with_batch_norm() -> Program:
    def loss(layers: Any, x: jax.Array) -> jax.Array:
        for kernel, bias in layers:
            x = x @ kernel
            x = jax.nn.relu((x - x.mean(0)) * lax.rsqrt(x.var(0) + 1e-5) + bias)
        return x.mean()

    return jax.grad(loss), (_dense_layers([32, 256, 256, 256]), normal(4096, 32))


@program()
def physics_informed_network() -> Program:
    def loss(layers: Any, points: jax.Array) -> jax.Array:
        laplacians = jax.vmap(lambda x: jnp.trace(jax.hessian(lambda x: _mlp(layers, x)[0])(x)))(points)
        return jnp.square(laplacians - 1).mean()

    return jax.grad(loss), (_dense_layers([2, 32, 32, 32, 1]), normal(4096, 2))


@program()
def radiance_field() -> Program:
    def loss(layers: Any, points: jax.Array) -> jax.Array:
        found = _mlp(layers, jnp.sin(points[..., None] * 2.0 ** jnp.arange(8)).reshape(*points.shape[:2], -1))
        density = 0.05 * jax.nn.softplus(found[..., 3])
        weights = (1 - jnp.exp(-density)) * jnp.exp(density - jnp.cumsum(density, 1))
        return jnp.square((weights[..., None] * jax.nn.sigmoid(found[..., :3])).sum(1)).mean()

    return jax.grad(loss), (_dense_layers([24, 64, 64, 4]), normal(512, 64, 3))


@program()
def point_cloud_pooling() -> Program:
    return lambda points, kernel: jax.nn.relu(points @ kernel).max(1), (normal(32, 4096, 16), normal(16, 128))


@program()
def scores_summed_by_row() -> Program:
    return lambda x, kernel: (x @ kernel).sum(1), (normal(131072, 16), normal(16, 128))


@program()
def graph_network() -> Program:
    def loss(layers: Any, nodes: jax.Array, edges: jax.Array) -> jax.Array:
        messages = _mlp(layers, jnp.concatenate([nodes[edges[0]], nodes[edges[1]]], 1))
        return jnp.square(nodes + jax.ops.segment_sum(messages, edges[1], len(nodes))).mean()

    edges = jax.random.randint(jax.random.key(0), (2, 30000), 0, 5000)
    return jax.grad(loss), (_dense_layers([64, 64, 32]), normal(5000, 32), edges)


@program(small=(4, 16), large=(64, 128))
def recurrent_network(batch: int, width: int) -> Program:
    def loss(layer: Any, inputs: jax.Array) -> jax.Array:
        def step(hidden: jax.Array, x: jax.Array) -> Any:
            gate, new = jnp.split(jnp.concatenate([hidden, x], 1) @ layer[0] + layer[1], 2, 1)
            return hidden + jax.nn.sigmoid(gate) * (jnp.tanh(new) - hidden), hidden

        return jnp.square(lax.scan(step, inputs[0], inputs)[1]).mean()

    return jax.grad(loss), (_dense_layers([2 * width, 2 * width])[0], normal(200, batch, width))


@program(float32=("float32",), bfloat16=("bfloat16",))
def linear_attention(dtype: str) -> Program:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        q = jax.nn.elu(q) + 1
        k = jax.nn.elu(k) + 1
        memory = jnp.cumsum(k[..., None] * v[..., None, :], 1)
        return (q[..., None] * memory).sum(-2) / (q * jnp.cumsum(k, 1)).sum(-1, keepdims=True)

    return attend, [normal(8, 512, 16, dtype=dtype)] * 3


@program()
def mixture_of_experts() -> Program:
    def route(x: jax.Array, gate: jax.Array, experts: jax.Array) -> jax.Array:
        chosen = jax.nn.one_hot(jnp.argmax(x @ gate, 1), 8)
        dispatch = jax.nn.one_hot(jnp.cumsum(chosen, 0) * chosen - 1, 160)
        return jnp.einsum("tec,ecf->tf", dispatch, jnp.einsum("tec,td->ecd", dispatch, x) @ experts)

    return route, (normal(1024, 64), normal(64, 8), normal(8, 64, 64))


@program()
def logistic_regression() -> Program:
    def fit(x: jax.Array, labels: jax.Array) -> jax.Array:
        def step(_: int, weights: jax.Array) -> jax.Array:
            return weights - 1e-5 * ((jax.nn.sigmoid(x @ weights) - labels)[:, None] * x).sum(0)

        return lax.fori_loop(0, 20, step, jnp.zeros(x.shape[1]))

    return fit, (normal(50000, 20), (normal(50000) > 0).astype("float32"))


@program()
def gradient_of_a_broadcast_in_bfloat16() -> Program:
    def loss(scales: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.square(scales[:, None] * x).sum()

    return jax.grad(loss), (normal(1 << 20, dtype="bfloat16"), normal(1 << 20, 2, dtype="bfloat16"))


@program(float32=("float32",), bfloat16=("bfloat16",))
def pooled_tokens(dtype: str) -> Program:
    def pool(x: jax.Array) -> jax.Array:
        return lax.reduce_window(2 * x + 1, -jnp.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID") * 0.5

    return pool, (normal(32, 2048, 128, dtype=dtype),)
