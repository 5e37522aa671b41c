"""What the factory's kernels assemble to. No GPU needed."""

import re

import pytest
from cases import AMD, CONFIGURED, GROUPS, NVIDIA, STAGED, dtypes, pairwise, params, persistent

import tl_ext
from tl_ext.bench.case import Case
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.runtime import toolchain

SPELLINGS = {"fp16": "f16", "int8": "s8"}


def large(target, dtype):
    return Case(4096, 4096, 4096, dtype, target=target)


SAMPLE = [large(*pair) for pair in zip(NVIDIA, ["bf16", "int8", "e4m3", "bf16", "bf16", "tf32"], strict=True)]
SAMPLE += [large("sm_90a", "int8"), large("sm_90a", "e5m2"), large("sm_100a", "int8")]
EVERY = [large(t, d) for t in NVIDIA for d in dtypes(t)]


def built(case):
    if case.target in AMD:
        try:
            toolchain.amd_compiler()
        except RuntimeError as error:
            pytest.skip(str(error))
    kernel = tl_ext.compile(case.program())
    assert kernel.resources.spill_bytes == 0
    assert 0 < kernel.resources.registers <= TARGETS[case.target].thread_registers
    shared, target = kernel.resources.shared_bytes, TARGETS[case.target]
    assert shared == 0 if target.is_amd and case.staging == ("direct", "direct") else 0 < shared <= target.shared_bytes
    assert not re.search(r'\basm\b(?! volatile\("" )|tl::gemm', kernel.get_kernel_source())
    return kernel.get_assembly()


@pytest.mark.parametrize("case", params(SAMPLE[:8:2], SAMPLE + EVERY))
def test_default_kernels_hold_their_instructions(case):
    assembly, dtype = built(case), SPELLINGS.get(case.dtype, case.dtype)
    if case.target == "sm_90a":
        wanted = [rf"wgmma\.mma_async\S*\.{dtype}\.{dtype}", r"cp\.async\.bulk\.tensor\S*\.shared::\w+\.global"]
    elif case.target == "sm_100a":
        kind = {"int8": "i8", "tf32": "tf32", "fp16": "f16", "bf16": "f16"}.get(case.dtype, "f8f6f4")
        wanted = [rf"tcgen05\.mma\S*kind::{kind} ", *(rf"tcgen05\.{name}" for name in ("alloc", "commit", "ld"))]
        wanted += [r"bar\.sync[^$]*(\$[^$]*){0,3}tcgen05\.dealloc"]
    else:
        wanted = [rf"mma\.sync\S*\.{dtype}\.{dtype}", r"ldmatrix\S*\.x4", r"cp\.async\.cg\.shared\.global.*, 16"]
    if case.dtypes[1].itemsize == 2 and "tma" in TARGETS[case.target].features:
        wanted += [r"cp\.async\.bulk\.tensor\S*\.global\.shared"] + [r"stmatrix\S*\.x4"] * (case.target != "sm_100a")
    else:
        wanted += [r"st\.global\.(v4\.\w32|v2\.\w64)"]
    assert [pattern for pattern in wanted if not re.search(pattern, assembly)] == []


AMD_SAMPLE = [large(*pair) for pair in zip(AMD, ["bf16", "int8", "fp16", "fp16", "e4m3"], strict=True)]


@pytest.mark.parametrize("case", params(AMD_SAMPLE[::2], AMD_SAMPLE + [large(t, d) for t in AMD for d in dtypes(t)]))
def test_amds_kernels_load_the_next_tile_while_they_multiply_in_16_byte_accesses(case):
    instructions = re.findall(r"^\s(global_load\w+|ds_\w+|v_mfma|v_wmma)", built(case), re.MULTILINE)
    assert all(name.endswith(("b128", "dwordx4")) for name in instructions if not name.startswith("v_"))
    kinds = {"global_load": "L", "ds_write": "W", "ds_store": "W", "v_": "M"}
    order = "".join(letter for name in instructions for start, letter in kinds.items() if name.startswith(start))
    assert re.fullmatch(r"L+W+(L+M+W+)+", order), order


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1201"])
@pytest.mark.exhaustive
def test_no_matrix_instruction_moves_into_the_masked_stores(target):
    """There it would run with some lanes switched off, which the emulator cannot see in the source."""
    assembly = built(Case(129, 257, 256, "fp16", target=target))
    after_the_loop = re.split(r"ds_write|ds_store", assembly)[-1]
    assert "saveexec" in after_the_loop
    assert not re.search("v_wmma|v_mfma", after_the_loop.split("saveexec", 1)[1])


OTHERS = [case for target in GROUPS for case in pairwise(target)] + CONFIGURED


@pytest.mark.parametrize("case", params(OTHERS[::96], OTHERS + STAGED))
def test_other_flags_and_configurations_build_without_spills(case):
    assert re.search(r"wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma|v_wmma", built(case))


def test_blackwell_without_tma_has_none():
    assembly = built(persistent("bf16", (128, 256, 64), target="sm_100a", tile=(128, 256, 64), tma=False))
    assert "tcgen05.mma" in assembly
    assert "cp.async.bulk" not in assembly


def test_a_direct_weight_skips_shared_memory_in_16_byte_loads():
    kernel = tl_ext.compile(Case(256, 256, 512, "int8", b_preshuffle=True, b_g2l_load=True, target="sm_80").program())
    assert "b_tiles" not in kernel.get_kernel_source()
    assert set(re.findall(r"ld\.global\S*?\.(v\d)?\.?[bsu](\d+)", kernel.get_assembly())) == {("v4", "32")}
