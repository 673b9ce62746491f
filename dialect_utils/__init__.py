"""Reading and building StableHLO, with no policy. Only the names in `__all__` are public."""

from hlopass.dialect_utils._loop import Loop
from hlopass.dialect_utils._ops import find_ops, is_opted_out, replace_op
from hlopass.dialect_utils._tensor import Tensor

__all__ = ["Loop", "Tensor", "find_ops", "is_opted_out", "replace_op"]
