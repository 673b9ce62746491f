"""The benchmarks of sharded programs. They run on several CPU devices of one process, which share its cores."""
