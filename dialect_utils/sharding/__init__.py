"""Shardings: as values, as text, and as the partitioner will find them in a module."""
