"""Endings: the ops that compute what the moves have left."""
