"""The passes, their registry and the pipelines. Private: use `hlopass.register_pass` and the passes' names."""

# Importing a pass registers it.
from hlopass.passes import collective_pipeline  # noqa: F401

__all__: list[str] = []
