"""Programs with no convolution, which hlopass must not harm: `python -m benchmarks.ordinary`."""
