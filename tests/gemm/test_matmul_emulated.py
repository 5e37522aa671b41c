"""The twins of test_matmul_gpu.py's cases, which need no GPU."""

import pytest
from cases import CASES, CONFIGURED, EVERY_FLAG, MFMA, STAGED_SAMPLE, pairwise, params

import tl_ext

# The first two have the same rows, so together they hold every pair, and each meets every value.
SAMPLE = pairwise("sm_90a")[::2] + pairwise("gfx942")[1::2] + pairwise("sm_100a")[::5]
PERSISTENT = [case for case in CONFIGURED if case.config.schedule == "persistent"]
SAMPLE += MFMA[::3] + STAGED_SAMPLE[::2] + PERSISTENT[::4] + CASES[::90]
# Of all the flags' combinations, each target takes a different fifth.
REST = CASES + pairwise("sm_100a") + MFMA + STAGED_SAMPLE + PERSISTENT + EVERY_FLAG[::5]


@pytest.mark.parametrize("case", params(SAMPLE, REST))
def test_product(case):
    kernel = tl_ext.compile(case.program())
    for whole in (False, True):
        verdict = case.check(kernel.emulate, "cpu", whole=whole)
        assert not verdict.wrong, verdict
