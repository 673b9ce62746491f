"""XLA:TPU."""
