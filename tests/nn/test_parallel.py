"""Two real processes on gloo, with emulated kernels."""

from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
from calls import BF16, assert_product, random
from cases import one_in
from mixtures import E, H
from schemes import KINDS, assert_linear, by_the_rule, quantised, spread, varied
from torch import distributed, multiprocessing

import tl_ext
from tl_ext.nn import (
    ColumnParallelLinear,
    ExpertParallelExperts,
    Experts,
    Linear,
    RowParallelLinear,
    TensorParallelExperts,
)
from tl_ext.weights.shards import shard

N, K, M = 256, 512, 3
WIDTH = 256
"""Of an expert."""


def weight(kind, n=N, k=K, gated=False):
    return tl_ext.pack(varied(n, k), gated=gated) if kind == "plain" else quantised(kind, n, k, gated)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("kind", ["plain", *KINDS])
def test_shards_hold_the_weight_exactly(kind, target):
    even = "block" in kind
    with tl_ext.emulation(target):
        sizes = {
            0: (768 if even else 150, 200),
            1: (70, 768 if even or kind in ("int4", "int4 64", "w8 int8") else 288),
        }
        for axis, size in sizes.items():
            w = weight(kind, *size)
            for ranks in 1, 3:
                shards = [shard(w, axis, rank, ranks) for rank in range(ranks)]
                assert {(each.scheme, each.layout, each.dtype) for each in shards} == {(w.scheme, w.layout, w.dtype)}
                assert torch.equal(
                    torch.cat([each.unpack(torch.float32) for each in shards], axis), w.unpack(torch.float32)
                )


@pytest.mark.parametrize(
    ("kind", "axis", "size", "message"),
    [
        ("plain", 0, (9, 64), "N = 9 does not split into 2 equal shards; make the ranks 1 or 3, or N 8 or 10"),
        ("int4", 1, (8, 384), "K = 384 .* of whole groups of 128; make the ranks 1 or 3, or K 256 or 512"),
        ("int4 zeros 32", 1, (8, 40), "whole groups of 32; make the ranks 1, or K 64"),
        ("block", 0, (128, 256), "N = 128 .* or N 256"),
        ("block", 1, (256, 300), "K = 300 .* 256 or 512"),
    ],
)
def test_a_shard_that_would_cut_a_group_is_refused_with_sizes_that_work(kind, axis, size, message):
    with tl_ext.emulation("sm_90a"), pytest.raises(ValueError, match=message):
        shard(weight(kind, *size), axis, 0, 2)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        RowParallelLinear(torch.nn.Linear(8, 8))


def test_a_layer_that_does_more_than_multiply_is_refused():
    hooked = Linear(8, 8, target="sm_80")
    hooked.register_forward_hook(lambda *_: None)
    for layer, message in (hooked, "has hooks"), (type("Scaled", (torch.nn.Linear,), {})(8, 8), "is a Scaled"):
        with pytest.raises(TypeError, match=message):
            ColumnParallelLinear(layer)


