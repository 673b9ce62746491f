"""Reading and building StableHLO, with no policy. Only the names in `__all__` are public."""

from hlopass.dialect_utils._loop import Loop
from hlopass.dialect_utils._module_shardings import ModuleShardings
from hlopass.dialect_utils._ops import find_ops, is_opted_out, replace_op
from hlopass.dialect_utils._sharding import Sharding
from hlopass.dialect_utils._tensor import Tensor
from hlopass.dialect_utils._tiles import ShardingError

__all__ = ["Loop", "ModuleShardings", "Sharding", "ShardingError", "Tensor", "find_ops", "is_opted_out", "replace_op"]
