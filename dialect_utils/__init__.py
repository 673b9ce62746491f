"""Reading and building StableHLO, with no policy. Only the names in `__all__` are public."""

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout, build_convolution, read_convolution
from hlopass.dialect_utils.ir.constants import constant_of
from hlopass.dialect_utils.ir.ops import find_ops, is_opted_out, replace_op
from hlopass.dialect_utils.ir.patterns import apply_patterns
from hlopass.dialect_utils.loops.loop import Loop
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.sharding.tiles import ShardingError
from hlopass.dialect_utils.sharding.value import Sharding
from hlopass.dialect_utils.tensor.tensor import Tensor

__all__ = [
    "Convolution",
    "Layout",
    "Loop",
    "ModuleShardings",
    "Sharding",
    "ShardingError",
    "Tensor",
    "Window",
    "apply_patterns",
    "build_convolution",
    "constant_of",
    "find_ops",
    "is_opted_out",
    "read_convolution",
    "replace_op",
]
