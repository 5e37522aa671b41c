"""tl_ext.check: each kind of finding, right kernels that have none, and its inputs."""

import re
from dataclasses import replace
from itertools import product

import faulty_kernels as faulty
import plain_kernels as plain
import pytest
import tilelang.language as T
import torch
from calls import checked_linear, layer, random
from cases import STAGED_SAMPLE, dtypes, sampled
from schemes import ONE_OF_EACH, checked, quantised

import tl_ext
from tl_ext.bench.case import Case
from tl_ext.diagnostics.check import Checker
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.ops import linear
from tl_ext.runtime import build, launcher
from tl_ext.runtime.emulated import Emulation

FAULTS = {  # The kind, the buffer, the indices, the threads, and some of the line.
    "mirror": ("race", "line", (0,), range(64, 128), "= line["),
    "neighbour": ("out_of_bounds", "line", (128,), [127], "+ 1)]"),
    "difference": ("out_of_bounds", "X", (0, 64), range(15, 128, 16), "(X + "),
    "leftovers": ("uninitialised", "second", None, range(64), "second)["),
    "small_grid": ("unwritten", "C", (0, 32), [], "C"),
    "large_grid": ("overwritten", "C", None, None, "C"),
    "transpose": ("bank_conflict", "tile", None, None, "= tile["),
    "missing_arrival": ("deadlock", "full", (), range(128), "wait(0)"),
    "refill": ("race", "line", None, None, "line["),
    "total": ("race", "Sums", (0,), range(64), "Sums["),
    "early_read": ("race", "line", None, range(128), "(line + "),
    "early_sums": ("race", "acc", (0,), range(128), "(acc + "),
    "half_filled": ("uninitialised", "line", None, range(28), "= line["),
    "uncleared": ("uninitialised", "acc", (0,), None, "acc"),
    "skipped_barrier": ("deadlock", "barrier 1", (), range(64), "96"),
}
ONLY_ON = {"missing_arrival": "sm_90a", "early_sums": "sm_90a", "early_read": "sm_80", "skipped_barrier": "sm_80"}
TWINS = [(name, target) for name in FAULTS for target in ([ONLY_ON[name]] if name in ONLY_ON else ["sm_80", "gfx942"])]
ONE_OF_EACH_KIND = [(name, ONLY_ON.get(name, "gfx942" if "grid" in name else "sm_80")) for name in list(FAULTS)[:8]]


@pytest.mark.parametrize(("name", "target"), sampled(TWINS, ONE_OF_EACH_KIND))
def test_a_fault_is_found_once_and_its_twin_has_none(name, target):
    (kind, buffer, indices, threads, code), kernel = FAULTS[name], getattr(faulty, name)
    report = tl_ext.check(kernel(False, target), target)
    (finding,) = report.findings
    assert (finding.kind, finding.buffer) == (kind, buffer)
    assert finding.is_fault == (name not in ("difference", "transpose"))
    assert indices is None or finding.indices == indices
    assert threads is None or finding.threads == tuple(threads)
    assert code in finding.code == report.source.split("\n")[finding.line - 1].strip()
    assert f"line {finding.line}" in finding.message
    assert not finding.indices or f"{buffer}{list(finding.indices)}" in finding.message
    assert tl_ext.check(kernel(True, target), target).findings == []


def test_lines_are_those_of_the_kernels_own_source():
    program = faulty.difference(False, "sm_80")
    assert tl_ext.check(program, "sm_80").source == tl_ext.compile(program, "sm_80").get_kernel_source()


DEFAULTS = [(t, dtype, shuffled) for t in TARGETS for dtype in dtypes(t) for shuffled in (False, True)]


