"""Programs whose grid is sharded, in plain `jnp` and by hand."""
