"""Experts' weights and routings, and a check of each stage of `moe`."""

from unittest.mock import patch

import torch
from calls import random
from schemes import assert_linear, varied, weight

import tl_ext
from tl_ext.ops.experts import GroupedGemm

E, H, INNER = 6, 328, 136  # Whole vectors, but not whole tiles or blocks.
WIDE = 2568
"""An I for which the quantiser gathers many tokens."""


def stacked(kind, count, n, k, gated=False):
    return tl_ext.stack([weight(kind, n, k, gated, input_gain=1 + e / 2) for e in range(count)])


def experts(kind="bf16", count=E, hidden=H, inner=INNER):
    return stacked(kind, count, 2 * inner, hidden, gated=True), stacked(kind, count, hidden, inner)


def routing(tokens, top_k=2, count=E, dtype=torch.int64):
    """Some experts get many more tokens than others."""
    logits, ids = (torch.randn(tokens, count) + torch.randn(count)).topk(top_k)
    return ids.to(dtype), logits.softmax(-1) * torch.randn(tokens, top_k).sign()


def tokens_for(gate_up, count):
    return varied(count, gate_up.shape[2], gate_up.dtype) / 4


def biases_for(gate_up, down):
    return {"gate_up_bias": random(*gate_up.shape[:2]), "down_bias": random(*down.shape[:2], dtype=torch.float32)}


def assert_runs(got, x, w, ends, bias=None, activation=None):
    for expert, (top, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > top:
            assert_linear(got[top:end], x[top:end], w[expert], None if bias is None else bias[expert], activation)


def checked_moe(x, gate_up, down, ids, weights, activation="silu", gate_up_bias=None, down_bias=None):
    """Each GEMM against float64, on the very rows that it was given, and then the sum. Outputs start as NaN."""
    stages, run, make = [], GroupedGemm.__call__, GroupedGemm.new_output

    def spy(gemm, *arguments, **tensors):
        stages.append((out := run(gemm, *arguments, **tensors), tensors.get("Tokens")))
        return out

    with patch.multiple(GroupedGemm, __call__=spy, new_output=lambda gemm: make(gemm).fill_(torch.nan)):
        options = {"activation": activation, "gate_up_bias": gate_up_bias, "down_bias": down_bias}
        got = tl_ext.moe(x, gate_up, down, ids, weights, **options)
    (inner, tokens), (rows, _) = stages
    count, top_k, flat = gate_up.shape[0], ids.shape[1], ids.flatten().long()
    owners, pairs = torch.where((flat >= 0) & (flat < count), flat, count).sort(stable=True)
    owners, pairs = owners[owners < count], pairs[owners < count]
    slots = (owners * len(x) + tokens[: len(pairs)]).argsort()
    assert torch.equal(tokens[slots].long(), pairs // top_k)
    inner, rows, ends = inner[slots], rows[slots], owners.bincount(minlength=count).cumsum(0).tolist()
    assert_runs(inner, x[pairs // top_k], gate_up, ends, gate_up_bias, activation)
    assert_runs(rows, inner, down, ends, down_bias)
    terms = x.new_zeros(len(flat), x.shape[1], dtype=torch.float64)
    terms[pairs] = rows.double() * weights.flatten()[pairs, None].double()
    terms, limits = terms.view(*ids.shape, -1), torch.finfo(x.dtype)
    expected, error = terms.sum(1), top_k * 2**-23 * terms.abs().sum(1)
    bound = error + limits.eps / 2 * (expected.abs() + error) + limits.smallest_normal * limits.eps
    assert (got.shape, got.dtype) == (x.shape, x.dtype)
    assert ((got.double() - expected).abs() <= bound).all()
    return got
