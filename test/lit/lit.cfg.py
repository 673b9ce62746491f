# ruff: noqa: F821  (lit defines `config` and `lit_config`)
import atexit
import os
import shutil
import sysconfig
import tempfile

import lit.formats

config.name = "hlopass"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = tempfile.mkdtemp(prefix="hlopass-lit-")
atexit.register(shutil.rmtree, config.test_exec_root)
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), config.environment["PATH"]])
config.environment["JAX_PLATFORMS"] = "cpu"
config.substitutions.append((r"(?<!\S)hlopass-opt(?!\S)", lit_config.params.get("opt", "hlopass-opt")))
