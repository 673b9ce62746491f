"""A convolution as a value, and the op that it is read from and built into."""
