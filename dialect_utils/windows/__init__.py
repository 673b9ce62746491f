"""Reading and building the ops that slide a window over a tensor: `reduce_window` and `select_and_scatter`.

JAX lowers pooling, its gradients and `cumsum` to these. `window-select-form` gives them faster forms, and
`space-partition` shards them. Each dimension is described by a `Window`, as for a convolution.

    reducers.py     the four supported reducers and their identities
    read.py         `WindowedOp`, either op as a value
    build.py        building a `reduce_window`
    cumulative.py   `CumulativeReduction`, the windows that amount to `cumsum` and its kin
"""
