"""Ordinary programs and small classifiers, which hlopass must not harm: `python -m benchmarks.cpu.ordinary`."""
