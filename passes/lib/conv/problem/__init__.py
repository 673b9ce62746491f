"""The planner's question, and the work that an answer takes, as frozen values.

task.py       `Problem` (shapes and layouts, with named axes) and `Task` (a problem with its dtypes and options)
sparsity.py   where a constant kernel is zero, which is part of a task
work.py       the items of work that a form reports to a cost model
factors.py    a convolution's dimensions as Shardy factors, for sharding propagation and partitioning
"""
