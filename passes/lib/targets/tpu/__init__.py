"""The target for XLA:TPU. Nothing here has run on a TPU, so only tuning may pick a form.

cost.py     a rough cost from a data sheet, which selects the forms to time
target.py   `Tpu`, which answers the planner
"""
