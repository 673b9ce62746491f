"""The registry of passes, their options, the syntax of a pipeline, and its runner."""
