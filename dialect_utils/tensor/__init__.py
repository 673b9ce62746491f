"""Building tensors: by position, by named axis, unfolded, and in loops and branches."""
