"""Trains a neighbourhood-consensus network, a stack of 4-D convolutions, on generated matches.

Two images of SIZE x SIZE cells give a 4-D volume of match scores. The true matches share one shift, but noise
outscores most of them. The network learns that a match is likely if its neighbours agree with it.
"""

import argparse
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hlopass

SIZE = 8
BATCH = 4


class Consensus(nn.Module):
    """Plain Flax: nothing here knows of hlopass."""

    @nn.compact
    def __call__(self, scores):
        h = scores[..., None]
        for _ in range(2):
            h = nn.relu(nn.Conv(16, (3, 3, 3, 3))(h))
        return nn.Conv(1, (3, 3, 3, 3))(h)[..., 0]


def matches(rng):
    """Noisy scores, and for each cell of the first image the index of its match in the second."""
    shifts = rng.integers(SIZE, size=(2, BATCH, 1, 1))
    rows, columns = (np.indices((SIZE, SIZE))[:, None] + shifts) % SIZE
    truth = rows * SIZE + columns
    scores = 1.5 * np.eye(SIZE * SIZE)[truth] + rng.standard_normal((*truth.shape, SIZE * SIZE))
    return scores.reshape(BATCH, *[SIZE] * 4).astype(np.float32), truth


model = Consensus()
optimizer = optax.adam(3e-3)


@jax.jit
def train(parameters, state, scores, truth):
    """Take one optimiser step, and return the new state with the loss and the share of right matches."""

    def loss_of(parameters):
        logits = model.apply(parameters, scores).reshape(*truth.shape, -1)
        accuracy = jnp.mean(logits.argmax(-1) == truth)
        return optax.softmax_cross_entropy_with_integer_labels(logits, truth).mean(), accuracy

    (loss, accuracy), gradients = jax.value_and_grad(loss_of, has_aux=True)(parameters)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(parameters, updates), state, loss, accuracy


def step_milliseconds(*arguments):
    """Time one training step, after one that compiles it."""
    jax.block_until_ready(train(*arguments))
    start = time.perf_counter()
    jax.block_until_ready(train(*arguments))
    return 1e3 * (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps

    hlopass.enable()  # The one line.

    rng = np.random.default_rng(0)
    parameters = jax.jit(model.init)(jax.random.key(0), matches(rng)[0])
    state = optimizer.init(parameters)
    for step in range(steps + 1):
        parameters, state, loss, accuracy = train(parameters, state, *matches(rng))
        if step % 10 == 0 or step == steps:
            print(f"step {step:3}: loss {loss:.3f}, {accuracy:.0%} of cells matched")

    arguments = parameters, state, *matches(rng)
    ours = step_milliseconds(*arguments)
    print(f"step time with hlopass: {ours:.1f} ms")
    hlopass.disable()
    if jax.default_backend() == "gpu":
        print("step time without hlopass: none, as XLA aborts on the gradient of a 4-D convolution")
    else:
        stock = step_milliseconds(*arguments)
        print(f"step time without hlopass: {stock:.1f} ms, {stock / ours:.0f} times as long")


if __name__ == "__main__":
    main()
