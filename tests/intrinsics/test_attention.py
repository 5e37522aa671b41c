"""The attention example."""

import runpy
from itertools import product
from pathlib import Path

import pytest
import tilelang.language as T
import torch
from cases import sampled, skip_unless_runs, slowdowns, with_gpu_marks
from faults import checked_without

import tl_ext
from tl_ext.intrinsics.isa import TARGETS

attention = runpy.run_path(str(Path(__file__).parents[2] / "examples/attention.py"))["attention"]
CASES = list(product(TARGETS, [64, 128], [True, False]))
USUAL = [("sm_80", 64, True), ("sm_90a", 128, True), ("sm_90a", 64, False), ("gfx942", 128, False)]


def dtype_of(dim, causal):
    return "bfloat16" if (dim == 64) != causal else "float16"


def kernel_for(target, dim, causal):
    """One for any batch and length."""
    return attention(T.dynamic("batch"), 4, 2, T.dynamic("length"), dim, causal, dtype_of(dim, causal), target)


def assert_attention(run, device, dim, causal, batch, length):
    """Some rows' largest score comes late, and some rows are nearly flat."""
    dtype = getattr(torch, dtype_of(dim, causal))
    q, k, v = (torch.randn(batch, heads, length, dim, device=device) for heads in (4, 2, 2))
    q, k, v = (each.to(dtype) for each in (q * 2 ** (5 * torch.rand_like(q[..., :1]) - 3), k, v))
    assert_attends(run, q, k, v, causal)


def assert_attends(run, q, k, v, causal):
    run(q, k, v, out := torch.full_like(q, torch.nan))
    (length, dim), dtype = q.shape[2:], q.dtype
    q, k, v = q.double(), k.double().repeat_interleave(2, 1), v.double().repeat_interleave(2, 1)
    scores, sizes = q @ k.mT / dim**0.5, q.abs() @ k.abs().mT / dim**0.5
    if causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    weights, limits = scores.softmax(-1), torch.finfo(dtype)
    # A score's error counts in its weight and in the total. Each weight is rounded to the dtype, as is the result.
    share = 2 * (dim + 4) * 2**-23 * sizes.amax(-1, keepdim=True) + (length + 8) * 2**-22 + limits.eps
    least = limits.smallest_normal * limits.eps * (1 + v.abs().sum(-2, keepdim=True))
    assert ((out.double() - weights @ v).abs() <= share * (weights @ v.abs()) + least).all()


@pytest.mark.parametrize(("target", "dim", "causal"), sampled(CASES, USUAL))
def test_emulated(target, dim, causal):
    kernel = tl_ext.compile(kernel_for(target, dim, causal))
    for batch, length in [(2, 1), (1, 128), (1, 403)]:
        assert_attention(kernel.emulate, "cpu", dim, causal, batch, length)


def test_keys_beside_a_sink_count_on_gfx90a():
    """Their weights are about 2^-15 of the first key's, and its MFMA flushes subnormal numbers."""
    q, k, v = (torch.randn(1, heads, 403, 64).half() / 2 for heads in (4, 2, 2))
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, 0, 0] = 10.5
    assert_attends(tl_ext.compile(attention(length=403, causal=False, target="gfx90a")).emulate, q, k, v, causal=False)


@pytest.mark.parametrize(("target", "dim", "causal"), with_gpu_marks(sampled(CASES, USUAL)))
def test_on_a_gpu(target, dim, causal):
    skip_unless_runs(target)
    kernel = tl_ext.compile(kernel_for(target, dim, causal))
    for batch, length in [(2, 1), (3, 79), (1, 128), (2, 129), (40, 641), (1, 3001)]:
        assert_attention(kernel, "cuda", dim, causal, batch, length)


@pytest.mark.parametrize(("target", "dim", "causal"), sampled(CASES, [("gfx942", 64, True)]))
def test_check_is_clean_and_nothing_spills(target, dim, causal):
    program = attention(1, 2, 1, 403, dim, causal, target=target)
    tl_ext.assert_no_faults(program, strict=True)
    assert slowdowns(tl_ext.compile(program)._build) == []  # noqa: SLF001


@pytest.mark.exhaustive
def test_on_hopper_it_needs_each_wait_for_a_tile_a_turn_or_a_product():
    program = attention(1, 1, 1, 640, 128, False, target="sm_90a")
    intact, others = checked_without(program, r"\]\.(wait|arrive)|warpgroup_wait|_partial|named_barrier")
    assert intact.findings == []
    assert len(others) > 20
    assert [intact.source.split("\n")[line - 1] for line, report in others.items() if not report.faults] == []


def test_heads_must_share_out():
    with pytest.raises(ValueError, match="kv_heads must divide heads"):
        attention(heads=6, kv_heads=4, target="sm_80")
