"""The benchmarks of speed and memory on one CPU. Run them under `taskset -c 0` for the figures of one core."""
