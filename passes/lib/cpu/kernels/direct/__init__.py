"""Direct convolution kernels, generated for one shape.

`nest.py` describes the loops, `emit.py` writes them, and `schedules.py` chooses among them by `estimate.py`.
"""
