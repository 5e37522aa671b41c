"""Every warp-level row computes a right product, and a corrupted one does not."""

from dataclasses import replace

import pytest
import tilelang.language as T
import torch
from cases import one_in

import tl_ext
from tl_ext.intrinsics import WarpEmitter, isa
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.intrinsics.layout.bits import lane_map

M, N, K = 64, 64, 128


def is_right(row, target):
    """Whole numbers, so small that every accumulator is exact."""
    emitter = WarpEmitter(row.dtype, row.accum, tile=(32, 64, 64), warps=(1, 2), target=target, instruction=row.name)

    @T.prim_func
    def main(
        A: T.Tensor((M, K), row.dtype.storage), B: T.Tensor((N, K), row.b_dtype.storage), C: T.Tensor((M, N), "float32")
    ):
        with T.Kernel(M // 32, threads=emitter.threads) as block:
            a, b, acc = emitter.alloc_a(), emitter.alloc_b(), emitter.alloc_acc()
            T.clear(acc)
            for k, step in T.grid(K // 64, emitter.k_steps):
                emitter.ldmatrix_a(a, A[block * 32, k * 64], step)
                emitter.ldmatrix_b(b, B[0, k * 64], step)
                emitter.mma(a, b, acc)
            emitter.stmatrix(acc, C[block * 32, 0])

    kernel = tl_ext.compile(main)
    assert (row.builtin or "mma_sync") in kernel.get_kernel_source()
    a, b, c = torch.randint(-2, 3, (M, K)), torch.randint(-3, 4, (N, K)), torch.full((M, N), torch.nan)
    kernel.emulate(a.to(getattr(torch, row.dtype.storage)), b.to(getattr(torch, row.b_dtype.storage)), c)
    return torch.equal(c, (a @ b.T).float())


def first_target(row):
    return next(name for name, target in TARGETS.items() if row.exists_on(target))


@pytest.mark.parametrize(
    "row", one_in(3, [row for row in isa.MMAS if row.unit == "warp"]), ids=lambda row: f"{first_target(row)}-{row.name}"
)
def test_row(row):
    assert is_right(row, first_target(row))


@pytest.mark.parametrize(("target", "operand"), [("gfx942", "a"), ("gfx1201", "c"), ("sm_80", "b")])
def test_a_corrupted_row_fails(target, operand, monkeypatch):
    row = isa.mmas_on(TARGETS[target], "warp")[0]
    bases = getattr(row, operand).bases
    lanes = list(bases["lane"])
    lanes[2], lanes[3] = lanes[3], lanes[2]
    corrupted = replace(row, **{operand: lane_map(lane=lanes, reg=bases["reg"])})
    monkeypatch.setattr(isa, "MMAS", (corrupted, *isa.MMAS))
    assert not is_right(corrupted, target)
