"""The tiled schedule on mma.sync: its widths, its machine code, and the choices that follow from a GPU's figures."""

import re
from dataclasses import replace
from itertools import product

import pytest
import torch
from cases import moving_bases, one_in, sampled, skip_unless_runs, slowdowns, with_gpu_marks
from experts import checked_moe, experts, routing, tokens_for
from schemes import activations, assert_linear, weight

import tl_ext
from tl_ext.bench.case import Case
from tl_ext.gemm import GemmConfig, GemmDesc, Shape, gemm_kernel
from tl_ext.gemm.heuristics import candidates, fastest
from tl_ext.gemm.heuristics.demand import demand_of
from tl_ext.gemm.heuristics.registers import blocks_per_sm, spills
from tl_ext.intrinsics.isa import BF16, FP32, TARGETS
from tl_ext.ops.layer import desc_of
from tl_ext.ops.linear import forget_choices
from tl_ext.ops.tensors import output_dtype
from tl_ext.runtime import context_of
from tl_ext.runtime.build import Build
from tl_ext.runtime.context import OLDER_TARGET
from tl_ext.weights.header import parse


def tiled(tile, warps, stages=3, splits=1):
    return GemmConfig("tiled", tile, warps, stages, splits)


CUT = [
    ("sm_80", "bf16", tiled((112, 64, 32), (2, 2))),
    ("sm_80", "gated int4", tiled((40, 64, 64), (1, 2), 2)),
    ("sm_80", "bf16", tiled((128, 64, 64), (2, 2), 4, 3)),
    ("sm_80", "gated fp16", tiled((144, 64, 32), (3, 1))),
    ("sm_80", "int8", tiled((64, 48, 64), (1, 3))),
    ("sm_80", "int4 zeros 32", tiled((96, 64, 128), (2, 2), 2)),
    ("sm_80", "nvfp4", tiled((160, 32, 64), (1, 2))),
    ("sm_89", "block", tiled((96, 160, 128), (2, 2))),
    ("sm_120", "bf16", tiled((112, 64, 32), (2, 2))),
    ("sm_120", "w8 int8", tiled((72, 128, 64), (1, 4), 2)),
]


def packed(kind, n, k):
    return weight(kind.removeprefix("gated "), n, k, gated="gated" in kind)


def described(target, kind, grouping=None):
    with tl_ext.emulation(target):
        w = packed(kind, 16, 128)
    return desc_of(parse(w._header), context_of(w.device, target), w.dtype, output_dtype(w.dtype, None), None, grouping)


