"""What the factory's kernels assemble to. No GPU needed."""

import re
from dataclasses import replace
from itertools import product

import pytest
import tilelang.language as T
import torch
from cases import (
    AMD,
    CONFIGURED,
    GROUPS,
    NVIDIA,
    STAGED,
    dtypes,
    moving_bases,
    one_in,
    pairwise,
    params,
    persistent,
    sampled,
    slowdowns,
)
from schemes import KINDS, PLAIN, weight

import tl_ext
from tl_ext.bench.case import Case
from tl_ext.diagnostics.mainloop import AMDGCN, Mainloop
from tl_ext.gemm import GemmConfig, gemm_kernel
from tl_ext.gemm.heuristics import candidates
from tl_ext.intrinsics import WarpgroupEmitter
from tl_ext.intrinsics.isa import as_dtype
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.ops.experts import GroupedGemm
from tl_ext.ops.layer import desc_of
from tl_ext.ops.tensors import output_dtype
from tl_ext.runtime import context_of, toolchain
from tl_ext.runtime.build import Build
from tl_ext.weights.header import parse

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
    assert slowdowns(kernel._build) == moving_bases(kernel.get_assembly()) == []  # noqa: SLF001
    assert 0 < kernel.resources.registers <= TARGETS[case.target].thread_registers
    shared, target = kernel.resources.shared_bytes, TARGETS[case.target]
    assert shared == 0 if target.is_amd and case.staging == ("direct", "direct") else 0 < shared <= target.shared_bytes
    beside_header = re.sub(r"(?s)#ifndef (TL_EXT_\w+_H).*?#endif  // \1", "", kernel.get_kernel_source())
    assert not re.search(r'\basm\b(?! volatile\("" )|tl::gemm', beside_header)
    return kernel.get_assembly()


@pytest.mark.parametrize("case", params(SAMPLE[:8:2], SAMPLE + EVERY))
def test_default_kernels_hold_their_instructions(case):
    assembly, dtype = built(case), SPELLINGS.get(case.dtype, case.dtype)
    if case.target == "sm_90a":
        wanted = [rf"wgmma\.mma_async\S*\.{dtype}\.{dtype}", r"cp\.async\.bulk\.tensor\S*\.shared::\w+\.global"]
    elif case.target == "sm_100a":
        kind = {"int8": "i8", "tf32": "tf32", "fp16": "f16", "bf16": "f16"}.get(case.dtype, "f8f6f4")
        wanted = [
            rf"tcgen05\.mma\S*kind::{kind} ",
            *(rf"tcgen05\.{name}" for name in ("alloc", "relinquish", "commit", "ld")),
        ]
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
def test_amds_kernels_load_a_later_tile_while_they_multiply_in_16_byte_accesses(case):
    assembly = built(case)
    assert all(re.search("(b128|dwordx4)$", name) for name in re.findall(r"(?m)^\s(buffer_load\w+|ds_\w+)", assembly))
    waits = Mainloop.of(assembly, AMDGCN).waits
    assert waits and all(wait.distance and not wait.is_in_same_pass for wait in waits)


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


def hopper_desc(kind):
    with tl_ext.emulation("sm_90a"):
        w = weight(kind.removeprefix("gated "), 16, 128, gated="gated" in kind)
    context = context_of(w.device, "sm_90a")
    return desc_of(parse(w._header), context, w.dtype, output_dtype(w.dtype, None), None)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "kind", [*PLAIN, *(kind for kind in KINDS if "static" not in kind), "gated bf16", "gated nvfp4"]
)
def test_no_candidate_on_hopper_is_serialised_or_spills(kind):
    desc = hopper_desc(kind)
    configs = dict.fromkeys(gemm_kernel(desc, config).config for config in candidates(desc))
    builds = {str(config): Build(gemm_kernel(desc, config), desc.target) for config in configs}
    found = {config: slowdowns(build) + moving_bases(build.assembly.text) for config, build in builds.items()}
    assert {config: each for config, each in found.items() if each} == {}


@pytest.mark.parametrize(("kind", "tile"), one_in(2, [("int4", (32, 128, 256)), ("block", (32, 128, 128))]))
def test_nor_is_one_that_decodes_or_promotes_at_several_widths(kind, tile):
    desc = hopper_desc(kind)
    assert slowdowns(Build(gemm_kernel(desc, GemmConfig("persistent", tile, (1, 8), 3)), desc.target)) == []


@pytest.mark.parametrize(
    ("kind", "tile", "warps"),
    one_in(3, [("bf16", (16, 64, 128), (1, 4)), ("block", (128, 96, 128), (8, 1)), ("int4", (32, 128, 256), (1, 8))]),
)
def test_descriptors_stay_in_uniform_registers(kind, tile, warps):
    """Or each wgmma waits for moves from the lanes' registers."""
    desc = hopper_desc(kind)
    code = Build(gemm_kernel(desc, GemmConfig("persistent", tile, warps, 3)), desc.target).assembly.sass()
    batches = re.findall(r"(?s)WARPGROUP\.ARRIVE.*?GMMA[^\n]*gsb0", code)
    assert batches
    assert not any("R2UR" in batch for batch in batches)


