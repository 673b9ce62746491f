"""How a module calls a kernel, and how XLA loads and runs it through its FFI. Nothing here knows an op."""
