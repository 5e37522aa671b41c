"""What `check` and the compilers make of the kernels for experts."""

# ruff: noqa: SLF001

from functools import cache
from itertools import product

import pytest
import torch
from calls import BF16, random
from cases import sampled, slowdowns
from experts import WIDE, biases_for, experts, routing, stacked, tokens_for

import tl_ext
from tl_ext.diagnostics.check import Checker
from tl_ext.diagnostics.wording import Wording
from tl_ext.gemm import gemm_kernel
from tl_ext.gemm.heuristics import candidates
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.kernels.routing import OffsetsKernel, SortKernel
from tl_ext.ops.experts import GroupedGemm
from tl_ext.ops.moe import combine_kernel
from tl_ext.ops.prologue import prologue_kernel
from tl_ext.runtime import context, context_of
from tl_ext.runtime.build import Build
from tl_ext.runtime.emulated import Emulation
from tl_ext.weights.header import parse


@pytest.fixture
def faults(monkeypatch):
    """Every emulated launch goes through `check` first, which adds its name and its faults to this."""
    found, run, kernels = [], Emulation.run, {}
    checker = cache(lambda kernel: Checker(kernel.trace(), kernel.target.name))
    emulate = context._emulate

    def remember(kernel, build, *arguments):
        kernels[build.emulation] = kernel
        emulate(kernel, build, *arguments)

    def check_and_run(emulation, tensors, values, least_work):
        kernel = kernels[emulation]
        trace = checker(kernel)._built().check(tensors, values, new=kernel.outputs)
        findings = map(Wording(checker(kernel)._lines, tensors).event, trace.events)
        found.append((kernel.name, [str(each) for each in findings if each.is_fault]))
        return run(emulation, tensors, values, least_work)

    monkeypatch.setattr(context, "_emulate", remember)
    monkeypatch.setattr(Emulation, "run", check_and_run)
    forget_launchers()
    yield found
    forget_launchers()


def forget_launchers():
    for each in context.launcher, tl_ext.ops.moe.plan_for, tl_ext.ops.grouped.gemm_for:
        each.cache_clear()


CHECKED = list(product(["sm_80", "sm_90a", "gfx942"], ["bf16", "mxfp4", "static int8", "int4 act-order"], [1, 12, 150]))
CHECKED += [("sm_90a", "block", 12), ("sm_90a", "block", 150), ("gfx942", "block", 150), ("sm_100a", "bf16", 150)]


@pytest.mark.parametrize(
    ("target", "kind", "tokens"), sampled(CHECKED, [("sm_90a", "bf16", 150), ("gfx942", "block", 150)])
)
def test_check_finds_no_fault_in_moe(target, kind, tokens, faults, monkeypatch):
    """With other ranks' experts and a stray id. N is whole tiles, as Hopper's last would write some sums again."""
    monkeypatch.setattr("tl_ext.ops.moe._refuse_strays", lambda ids, experts: None)
    with tl_ext.emulation(target):
        (gate_up, down), (ids, weights) = experts(kind, hidden=64, inner=32), routing(tokens, 3)
        ids[::2, 0], ids[1::4, 1], ids[-1, 2] = -1, gate_up.shape[0], 2**40
        tl_ext.moe(tokens_for(gate_up, tokens), gate_up, down, ids, weights, **biases_for(gate_up, down))
    assert len(faults) >= 4 and not [each for each in faults if each[1]]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["block", "int8"])
def test_check_finds_no_fault_where_the_quantiser_gathers(kind, faults, monkeypatch):
    monkeypatch.setattr("tl_ext.ops.experts.gathers_first", lambda *_: True)
    test_check_finds_no_fault_in_moe("sm_90a", kind, 150, faults, monkeypatch)


@pytest.mark.parametrize(
    ("target", "kind", "inner", "rows", "is_invariant", "grouping"),
    [
        ("sm_90a", "block", WIDE, 600, False, "contiguous"),
        ("sm_90a", "block", WIDE, 600, True, "gathered"),
        ("sm_90a", "block", WIDE, 64, False, "gathered"),
        ("sm_90a", "block", 768, 600, False, "gathered"),
        ("sm_90a", "bf16", WIDE, 600, False, "gathered"),
        ("sm_89", "block", WIDE, 600, False, "gathered"),
    ],
)
def test_only_a_wide_and_busy_gemm_with_tma_leaves_gathering_to_its_quantiser(
    target, kind, inner, rows, is_invariant, grouping
):
    with tl_ext.emulation(target):
        place, header = context_of(torch.device("cpu"), target), parse(stacked(kind, 3, 2 * inner, 128, True)._header)
    assert (
        GroupedGemm(place, header, (BF16, BF16), None, "gathered", rows, is_invariant).layer.desc.grouping == grouping
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("kind", ["bf16", "static int8"])
def test_check_finds_no_fault_in_grouped_linear(target, kind, faults):
    with tl_ext.emulation(target):
        offs = torch.tensor([3, 3, 150, 151], dtype=torch.int32)
        tl_ext.grouped_linear(random(160, 200), stacked(kind, 4, 64, 200), offs)
    assert len(faults) >= 2 and not [each for each in faults if each[1]]


@pytest.mark.parametrize("target", sampled([(each,) for each in TARGETS], [("gfx1100",)]))
def test_the_small_kernels_assemble(target):
    with tl_ext.emulation(target):
        place = context_of(torch.device("cpu"), target)
        headers = [parse(stacked(kind, 2, 8, 256)._header) for kind in ("static int8", "int4 act-order")]
    kernels = [kind(place.target, threads) for kind in (SortKernel, OffsetsKernel) for threads in (128, 1024)]
    kernels.append(combine_kernel(place, BF16, torch.float32, 64))
    for kernel in kernels + [prologue_kernel(header, place, BF16) for header in headers]:
        assert slowdowns(Build(kernel, place.target)) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_what_may_read_before_its_wait_first_drops_l1s_lines(target):
    with tl_ext.emulation(target):
        place, header = context_of(torch.device("cpu"), target), parse(stacked("block", 2, 8, 256)._header)
    layer = GroupedGemm(place, header, (BF16, BF16), None, "contiguous", 1, is_invariant=False).layer
    schedules = {type(kernel := gemm_kernel(layer.desc, each)): kernel for each in candidates(layer.desc)}
    early = [kernel for kernel in schedules.values() if kernel.starts_early]
    assert early
    for kernel in *early, combine_kernel(place, BF16, torch.float32, 64), prologue_kernel(header, place, BF16):
        ptx = Build(kernel, place.target).assembly.text
        assert ptx.index("fence.acquire.gpu") < ptx.index("ld.global") and "ld.global.nc" not in ptx, kernel.name
