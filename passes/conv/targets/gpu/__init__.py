"""XLA:GPU."""
