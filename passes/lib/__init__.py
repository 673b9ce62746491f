"""The libraries that the passes share. No pass is registered here. Each may import only those that are listed before
it.

    manager/         the registry of passes, their options, and the runner of pipelines
    sharding_rules/  how each op splits into tiles, and which part of its operands a tile needs
    conv/            the planner, which picks a form for each convolution
    cpu/             generated CPU kernels, and the check of whether one pays
    targets/         what each platform runs well, and at what cost
"""
