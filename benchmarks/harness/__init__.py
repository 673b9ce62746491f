"""What the benchmarks share: compiling and timing functions, and running jobs in processes that may crash."""
