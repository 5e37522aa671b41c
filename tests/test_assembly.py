"""What the factory's kernels assemble to. No GPU needed."""

import re

import pytest
from cases import CONFIGURED, DTYPES, FP8, pairwise, params

import tl_ext
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.trial.case import Case

NVIDIA = ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120"]
SPELLINGS = {"fp16": "f16", "int8": "s8"}


def large(target, dtype):
    return Case(4096, 4096, 4096, dtype, target=target)


SAMPLE = [large(*pair) for pair in zip(NVIDIA, ["bf16", "int8", "e4m3", "bf16", "tf32", "fp16"], strict=True)]
SAMPLE += [large("sm_90a", "int8"), large("sm_90a", "e5m2")]
EVERY = [large(t, d) for t in NVIDIA for d in DTYPES if d not in FP8 or "fp8" in TARGETS[t].features]


def built(case):
    kernel = tl_ext.compile(case.program())
    assert kernel.resources.spill_bytes == 0
    assert 0 < kernel.resources.registers <= 255
    assert 0 < kernel.resources.shared_bytes <= TARGETS[case.target].shared_bytes
    assert not re.search(r"\basm\b|tl::gemm", kernel.get_kernel_source())
    return kernel.get_assembly()


@pytest.mark.parametrize("case", params(SAMPLE, EVERY))
def test_default_kernels_hold_their_instructions(case):
    assembly, dtype = built(case), SPELLINGS.get(case.dtype, case.dtype)
    if case.target == "sm_90a":
        wanted = [rf"wgmma\.mma_async\S*\.{dtype}\.{dtype}", r"cp\.async\.bulk\.tensor\S*\.shared::\w+\.global"]
    else:
        wanted = [rf"mma\.sync\S*\.{dtype}\.{dtype}", r"ldmatrix\S*\.x4", r"cp\.async\.cg\.shared\.global.*, 16"]
    if case.dtypes[1].itemsize == 2 and "tma" in TARGETS[case.target].features:
        wanted += [r"stmatrix\S*\.x4", r"cp\.async\.bulk\.tensor\S*\.global\.shared"]
    else:
        wanted += [r"st\.global\.(v4\.\w32|v2\.\w64)"]
    assert [pattern for pattern in wanted if not re.search(pattern, assembly)] == []


OTHERS = pairwise("sm_90a") + pairwise(None) + CONFIGURED


@pytest.mark.parametrize("case", params(OTHERS[::9], OTHERS))
def test_other_flags_and_configurations_build_without_spills(case):
    assert re.search(r"wgmma\.mma_async|mma\.sync", built(case))


def test_a_direct_weight_skips_shared_memory_in_16_byte_loads():
    kernel = tl_ext.compile(Case(256, 256, 512, "int8", b_preshuffle=True, b_g2l_load=True, target="sm_80").program())
    assert "b_tiles" not in kernel.get_kernel_source()
    assert set(re.findall(r"ld\.global\S*?\.(v\d)?\.?[bsu](\d+)", kernel.get_assembly())) == {("v4", "32")}
