"""The passes, their registry and the pipelines. Private: use `hlopass.register_pass` and the passes' names."""

# Importing a pass registers it.
from hlopass.passes import (  # noqa: F401
    collective_pipeline,
    conv_partition_parallel_dims,
    sharding_resolve_groups,
    sharding_verify,
)

__all__: list[str] = []
