"""Build StableHLO ops through array-like wrappers. The passes emit most of their IR with these.

In reading order:

- `sizes.py` has the integer arithmetic on the lengths of axes.
- `tensor.py` wraps a value as a `Tensor`, whose methods resemble NumPy's.
- `control.py` builds loops, branches, comparisons and selections on those.
- `named.py` gives the axes names, so that one rewrite serves every layout.
- `unfold.py` builds the sliding windows of a named tensor, as im2col needs them.
"""
