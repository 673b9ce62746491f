"""Analyses of `stablehlo.while`, and helpers for the collectives that loops hold.

A *trip* is one iteration of a loop, numbered from 0. A *carry* is a value that one trip hands to the next.

The files, in reading order:

- `affine.py` evaluates integer ops as `start + step * trip`.
- `loop.py` has the public `Loop`, which finds trip counts, induction variables and invariants with that evaluator.
- `run_counts.py` estimates how often an op runs, from the loops and calls around it.
- `batched.py` recognises the loop that `vmap` makes of a `while_loop`.
- `collective.py` reads a collective, and builds it again on another operand.
"""
