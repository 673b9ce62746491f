"""The passes, their registry and the pipelines. Private: use `hlopass.register_pass` and the passes' names."""

# Importing a pass registers it.

__all__: list[str] = []
