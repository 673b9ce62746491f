"""Generated kernels for windowed ops."""
