"""The parts of conv-partition-parallel-dims: planning on values, then building the winner."""
