"""Periodic and reflected padding, and its gradient, in one pass.

`axis.py` says what happens along one axis, `read.py` finds that in the IR, and `kernel.py` generates the code.
"""
