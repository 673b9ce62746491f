"""Moves: each turns a problem into a simpler one, and some data movement around it."""
