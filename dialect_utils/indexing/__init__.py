"""Slices, reversals, concatenations, pads and their sums, read as a map of indices along each axis."""
