"""The convolution planner, which the convolution passes share.

XLA runs some convolutions well and many slowly. The planner lists equivalent ways to compute an op, called *forms*,
estimates the cost of each on the target platform, and builds the best. A form is a sequence of *transforms*, each of
which turns the convolution into a simpler one, and then a *base lowering*, which computes what is left. Up to the last
step the planner works on frozen values, with no IR, so its answers can be cached.

In reading order, in which each entry imports only those above it:

    problem/     the question (`Task`), and the kinds of work that an answer may do
    forms/       the answers: transforms, base lowerings, and the candidates that are worth costing
    weights.py   the fitted weights of a cost model
    target.py    what the planner may ask of a platform; `passes/lib/targets/` has the answers
    rewrite/     reading an op from its module as a task, and replacing it
    search/      ranking the forms, deciding whether to use the best, and tuning on a device
"""