def assert_right_at_each_width(force_linear, kind, config):
    """Alone, below the narrowest, and beside the next wider one."""
    height, n, k = config.tile
    w = packed(kind, 2 * n + 16, 5 * k + 8)
    unit, activation = 8 * config.warps[0], "silu" if w.gated else None
    force_linear(config)
    for m in [1, *range(height, max(0, height - 8 * unit), -unit), *range(2 * height - 3, height, -3 * unit)]:
        x, bias = activations(w, m), torch.randn(w.shape[0], dtype=w.dtype)
        out = torch.full((m, w.shape[0] // (1 + w.gated)), torch.nan, dtype=w.dtype)
        assert_linear(tl_ext.linear(x, w, bias, activation=activation, out=out), x, w, bias, activation)


@pytest.mark.parametrize(("target", "kind", "config"), sampled(CUT, CUT[:2]), ids=str)
def test_each_width_emulated(target, kind, config, force_linear):
    with tl_ext.emulation(target):
        assert len(gemm_kernel(described(target, kind), config).widths) > 2
        assert_right_at_each_width(force_linear, kind, config)


@pytest.fixture
def older(monkeypatch):
    """Makes the torch calls build for a target that is older than the GPU."""

    def use(target):
        skip_unless_runs(target)
        monkeypatch.setenv(OLDER_TARGET, target)
        forget()

    def forget():
        context_of.cache_clear()
        forget_choices()

    with torch.device("cuda"):
        yield use
    forget()


@pytest.mark.parametrize(("target", "kind", "config"), with_gpu_marks(one_in(2, CUT)), ids=str)
def test_each_width_on_a_gpu(target, kind, config, older, force_linear):
    older(target)
    assert_right_at_each_width(force_linear, kind, config)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", one_in(3, ["int4", "bf16", "mxfp4"]))
def test_experts_on_a_gpu(kind, older):
    older("sm_80")
    (gate_up, down), (ids, weights) = experts(kind, 5, 520, 392), routing(301, 2, 5)
    checked_moe(tokens_for(gate_up, 301), gate_up, down, ids, weights)


LARGE = tiled((128, 256, 64), (2, 4))


@pytest.mark.parametrize("config", one_in(2, [LARGE, replace(LARGE, splits=2)]), ids=str)
def test_every_store_is_a_whole_vector(config):
    ptx = Build(gemm_kernel(described("sm_80", "bf16"), config), TARGETS["sm_80"]).assembly.text.split(".entry")[1]
    assert set(re.findall(r"st\.global\S*?\.(v\d\.)?[bsuf](\d+)", ptx)) == {("v4.", "32")}


@pytest.mark.parametrize(
    "case",
    one_in(
        4,
        [
            Case(208, 336, 720, "tf32", "fp16", b_preshuffle=True, target="sm_80"),
            *(Case(208, 336, 720, "bf16", target="sm_80", config=tl_ext.Config(stages=count)) for count in (3, 4, 5)),
        ],
    ),
)
def test_no_register_that_holds_shared_memorys_address_changes(case):
    ptx = tl_ext.compile(case.program()).get_assembly()
    assert re.search(r"mov\.u32\s+%r\d+, buf_dyn_shmem;", ptx)
    assert moving_bases(ptx) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "kind", "grouping"),
    [
        *product(["sm_80"], ["bf16", "gated bf16", "int8", "int4", "int4 zeros 32", "nvfp4", "w8 block"], [None]),
        ("sm_80", "mxfp4", None),
        *product(["sm_80"], ["gated bf16", "gated int4"], ["gathered"]),
        *product(["sm_120"], ["bf16", "mxfp4", "int8", "int4 zeros 32", "w8 block"], [None]),
        *product(["sm_103a"], ["int8", "w8 int8 zeros 32"], [None]),
    ],
)
def test_no_large_candidate_spills_or_takes_more_shared_memory_than_it_says(target, kind, grouping):
    desc = described(target, kind, grouping)
    kernels = [gemm_kernel(desc, each) for each in candidates(desc) if each.schedule == "tiled" and each.splits == 1]
    least = min(128, max(each.emitter.partition.registers for each in kernels))
    large = [each for each in kernels if each.emitter.partition.registers >= least and not spills(each)]
    assert large
    for build in (Build(kernel, desc.target) for kernel in large):
        assert slowdowns(build) == moving_bases(build.assembly.text) == [], build.source.config
        assert build.assembly.resources.shared_bytes <= build.source.shared_bytes


A100 = GemmDesc(TARGETS["sm_80"], BF16, BF16, FP32, b_preshuffle=True)


def on(**figures):
    return replace(A100, target=replace(A100.target, **figures))


def chosen(desc, *shape):
    return fastest(desc, candidates(desc), Shape(*shape))


@pytest.mark.parametrize("processors", [48, 84, 108, 128])
@pytest.mark.parametrize("m", [1100, 1700, 2500])
def test_the_last_wave_is_not_mostly_empty(processors, m):
    config = chosen(on(processors=processors), m, 4096, 4096)
    rows, cols, _ = config.tile_counts(Shape(m, 4096, 4096))
    assert -rows * cols * config.splits % processors < processors / 2


def test_k_is_split_only_where_there_are_sms_to_spare():
    assert [chosen(on(processors=count), 128, 2048, 16384).splits > 1 for count in (16, 108)] == [False, True]


def test_blocks_share_an_sm_as_its_shared_memory_allows():
    config = tiled((128, 128, 32), (2, 2), 4)
    assert [blocks_per_sm(gemm_kernel(on(sm_shared_bytes=kb * 1024), config)) for kb in (100, 164)] == [1, 2]


def test_a_small_l2_reads_the_weight_again():
    def memory(megabytes):
        desc = on(l2_bytes=megabytes * 2**20, bandwidth=1)  # So slow that the last wave can use all of it.
        return demand_of(gemm_kernel(desc, LARGE), LARGE, Shape(4096, 4096, 4096)).memory

    assert memory(6) > 2 * memory(72) == 2 * memory(96)
