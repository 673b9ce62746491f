"""The benchmarks of hlopass. `python -m benchmarks` lists the commands, and docs/benchmarks.md has their figures.

programs/   the layers, networks and loops that are measured, which the tests also use
harness/    compiling, timing, and worker processes
cpu/        speed and memory on one CPU, beside stock JAX, PyTorch and ONNX Runtime
sharding/   sharded programs, beside stock JAX and a hand-written `shard_map`
gpu/        one command that checks and times hlopass on a GPU or a TPU
lowering/   the time and memory of the passes themselves
fit/        fitting the cost models to measured times
"""
