"""The kinds of kernel."""
