"""`native-opt FILE PIPELINE [fast_math]`: runs passes with generated kernels, which hlopass-opt never gives.

It prints the remarks, and then the module without the kernels' descriptions, which depend on the CPU.
"""

import sys
from pathlib import Path

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

from hlopass.dialect_utils import find_ops
from hlopass.passes.manager.options import Options
from hlopass.passes.manager.run import Destiny, Run
from hlopass.passes.manager.runner import Pipeline

module = ir.Module.parse(Path(sys.argv[1]).read_text("utf-8"), make_ir_context())
run = Run("cpu", Options(passes=sys.argv[2], fast_math="fast_math" in sys.argv), _destiny=Destiny(is_native=True))
Pipeline.of(run.options).run(module, run)
for remark in run.remarks:
    print(f"// {remark.pass_name}: {remark.message}")
for op in find_ops(module, stablehlo.CustomCallOp):
    for name in ("backend_config", "api_version", "operand_layouts", "result_layouts"):
        del op.attributes[name]
print(module)
