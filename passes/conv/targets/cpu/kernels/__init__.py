"""Direct convolution kernels, generated for one shape.

`nest.py` describes the loops, `emit.py` writes them, `schedules.py` chooses among them by `estimate.py`, and
`ending.py` offers the result to the planner.
"""
