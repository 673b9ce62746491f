"""The benchmark of programs whose grid is sharded, in plain `jnp` and as a hand-written `shard_map`."""
