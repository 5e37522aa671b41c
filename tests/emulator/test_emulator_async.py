"""Faults in the use of barriers, TMA, wgmma and tcgen05 fail under emulation."""

import pytest
import torch
from cases import one_in, persistent
from faults import edited

import tl_ext
from tl_ext import Config

WRONG = None
"""The result is wrong. Otherwise the emulator raises, with a message that matches."""

ON_BOTH = {
    "consumer's phase": (r"(tiles_full\[tiles_stage\]\.wait\(tiles_phase)", r"\1 ^ 1", WRONG),
    "producer's phase": (r"\(tiles_phase \^ 1\)\);", "tiles_phase);", r"deadlock[\s\S]*mbarrier tiles_empty\[0\]"),
    "no wait for a tile": (r"tiles_full\[tiles_stage\]\.wait.*", "", WRONG),
    "too many bytes": (r"arrive_and_expect_tx\(", "arrive_and_expect_tx(16 + ", r"tiles_full\[0\] .* and 16 bytes"),
    "no init": (r"tiles_empty\[1\]\.init.*", "", r"mbarrier tiles_empty\[1\] before its init"),
    "store's wait": (r"tl::tma_store_wait<1, true>\(\);", "", WRONG),
    "last store's wait": (r"tl::tma_store_wait<0, true>\(\);", "", "without waiting for its TMA store"),
    "box past its buffer": (
        r"(tma_load\(A_desc.*a_tiles\)\[)",
        r"\1 64 + ",
        "out of bounds: it loads by TMA .* of a_tiles",
    ),
}
ON_HOPPER = {
    "wgmma's wait": (r"tl::warpgroup_wait<0>\(\);", "", "ends without waiting for its wgmma"),
    "three warps' wgmma": (r"(tl::wgmma_ss<)", r"if (threadIdx.x % 128 < 96) \1", "the rest of its warpgroup"),
    "wait in the loop": (r"tl::warpgroup_wait<1>\(\);", "", WRONG),
    "early release": (r"(tl::warpgroup_wait<1>\(\);)([\s\S]*?arrive\(\);\s*\}\s*\})", r"\2 \1", WRONG),
    "descriptor's swizzle": (r"initialize_wgmma_descriptor<1,", "initialize_wgmma_descriptor<2,", WRONG),
    "descriptor's stride": (r"<1, 1, 64>\(b_", "<1, 1, 32>(b_", WRONG),
    "descriptor past the memory": (r"<1, 1, 64>\(b_", "<1, 1, 1024>(b_", "a descriptor reaches byte"),
}
ON_BLACKWELL = {
    "early release": (
        r"tl::tcgen05_mma_arrive\(\(&\((tiles_empty.*\])\)\)\);",
        r"if (threadIdx.x % 32 == 0) \1.arrive();",
        WRONG,
    ),
    "no wait for the sums": (r"accs_full\[accs_stage\]\.wait.*", "", WRONG),
    "no wait for the store": (r"accs_empty\[accs_stage\]\.wait.*", "", "without a wait for the tcgen05.mma"),
    "descriptor's swizzle": (r", 0, 0, 2\);", ", 0, 0, 4);", WRONG),
    "another warp's lanes": (r"(tcgen05_ld\S+ false>\()", r"\1(32 << 16) + ", "reaches only lanes 0 to 31"),
    "too few columns": (r"(tmem_allocate.*), 512", r"\1, 256", "columns 256 to 511 of TMEM, which are not allocated"),
    "not freed": (r"tl::tmem_deallocate.*", "", "without freeing its 512 columns"),
    "freed early": (
        r"(if \(256 <= \(\(int\)threadIdx.x\)\))",
        r"if (threadIdx.x < 32) tl::tmem_deallocate(acc, 512); __syncthreads(); \1",
        "not allocated",
    ),
}
FAULTS = {"sm_90a": ON_BOTH | ON_HOPPER, "sm_100a": ON_BLACKWELL | ON_BOTH}


@pytest.mark.parametrize(
    ("target", "name"),
    one_in(4, [(target, name) for target, faults in FAULTS.items() for name in faults]),
)
def test_a_fault_fails(target, name):
    pattern, replacement, message = FAULTS[target][name]
    case = persistent("bf16", (384, 256, 384), target=target, tile=(128, 256, 64), blocks=1, stages=3)
    kernel = edited(case.program(), pattern, replacement)
    if message is WRONG:
        try:
            assert case.check(kernel.emulate, "cpu").wrong
        except RuntimeError as error:  # A barrier that is out of step may also end in one of these.
            assert "deadlock" in str(error) or "without a wait" in str(error), error
    else:
        with pytest.raises(RuntimeError, match=message):
            case.check(kernel.emulate, "cpu")


@pytest.mark.exhaustive
def test_hoppers_fp8_sums_fall_behind_unless_promoted():
    """As on the GPU: all-positive products never cancel, so the 14-bit accumulator's losses add up."""
    a, b = (torch.rand(64, 8192).to(torch.float8_e4m3fn) for _ in range(2))
    expected = a.double() @ b.double().T

    def error(config):
        program = tl_ext.tl_matmul(64, 64, 8192, "e4m3", "fp32", "fp32", target="sm_90a", config=config)
        tl_ext.compile(program).emulate(a, b, c := torch.full((64, 64), torch.nan))
        return ((c - expected).abs() / expected).max()

    assert error(None) < 8192 * 2**-24 < error(Config(fast_accum=True))
