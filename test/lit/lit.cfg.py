# ruff: noqa: F821  (lit defines `config`)
import os
import sysconfig
import tempfile

import lit.formats

config.name = "hlopass"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(tempfile.gettempdir(), f"hlopass-lit-{os.getuid()}")
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), config.environment["PATH"]])
