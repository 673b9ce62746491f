"""Moving the features of a channels-first network last.

`web.py` finds the tensors that must move together, and `move.py` rewrites their ops.
"""
