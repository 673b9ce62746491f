"""The CPU as a target of the convolution planner, and the costs that all CPU passes use. In reading order:

target.py              the two `Target`s: portable StableHLO, and with generated kernels
cost.py                the fitted cost model of XLA's own ops, for convolutions
direct_lowering.py     the base lowering that calls a direct convolution kernel
gemm_lowering.py       the base lowering that calls an implicit GEMM kernel
depthwise_lowering.py  the base lowering that calls a depthwise kernel
kernel_choice.py       whether an implicit GEMM or a depthwise kernel beats a direct convolution
kernel_calls.py        building and pricing the call of any of those kernels
winograd.py            the base lowering by Winograd's algorithm, for `fast_math`
rectified.py           guessing whether an input is mostly the zeros of a ReLU
fences.py              keeping XLA from fusing a form's data movement
op_costs.py            measured costs of pools, sums, resizes and matmuls
"""
