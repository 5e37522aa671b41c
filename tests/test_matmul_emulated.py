"""The twins of test_matmul_gpu.py's cases, which need no card."""

import pytest
from cases import AMD, CASES, EVERY_FLAG, MFMA, named, pairwise, params

import tl_ext

EMULATED = [case for case in CASES if case.target != "sm_90a"]
SAMPLE = pairwise(None) + pairwise("gfx942") + MFMA + named("gfx942")[::2] + EMULATED[::8]
# Every flag's cases are many, and the other AMD targets take the same paths.
REST = EMULATED + [case for case in EVERY_FLAG if case.target not in [*AMD, "sm_90a"] or case.target == "gfx942"]


@pytest.mark.parametrize("case", params(SAMPLE, REST))
def test_product(case):
    kernel = tl_ext.compile(case.program())
    for whole in (False, True):
        verdict = case.check(kernel.emulate, "cpu", whole=whole)
        assert not verdict.wrong, verdict
