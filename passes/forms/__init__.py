"""Forms of a convolution: moves and endings, their costs, and the planner that chooses."""

from hlopass.passes.forms.choice import would_rewrite

__all__ = ["would_rewrite"]