@pytest.mark.parametrize(
    ("target", "dtype", "is_shuffled"),
    sampled(DEFAULTS, [("sm_90a", "bf16", False), ("sm_100a", "e4m3", True), ("gfx942", "int8", True)]),
)
def test_our_default_kernels_have_no_findings(target, dtype, is_shuffled):
    tl_ext.assert_no_faults(Case(256, 256, 256, dtype, b_preshuffle=is_shuffled, target=target).program(), strict=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", STAGED_SAMPLE, ids=lambda case: f"{case.target}-{'-'.join(case.staging)}")
def test_blocks_that_take_several_ragged_tiles_have_no_faults(case):
    tl_ext.assert_no_faults(case.program())


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
def test_the_torch_calls_kernels_have_no_races(target, monkeypatch, request):
    """Their last tiles overlap, and their rings hold unset rows past M, so other findings are by design."""
    races = []

    class Checked(Emulation):
        def __init__(self, lowered, target):
            super().__init__(lowered, target, checks=True)

        def run(self, tensors, values, least_work):
            races.extend(event for event in self.check(tensors, values, ()).events if event.kind == "race")
            return super().run(tensors, values, least_work)

    monkeypatch.setattr(build, "Emulation", Checked)
    for forget in (launcher.cache_clear, linear.forget_choices):
        forget()
        request.addfinalizer(forget)
    with tl_ext.emulation(target):
        for m in (3, 150):
            checked_linear(random(m, 2000), *layer(40, 2000))
            for kind in ONE_OF_EACH[: 2 if target == "sm_80" else None]:
                checked(quantised(kind, 139, 421), m)
        tl_ext.monarch(random(17, 136**2), *random(2, 136, 136, 136))
    assert races == []


PLAIN = list(product(["matmul", "softmax", "attention"], ["sm_80", "sm_90a", "gfx942", "gfx1100"]))


@pytest.mark.parametrize(("name", "target"), sampled(PLAIN, [("matmul", "sm_90a"), ("softmax", "gfx942")]))
def test_right_kernels_in_plain_tilelang(name, target):
    assert {finding.kind for finding in tl_ext.check(getattr(plain, name)(), target).findings} <= {"bank_conflict"}


@pytest.mark.parametrize(
    ("target", "pattern", "replacement"),
    sampled(
        EDITS := [
            ("sm_90a", r"tl::warpgroup_wait<1>", "tl::warpgroup_wait<2>"),
            ("sm_90a", r"tiles_empty\[[^;]*\.wait\([^;]*;", ""),
            ("sm_90a", r"tl::tma_store_wait<\d(, true)?>\(\);\n *__syncwarp", "__syncwarp"),
            (
                "sm_100a",
                r"tl::tcgen05_mma_arrive\(\(&\((tiles_empty\[\w+\])\)\)\)",
                r"if (threadIdx.x % 32 == 0) \1.arrive()",
            ),
            ("sm_80", r"__syncthreads\(\);", ""),
            ("sm_80", r"__syncwarp\(\);", ""),
        ],
        EDITS[:1],
    ),
)
def test_a_pipeline_that_lets_go_too_early_has_a_race(target, pattern, replacement):
    config = tl_ext.Config(tile=(128, 256 if target != "sm_80" else 128, 64), stages=3)
    checker = Checker(Case(128, 256, 512, "fp16", target=target, config=config).program(), None)
    lowered = checker._built()._lowered  # noqa: SLF001
    source, count = re.subn(pattern, replacement, lowered.source)
    assert count
    checker._emulation = Emulation(replace(lowered, source=source), TARGETS[target], checks=True)  # noqa: SLF001
    assert "race" in {finding.kind for finding in checker().faults}


ROWS = T.dynamic("rows")


@T.prim_func
def gather(
    X: T.Tensor((ROWS, 32), "float32"), Rows: T.Tensor((8,), "int32"), scale: T.float32, Y: T.Tensor((8, 32), "float32")
):
    with T.Kernel(8, threads=32) as i:
        Y[i, T.get_thread_binding()] = scale * X[Rows[i], T.get_thread_binding()]


def test_inputs_are_made_or_given_and_never_changed():
    checker, y = Checker(gather, "sm_80"), torch.zeros(8, 32)
    assert (checker().findings, checker().notes) == ([], ["Assumed rows = 128, scale = 1.0."])
    rows = torch.tensor([0, 1, 2, 3, -3, 9, 4, 4], dtype=torch.int32)
    for inputs in (
        [torch.randn(9, 32), rows.abs(), 2.0, y],
        {"Rows": rows.abs(), "rows": 9},
        {"X": torch.randn(9, 32), "Rows": rows.abs()},
    ):
        (finding,) = checker(inputs).findings
        assert (finding.kind, finding.indices, finding.is_fault) == ("out_of_bounds", (9, 0), False)
    assert not y.any()


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (torch.ones(2), TypeError, "a list of the kernel's arguments"),
        ([1], TypeError, "takes 4 arguments"),
        ({"Z": 1}, ValueError, "no 'Z'; inputs may name X, Rows, scale, Y, rows"),
        ({"rows": "many"}, ValueError, "whole numbers"),
        ({"rows": 2**40}, ValueError, "33554432 elements in all"),
        ({"Rows": [0.5] * 8}, ValueError, "Rows must be a list of torch.int32"),
        ({"Rows": [0, [1]]}, ValueError, "Rows must be a list"),
        ({"Rows": torch.ones(8)}, TypeError, "Rows must be torch.int32"),
        ({"Y": torch.empty(8, 32, device="meta")}, ValueError, "CPU tensors"),
    ],
)
def test_bad_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        tl_ext.check(gather, "sm_80", inputs=inputs)


def test_workspaces_and_results_start_unset_and_kernels_are_ordered():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32"), Z: T.Tensor((64,), "int32")):
        doubled = T.alloc_global((64,), "int32")
        with T.Kernel(63, threads=1) as i:
            doubled[i] = 2 * X[i]
        with T.Kernel(64, threads=1) as i:
            T.atomic_add(Y[i], doubled[63 - i])

    report = tl_ext.check(main.with_attr("tilelang_out_idx", [1, 2]), "sm_80")
    found = {(finding.kind, finding.buffer, finding.indices) for finding in report.findings}
    assert found == {("uninitialised", "doubled", (63,)), ("uninitialised", "Y", (0,)), ("unwritten", "Z", (0,))}


@pytest.mark.exhaustive
def test_the_same_value_from_many_threads_and_a_last_block_that_adds_up_are_no_races():
    @T.prim_func
    def main(
        X: T.Tensor((4,), "int32"),
        Parts: T.Tensor((4,), "int32"),
        Count: T.Tensor((1,), "int32"),
        Y: T.Tensor((1,), "int32"),
    ):
        with T.Kernel(4, threads=64) as i:
            value = T.alloc_shared((1,), "int32")
            value[0] = X[i]
            if T.get_thread_binding() == 0:
                Parts[i] = value[0]
                if T.atomic_add(Count[0], 1, return_prev=True) == 3:
                    Y[0] = Parts[0] + Parts[1] + Parts[2] + Parts[3]

    tl_ext.assert_no_faults(main, "sm_80", inputs={"Count": torch.zeros(1, dtype=torch.int32)}, strict=True)


def test_the_helper_fails_on_faults_and_if_strict_on_warnings():
    with pytest.raises(AssertionError, match="fault: race in line"):
        tl_ext.assert_no_faults(faulty.mirror(False, "sm_80"), "sm_80")
    tl_ext.assert_no_faults(program := faulty.transpose(False, "sm_80"), "sm_80")
    with pytest.raises(AssertionError, match="in 32 passes where 1 would do"):
        tl_ext.assert_no_faults(program, "sm_80", strict=True)
