"""Trains an emulator of a periodic fluid through several time steps, with its grid sharded over two mesh axes.

The truth is Burgers' equation on a torus. The network learns to take, in one step, several steps of the solver.
Without an accelerator it runs on 8 CPU devices.
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hlopass

SIZE = 128
ROLLOUT = 4
SOLVER_STEPS = 4


class Emulator(nn.Module):
    """Plain Flax: nothing here knows of hlopass, or of devices."""

    @nn.compact
    def __call__(self, velocity):
        fine = nn.gelu(nn.Conv(16, (3, 3), padding="CIRCULAR")(velocity))
        coarse = nn.gelu(nn.Conv(16, (3, 3), padding="CIRCULAR")(nn.avg_pool(fine, (2, 2), (2, 2))))
        both = jnp.concatenate([fine, jax.image.resize(coarse, fine.shape, "nearest")], -1)
        return velocity + nn.Conv(2, (3, 3), padding="CIRCULAR", kernel_init=nn.initializers.zeros)(both)


def solved(velocity):
    """Advance Burgers' equation by a few steps of a finite-difference solver."""

    def step(_, u):
        change = 0
        for axis in (1, 2):
            ahead = jnp.roll(u, -1, axis)
            behind = jnp.roll(u, 1, axis)
            change += 0.2 * (ahead + behind - 2 * u) - 0.1 * u[..., axis - 1, None] * (ahead - behind)
        return u + change

    return jax.lax.fori_loop(0, SOLVER_STEPS, step, velocity)


def eddies(rng):
    """Draw a smooth random velocity field."""
    waves = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIZE)] * 2))
    field = np.fft.ifft2(np.fft.fft2(rng.standard_normal((1, 2, SIZE, SIZE))) * (waves < 0.12)).real
    return np.float32(0.3 * field / field.std()).transpose(0, 2, 3, 1)


model = Emulator()
optimizer = optax.adam(3e-3)


def train(parameters, state, start):
    """Take one optimiser step on the error of a rollout of the emulator against the solver."""

    def loss_of(parameters):
        def step(fields, _):
            guess = model.apply(parameters, fields[0])
            truth = solved(fields[1])
            return (guess, truth), jnp.square(guess - truth).mean()

        return jax.lax.scan(step, (start, start), length=ROLLOUT)[1].mean()

    loss, gradients = jax.value_and_grad(loss_of)(parameters)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(parameters, updates), state, loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = Mesh(np.reshape(jax.devices(), (-1, 2 - jax.device_count() % 2)), ("rows", "columns"))
    tiles = NamedSharding(mesh, PartitionSpec(None, "rows", "columns"))
    whole = NamedSharding(mesh, PartitionSpec())

    hlopass.enable()  # The one line.

    rng = np.random.default_rng(0)
    parameters = jax.jit(model.init)(jax.random.key(0), eddies(rng))
    parameters, state = jax.device_put((parameters, optimizer.init(parameters)), whole)
    # A result is sharded as `out_shardings` says. A field that you return would get `tiles` here.
    train_step = jax.jit(train, out_shardings=whole)
    for step in range(steps + 1):
        parameters, state, loss = train_step(parameters, state, jax.device_put(eddies(rng), tiles))
        loss = float(loss)
        if step % 10 == 0 or step == steps:
            print(f"step {step:3}: loss {loss:.5f}")

    print()
    result = hlopass.check(train_step, parameters, state, jax.device_put(eddies(rng), tiles))
    stock = result.stock.traffic.bytes
    ours = result.rewritten.traffic.bytes
    print(
        f"\nIn a step, a device receives {stock / 1024:,.0f} KiB without hlopass, and {ours / 1024:,.0f} KiB with it."
    )


if __name__ == "__main__":
    main()
