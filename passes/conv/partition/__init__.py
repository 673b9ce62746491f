"""Giving each device its own shard to convolve."""
