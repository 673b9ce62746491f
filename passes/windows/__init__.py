"""The planner of pooling, sliding windows and running sums. It shares `Window` and the kernel generator with that of
convolutions.

`read.py` reads an op, and `slide.py`, `running.py` and `scatter.py` build its forms.
"""