def products(rank, kind):
    w, bias = weight(kind), random(N)
    layer, x = Linear.from_packed(w, bias, activation="silu"), varied(M, K, w.dtype)
    gathered = ColumnParallelLinear(layer, gather_output=True)(x)
    assert torch.equal(ColumnParallelLinear(layer)(x), gathered.chunk(2, -1)[rank])
    summed = RowParallelLinear(layer)(x.chunk(2, -1)[rank])
    assert torch.equal(RowParallelLinear(layer, input_is_parallel=False)(x), summed) and summed.dtype == x.dtype
    for y in gathered, summed:
        if not w.scheme:
            assert_product(y, x, w.unpack().T, bias, "silu")
        elif y is gathered or kind not in ("int8", "fp8"):
            assert_linear(y, x, w, bias, "silu")
        else:  # Each rank scales its own part of a token.
            parts = [by_the_rule(part, w) for part in x.chunk(2, -1)]
            a = torch.cat([values.double() * spread(scales, 1, K // 2) for values, scales in parts], -1)
            assert_product(y, a, w.unpack(torch.float32).T, bias, "silu", parts[0][0].dtype)


def gated(rank, kind):
    w, bias = quantised(kind, N, K, gated=True), random(N)
    layer, x = Linear.from_packed(w, bias, activation="gelu_tanh"), varied(M, K)
    assert_linear(ColumnParallelLinear(layer, gather_output=True)(x), x, w, bias, "gelu_tanh")
    with pytest.raises(ValueError, match="a gated weight is sharded along N"):
        RowParallelLinear(layer)
    w = quantised(kind, N, K)
    layer = RowParallelLinear(Linear.from_packed(w, bias, activation="gelu_tanh"), input_is_parallel=False)
    assert_linear(layer(x), x, w, bias, "gelu_tanh")


def gradients(rank, kind):
    """Small whole numbers, so that every sum is exact."""
    plain = torch.nn.Linear(32, 16, dtype=BF16)
    for parameter in plain.parameters():
        parameter.data = torch.randint_like(parameter, -2, 3)
    x, upstream = (torch.randint(-2, 3, (M, width), dtype=BF16) for width in (32, 16))
    expected = torch.autograd.grad(plain(x.requires_grad_()), (x, plain.bias), upstream)
    for layer, bias_gradient in (
        (ColumnParallelLinear(plain, gather_output=True), expected[1].chunk(2)[rank]),
        (RowParallelLinear(plain, input_is_parallel=False), expected[1]),
    ):
        y = layer(x)
        got = torch.autograd.grad(y, (x, layer.bias), upstream)
        assert torch.equal(y, plain(x)) and torch.equal(got[0], expected[0]) and torch.equal(got[1], bias_gradient)


def states_and_refusals(rank, kind):
    layer = Linear(64, 32)
    row, states = RowParallelLinear(layer), [None, None]
    distributed.all_gather_object(states, row.state_dict())
    other = RowParallelLinear(Linear(64, 32))
    with pytest.raises(ValueError, match=f"of rank {1 - rank} of 2 along K, and this layer is rank {rank} of 2"):
        other.load_state_dict(states[1 - rank])
    other.load_state_dict(states[rank])
    assert torch.equal(other.weight.unpack(), layer.weight.unpack().chunk(2, -1)[rank])
    with pytest.raises(ValueError, match=r"x must be \[..., 32\], not \[1, 64\]; for a whole x"):
        row(random(1, 64))
    with pytest.raises(TypeError, match=r"not a plain torch\.int8"):
        RowParallelLinear(Linear(64, 32, dtype=torch.int8))
    alone = distributed.new_group([0])
    if rank:
        with pytest.raises(ValueError, match="not in the group"):
            ColumnParallelLinear(layer, group=alone)
    else:
        assert ColumnParallelLinear(layer, group=alone).weight.shape == (32, 64)
    with patch("tl_ext.ops.warmup.build_all") as build:
        tl_ext.warmup(torch.nn.Sequential(row))
    assert {str(kernel.desc.out) for kernel, _ in build.call_args.args[0]} == {"float32"}


def mixtures(rank, kind):
    """Each rank rounds its part of the sum once more than the whole layer does."""
    gate_up = tl_ext.stack([weight(kind, 2 * WIDTH, H, gated=True) for _ in range(E)])
    down = tl_ext.stack([weight(kind, H, WIDTH) for _ in range(E)])
    biases = {"gate_up_bias": random(E, 2 * WIDTH), "down_bias": 16 * random(E, H)}
    whole, x = Experts(gate_up, down, activation="swiglu_oai", **biases), varied(M, H, down.dtype)
    ids, shares = torch.tensor([[0, 3], [2, -1], [E, 1]]), torch.rand(M, 2)
    by_channel, by_expert = TensorParallelExperts(whole), ExpertParallelExperts(whole)
    assert by_channel.down.shape == (E, H, WIDTH // 2) and (by_channel.down_bias is None) == bool(rank)
    assert by_expert.down.shape == (E // 2, H, WIDTH) and by_expert.first_expert == 2 * rank
    local = [[-1, 0, 1, -1, -1, -1], [-1, -1, -1, 0, 1, -1]][rank]
    assert by_expert.local_ids(torch.arange(-2, E + 2)).tolist() == [-2, *local, E + 1]
    inputs = [each.requires_grad_(kind == "plain") for each in (x, shares)]

    def results(layer):
        with torch.enable_grad():
            y = layer(x, ids, shares)
            return [y, *(torch.autograd.grad(y.sum(), inputs) if y.requires_grad else ())]

    for layer in by_channel, by_expert:
        for got, wanted in zip(results(layer), results(whole), strict=True):
            assert got.dtype == wanted.dtype and (got - wanted).norm() <= torch.finfo(x.dtype).eps * wanted.norm()
    with pytest.raises(ValueError, match=f"of rank {rank} of 2 along I, and this layer is rank {rank} of 2 along E"):
        by_expert.load_state_dict(by_channel.state_dict())
    with pytest.raises(ValueError, match="E = 3 does not split into 2 equal shards"):
        ExpertParallelExperts(Experts(gate_up[1:], down[1:]))
    with pytest.raises(TypeError, match="takes a whole"):
        TensorParallelExperts(by_expert)


def run(rank, folder, jobs):
    torch.set_num_threads(1)
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    with tl_ext.emulation("sm_90a" if jobs == REST else "gfx942"):  # Hopper's kernels are slow to build.
        for job, kind in jobs:
            torch.manual_seed(0)
            with torch.set_grad_enabled(job is gradients):
                job(rank, kind)
    distributed.destroy_process_group()


SAMPLE = [(products, "int4"), (mixtures, "mxfp4")]
REST = [
    (gradients, None),
    (gated, "nvfp4"),
    (states_and_refusals, None),
    *((products, kind) for kind in ("plain", *KINDS) if kind != "int4"),
]
MIXTURES = [(mixtures, kind) for kind in ("plain", "int4 act-order", "int4 zeros 32", "block")]


@pytest.mark.parametrize("jobs", one_in(3, [SAMPLE, MIXTURES, REST]), ids=["sample", "mixtures", "rest"])
def test_on_two_processes(jobs, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert multiprocessing.spawn(run, (tmp_path, jobs), nprocs=2) is None  # It raises what either rank does.
