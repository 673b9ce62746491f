"""The passes that act only on CPU. Each file or folder is one pass, named after its flag.

Most of them emit generated kernels, from `passes/lib/cpu/`. They run last in the default pipeline, when sharded ops are
in manual regions and each convolution has its form.
"""
