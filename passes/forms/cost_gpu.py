def counts(stages, number):
    from hlopass.passes.forms import cost_cpu

    return cost_cpu.counts(stages, number, False)


def has_measured_gain(task):
    return True
