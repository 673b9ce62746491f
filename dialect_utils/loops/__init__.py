"""Counted loops, their affine indices, and collectives."""
