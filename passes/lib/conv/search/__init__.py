"""Ranking a task's forms, and deciding between the best and the op as it is."""
