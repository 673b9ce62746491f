"""The benchmarks of the passes themselves: how much time and memory they add to lowering."""