def loops_over_k(code):
    """The innermost loop around each wgmma."""
    jumps = re.finditer(r"BRA.*`\((\.L_\w+)\)", code)
    loops = [range(code.index(f"{jump[1]}:"), jump.end()) for jump in jumps]
    found = {min((each for each in loops if at.start() in each), key=len) for at in re.finditer("GMMA", code)}
    return [code[loop.start : loop.stop] for loop in found]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "out", "config"),
    [
        ("fp8", "fp16", GemmConfig("persistent", (128, 256, 128), (8, 1), 4)),
        ("int8", "bf16", GemmConfig("persistent", (128, 256, 128), (8, 1), 4)),
        ("int4", "fp32", GemmConfig("persistent", (32, 128, 256), (1, 8), 3)),
    ],
    ids=str,
)
def test_those_that_spill_for_an_odd_n_do_so_outside_the_loop_over_k(kind, out, config):
    desc = replace(hopper_desc(kind), out=as_dtype(out), c_is_aligned=False)
    build = Build(gemm_kernel(desc, config), desc.target)
    loops = loops_over_k(build.assembly.sass())
    assert loops and not any(re.search(r"\b(STL|LDL)", loop) for loop in loops)
    assert all(each.startswith("spills") for each in slowdowns(build))


@pytest.mark.exhaustive
@pytest.mark.parametrize("grouping", ["gathered", "contiguous"])
@pytest.mark.parametrize(
    ("target", "kind"),
    [
        *product(["sm_90a"], ["bf16", "int4", "mxfp4", "block"]),
        ("sm_80", "int4"),
        ("sm_100a", "bf16"),
        ("gfx942", "mxfp4"),
    ],
)
def test_a_layer_of_experts_spills_little_and_only_outside_the_loop_over_k(target, kind, grouping):
    with tl_ext.emulation(target):
        header, place = (
            parse(weight(kind, 16, 8, grouping == "gathered")._header),
            context_of(torch.device("cpu"), target),
        )
    header = replace(header, n=2048, k=2048, experts=64)
    layer = GroupedGemm(place, header, (torch.bfloat16,) * 2, None, grouping, 1, is_invariant=False).layer
    for build in (Build(gemm_kernel(layer.desc, config), place.target) for config in layer.configs):
        if found := slowdowns(build):
            assert target == "sm_90a" and build.assembly.resources.spill_bytes <= 64, (build.source.config, found)
            assert all(each.startswith("spills") for each in found)
            assert not any(re.search(r"\b(STL|LDL)", loop) for loop in loops_over_k(build.assembly.sass()))


@pytest.mark.parametrize(
    ("pending", "message"),
    sampled(MESSAGES := [(1, "instructions are serialized"), (0, "wait is injected")], MESSAGES[:1]),
)
def test_slowdowns_are_seen(pending, message):
    emitter = WarpgroupEmitter("float16", "float32", tile=(64, 8, 32), warps=(4, 1), target="sm_90a")

    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), Index: T.Tensor((2,), "int32"), C: T.Tensor((64, 8), "float32")):
        with T.Kernel(1, threads=128):
            tile, table = T.alloc_shared((64, 32), "float16"), T.alloc_local((64,), "float32")
            acc = emitter.alloc_acc()
            T.copy(A, tile)
            T.clear(acc)
            for i in T.serial(Index[0]):
                emitter.mma(tile, tile[:8, :], acc)
                if pending:
                    emitter.wait(acc, pending)
                table[i] = acc[emitter.partition.element(T.get_thread_binding(), 0)]  # Too early.
                emitter.mma(tile, tile[:8, :], acc)
                emitter.wait(acc)
            emitter.stmatrix(acc, C, epilogue=lambda value: value + table[Index[1]])

    serialised, spill = slowdowns(Build(main, TARGETS["sm_90a"]))
    assert message in serialised
    assert spill.startswith("spills")


def test_blackwell_without_tma_has_none():
    assembly = built(persistent("bf16", (128, 256, 64), target="sm_100a", tile=(128, 256, 64), tma=False))
    assert "tcgen05.mma" in assembly
    assert "cp.async.bulk" not in assembly


def test_a_direct_weight_skips_shared_memory_in_16_byte_loads():
    kernel = tl_ext.compile(Case(256, 256, 512, "int8", b_preshuffle=True, b_g2l_load=True, target="sm_80").program())
    assert "b_tiles" not in kernel.get_kernel_source()
    assert set(re.findall(r"ld\.global\S*?\.(v\d)?\.?[bsu](\d+)", kernel.get_assembly())) == {("v4", "32")}
