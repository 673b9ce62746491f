"""The layers, networks and loops that the benchmarks measure, in JAX and in PyTorch. The tests use them too."""
