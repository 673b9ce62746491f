"""The commands that fit the cost models' weights to measured times, and the times themselves in `measurements/`."""
