"""Which cells of a dimension each shard holds and wants, and the permutes that bring them."""
