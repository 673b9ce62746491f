"""Read a `stablehlo.convolution` as a frozen value, and build one from such a value.

In reading order:

- `convolution.py` has `Window` and `Convolution`, which say what is computed, with no IR and no layout.
- `op.py` has `Layout`, and converts between those values and the op.
- `roles.py` tells a layer's output from its two gradients, for remarks and reports.
"""
