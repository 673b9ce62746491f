"""The passes, their registry and the pipelines. Private: use `hlopass.register_pass` and the passes' names."""

# Importing a pass registers it.
from hlopass.passes import (  # noqa: F401
    collective_pipeline,
    conv_crop_input,
    conv_fuse_elementwise,
    conv_fuse_padding,
    conv_legalize_types,
    conv_partition_parallel_dims,
    conv_reduce_rank,
    conv_remove_trivial_dims,
    conv_select_form,
    conv_sink_transposes,
    dot_generate_kernel,
    inline,
    kernel_prepare_calls,
    norm_generate_kernel,
    reduce_fuse_sums,
    reduce_widen_sums,
    resize_select_form,
    retired,
    sharding_resolve_groups,
    sharding_verify,
    space_partition,
    update_clamp_starts,
    window_select_form,
)

__all__: list[str] = []
