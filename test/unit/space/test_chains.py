"""Chains of ops on a sharded grid give exactly what the unsharded program gives."""

import numpy as np
import pytest
from loop_checks import assert_same
from space_draws import OPS, draw_case

import hlopass

pytestmark = pytest.mark.usefixtures("quick_compiles")


def rewritten(case, *arguments, **options):
    with hlopass.enable(strict=True, **options):
        return case.sharded(*arguments)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 24))])
def test_a_chain(seed):
    case = draw_case(seed)
    print(case.words)
    passes = "default" if seed % 4 == 3 else "space-partition"
    assert_same(rewritten(case, *case.arguments, passes=passes), case.whole(*case.arguments))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 112))
def test_nans_stay_where_they_are(seed):
    # A resize by weights reads only its band. XLA's own maximum across devices, outside a region, may drop a NaN.
    case = draw_case(seed, [name for name in OPS if name not in ("resize", "control", "statistic")], has_gradient=False)
    print(case.words)
    x, weight = case.arguments
    x.flat[np.random.default_rng(seed).integers(x.size, size=3)] = np.nan
    assert_same(rewritten(case, x, weight, passes="space-partition"), case.whole(x, weight))


@pytest.mark.slow
def test_nearly_all_chains_run_in_one_region_and_a_second_run_changes_nothing():
    ended = 0
    for case in map(draw_case, range(200, 216)):
        rows = hlopass.explain(case.sharded, *case.arguments, passes="space-partition").rows
        ended += not all(row.rewritten for row in rows)
        once = hlopass.optimize(
            case.sharded.lower(*case.arguments).compiler_ir(), platform="tpu", passes="space-partition"
        )
        assert str(hlopass.optimize(once, platform="tpu", passes="space-partition")) == str(once), case.words
    assert ended <= 1
