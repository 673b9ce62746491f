"""What the convolution passes share. Each folder imports only those listed before it.

problem     what is asked, and the work that an answer takes, as values
forms       equivalent ways to compute it: moves, then an ending
target      what the planner may ask of a platform, whose answers are in `passes/lib/targets/`
rewrite     reading an op from its module, and replacing it
search      ranking the forms, and deciding
partition   giving each device its own shard to convolve
"""
