"""The compiler passes. This package is private: users name passes in a pipeline, and add their own with
`register_pass`.

- Each file or folder here, but for the two below, is one pass, named after its flag.
- `cpu_passes/` has the passes that act only on modules for the CPU, in the same way.
- `lib/` has the libraries that the passes share. Start with `lib/manager/`, which registers and runs passes.

`lib/manager/pipeline.py` lists the default pipeline in order.
"""

# Importing a pass registers it.
from hlopass.passes import (  # noqa: F401
    collective_pipeline,
    conv_legalize_types,
    conv_partition_parallel_dims,
    conv_reduce_rank,
    conv_remove_trivial_dims,
    conv_select_form,
    inline,
    sharding_resolve_groups,
    sharding_verify,
    space_partition,
    space_tile,
    update_clamp_starts,
)
from hlopass.passes.cpu_passes import (  # noqa: F401
    conv_crop_input,
    conv_fuse_elementwise,
    conv_fuse_padding,
    conv_sink_transposes,
    dot_generate_kernel,
    kernel_prepare_calls,
    norm_generate_kernel,
    reduce_fuse_sums,
    reduce_widen_sums,
    resize_select_form,
    transpose_generate_kernel,
    window_select_form,
)

__all__: list[str] = []
