"""Reading a convolution from its module, and replacing it."""
