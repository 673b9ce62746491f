"""Equivalent ways to compute a convolution. No platform is known here."""
