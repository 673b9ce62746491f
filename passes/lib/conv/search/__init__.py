"""Choosing how to compute a task: by one of its forms, or as the op is.

planner.py   ranks the forms by the target's cost model, within the memory limit
choice.py    decides between the best form and the op as it is, and leaves the remark
tuning/      times the best few on a device instead, under `tune=True`
"""
