"""Programs on a sharded grid that are drawn at random, to find where hlopass does worse than stock JAX."""
