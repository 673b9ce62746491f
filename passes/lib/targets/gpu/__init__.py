"""The targets for XLA:GPU, which hands convolutions to a library: cuDNN on CUDA.

cudnn_routines.py   predicts which of cuDNN's routines XLA gives an op
neighbours.py       finds the ops around a convolution that change that choice
measured_gains.py   the kinds of op for which a form was measured to be faster
cost.py             the cost model, whose weights are in `weights.json`
target.py           `Gpu` and `Cuda`, which answer the planner
"""
