"""Ops, calls, constants and number types, in any dialect."""
