"""The fitted weights of the one cost model that all convolution kernels share.

Each family's `estimate.py` counts a kernel's work, and its time on one core is the weighted sum of the counts.
`benchmarks/fit/kernels.py` fits the weights to the times in `benchmarks/fit/measurements/`. CPUs with 512-bit vectors
have weights of their own, since a fit to both kinds of CPU chose schedules that were three times too slow on AVX2.
"""

from hlopass.passes.lib.conv.weights import Weights

NARROW_WEIGHTS = Weights(__package__, "weights-256.json")
WIDE_WEIGHTS = Weights(__package__, "weights-512.json")
# Data of more bytes than these is taken to miss the L1 or the L2 cache.
L1_BYTES = 24 << 10
L2_BYTES = 512 << 10


def weights_for(bits: int) -> Weights:
    """Return the weights for a CPU whose vectors have so many bits."""
    return WIDE_WEIGHTS if bits == 512 else NARROW_WEIGHTS
