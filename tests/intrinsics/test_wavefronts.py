"""The wavefronts that check predicts. test_profiler_cuda.py holds Nsight Compute to the same table."""

from itertools import product

import pytest
from bank_patterns import PATTERNS, arguments, overhead, program
from cases import sampled
from swizzled_kernels import BY_NAME, before_and_after

import tl_ext
from tl_ext.diagnostics.check import Checker
from tl_ext.intrinsics.isa.targets import TARGETS

KERNELS = list(dict.fromkeys(pattern[:2] for pattern in PATTERNS.values()))


@pytest.mark.parametrize("name", PATTERNS)
def test_the_banks_model(name):
    access, size, place, expected = PATTERNS[name]
    addresses = {lane: place(lane) * size for lane in range(32) if place(lane) >= 0}
    assert TARGETS["sm_90a"].banks.wavefronts(addresses, size, access == "write", access == "ldmatrix")[0] == expected


@pytest.mark.parametrize(("access", "size"), sampled(KERNELS, [("read", 8), ("ldmatrix", 16)]))
def test_check_counts_them_in_a_kernel(access, size):
    checker = Checker(program(access, size), "sm_80")
    for name, (*kind, place, expected) in PATTERNS.items():
        if kind == [access, size]:
            assert checker(arguments(size, place)).wavefronts == overhead(access) + expected, name


def test_amd_groups_a_wide_reads_lanes_in_its_own_way():
    """Lanes 0-3 go with 20-23, and gfx950 has twice the banks."""
    addresses = {lane: 128 * (lane >= 16) + 16 * (lane % 4) for lane in (0, 1, 2, 3, 20, 21, 22, 23)}
    counts = {
        name: TARGETS[name].banks.wavefronts(addresses, 16, False, False) for name in ("gfx942", "gfx950", "sm_80")
    }
    assert counts == {"gfx942": (2, 1), "gfx950": (1, 1), "sm_80": (2, 2)}


SWIZZLED = list(product(BY_NAME, ["sm_80", "gfx942"]))


@pytest.mark.parametrize(("name", "target"), sampled(SWIZZLED, SWIZZLED[:1]))
def test_check_finds_conflicts_before_auto_swizzle_and_none_after(name, target):
    before, after = (tl_ext.check(program, target) for program in before_and_after(name, target))
    assert {finding.kind for finding in before.findings} == {"bank_conflict"}
    assert after.findings == []
