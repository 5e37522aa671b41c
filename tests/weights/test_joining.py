"""cat, stack and gated weights, without a kernel."""

import copy
import pickle
from functools import partial

import pytest
import torch
from calls import BF16, random
from schemes import FP16, KINDS, PLAIN, quantised, varied, weight

import tl_ext
from tl_ext.intrinsics.isa import TARGETS
from tl_ext.weights.shards import shard

EVERY_KIND = [*PLAIN, *KINDS]
IN_ONE_ORDER = [kind for kind in EVERY_KIND if "act-order" not in kind]
SCHEMES = [None, *dict.fromkeys(scheme for scheme, _, _ in KINDS.values())]


@pytest.fixture(autouse=True)
def hopper():
    with tl_ext.emulation("sm_90a"):
        yield


def values(w):
    return w.unpack(torch.float32)


def packed(x, scheme, **options):
    return tl_ext.quantize(x, scheme, **options) if scheme else tl_ext.pack(x, **options)


@pytest.mark.parametrize("kind", IN_ONE_ORDER)
def test_cat_keeps_each_parts_values(kind):
    """They have tensor scales of their own, and the second comes from another target."""
    sizes = (128, 256, 5) if "block" in kind else (37, 1, 100)
    parts = [weight(kind, n, 333) for n in sizes]
    if kind != "plain fp8":
        parts[1]._repack(TARGETS["gfx942"])
    w = tl_ext.cat(iter(parts))
    assert (w.shape, w.scheme, w.layout, w.gated) == ((sum(sizes), 333), parts[0].scheme, parts[0].layout, False)
    assert torch.equal(values(w), torch.cat([values(each) for each in parts]))


@pytest.mark.parametrize("kind", IN_ONE_ORDER)
@pytest.mark.parametrize("n", [1, 139])
def test_a_gated_weight_unpacks_as_gate_and_then_up(kind, n):
    parts = [weight(kind, n, 333) for _ in range(2)]
    w, expected = tl_ext.cat(parts, gated=True), torch.cat([values(each) for each in parts])
    assert (w.shape, w.gated, w.version, "gated=True" in repr(w)) == ((2 * n, 333), True, 4, True)
    for target in ("sm_90a", "gfx950" if kind == "plain fp8" else "gfx942", "sm_89"):
        w._repack(TARGETS[target])
        assert torch.equal(values(w), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_gating_and_stacking_change_no_value(scheme):
    x = torch.stack([varied(256, 200) * size for size in (1, 100, 0.01)])
    expected = torch.stack([values(packed(each, scheme)) for each in x])
    for gated in (False, True):
        assert torch.equal(values(w := packed(x, scheme, gated=gated)), expected)
        assert (w.shape, w[0].gated) == (x.shape, gated)
        assert torch.equal(w[1]._data, packed(x[1], scheme, gated=gated)._data)


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("gated", [False, True])
def test_stack_and_its_experts(kind, gated, tmp_path):
    experts = [weight(kind, 38, 384, gated) for _ in range(3)]
    w, expected = tl_ext.stack(experts), torch.stack([values(each) for each in experts])
    assert [each._header for each in w] == [each._header for each in experts]
    assert torch.equal(w[-1]._data, experts[2]._data) and torch.equal(values(w[::2]), expected[::2])
    tl_ext.save({"w": w}, tmp_path / "w")
    blank = copy.deepcopy(w)
    blank._data.zero_()
    w._repack(TARGETS["gfx950"])
    blank.load_state_dict(w.state_dict())
    for other in (w, blank, tl_ext.load(tmp_path / "w")["w"], pickle.loads(pickle.dumps(w))):
        assert (other.gated, other.version) == (gated, 4) and torch.equal(values(other), expected)


@pytest.mark.parametrize("gated", [False, True])
def test_cat_joins_each_expert(gated):
    gate, up = (tl_ext.quantize(varied(3 * 20, 64).view(3, 20, 64) * size, "w4a16_nvfp4") for size in (1, 1000))
    assert torch.equal(values(tl_ext.cat([gate, up], gated=gated)), torch.cat([values(gate), values(up)], 1))


@pytest.mark.parametrize("join", [tl_ext.cat, tl_ext.stack, partial(tl_ext.cat, gated=True)])
def test_parts_may_differ_in_zero_points_and_range(join):
    parts = [tl_ext.quantize(varied(20, 256) * size, "w4a16", symmetric=size > 1) for size in (1e5, 1)]
    w = join(parts)
    assert torch.equal(values(w).view(2, 20, 256), torch.stack([values(each) for each in parts]))
    if len(w.shape) == 3:
        assert "excess" not in w[1]._header
    with pytest.raises(ValueError, match="overflows float16"):
        tl_ext.linear(random(1, 256, dtype=FP16), w[0] if len(w.shape) == 3 else w)
    with pytest.raises(ValueError, match="overflows float16"):
        w.to(FP16)


def test_a_cast_that_gives_one_expert_zero_points_gives_them_to_all():
    x = torch.stack([varied(20, 128) * size for size in (1, 2.0**-115)])
    w = tl_ext.quantize(x, "w4a16")
    assert torch.equal(values(w), torch.stack([values(tl_ext.quantize(each, "w4a16")) for each in x]))


def test_static_scales():
    parts = [tl_ext.quantize(varied(8, 64), "w8a8_int8", input_scale=scale) for scale in (0.25, 0.5)]
    assert tl_ext.cat(parts).input_scale == tl_ext.cat(parts, gated=True).input_scale == 0.5
    assert tl_ext.stack(parts).input_scale.tolist() == [0.25, 0.5]
    assert tl_ext.quantize(random(2, 8, 8), "w8a8_fp8", input_scale=torch.tensor([1, 2.0]))[1].input_scale == 2
    assert [shard(parts[0], axis, 1, 2).input_scale for axis in (0, 1)] == [0.25, 0.25]
    assert quantised("int8", 8, 64).input_scale is None


@pytest.mark.parametrize("kind", ["bf16", "int4 act-order", "nvfp4", "block"])
def test_a_shard_of_a_gated_weight_has_a_run_of_each_half(kind):
    w = weight(kind, 512, 256, gated=True)
    shards = [shard(w, 0, rank, 2) for rank in (0, 1)]
    assert all(each.gated for each in shards)
    assert torch.equal(torch.cat([values(each).view(2, 128, 256) for each in shards], 1).flatten(0, 1), values(w))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(2, 0, 8), (2, 8, 0)])
@pytest.mark.parametrize("gated", [False, True])
def test_empty_experts(scheme, shape, gated):
    w = packed(random(*shape), scheme, gated=gated)
    assert (w.unpack().shape, w[1].unpack().shape) == (shape, shape[1:])


@pytest.mark.parametrize("kind", ["bf16", "nvfp4"])
@pytest.mark.parametrize("assign", [False, True])
def test_a_gated_state_does_not_pass_for_an_ungated_one(kind, assign):
    with pytest.raises(RuntimeError, match="gated=True, and this module's gated=False"):
        weight(kind, 32, 64).load_state_dict(weight(kind, 32, 64, gated=True).state_dict(), assign=assign)


def test_a_gated_layer_loads_a_plain_weight():
    layer, plain = tl_ext.nn.Linear.from_packed(weight("bf16", 38, 64, gated=True)), random(38, 64)
    layer.load_state_dict({"weight": plain})
    assert (layer.out_features, layer.weight.gated) == (19, True) and torch.equal(layer.weight.unpack(), plain)


def one(kind="mxfp4", n=8, k=128, gated=False):
    return weight(kind, n, k, gated)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tl_ext.cat([]), ValueError, "at least one"),
        (lambda: tl_ext.cat(one()), TypeError, "a list of packed weights"),
        (lambda: tl_ext.cat([one(), random(8, 128)]), TypeError, "not a Tensor"),
        (lambda: tl_ext.cat([one(), one("nvfp4")]), ValueError, "weight 1, which has scheme=w4a16_nvfp4"),
        (lambda: tl_ext.cat([one(), one(k=64)]), ValueError, "k=64, with weight 0, which has k=128"),
        (lambda: tl_ext.cat([one("bf16"), one("fp16")]), ValueError, "dtype=float16"),
        (lambda: tl_ext.cat([one("int4 64").to(BF16), one("int4")]), ValueError, "group=128"),
        (lambda: tl_ext.cat([one("int8"), one("static int8")]), ValueError, "static=True"),
        (lambda: tl_ext.cat([one(), one().to("meta")]), ValueError, "on cpu and meta"),
        (lambda: tl_ext.cat([one("block", 100), one("block")]), ValueError, "128 rows share a scale"),
        (lambda: tl_ext.cat([one("int4 act-order", k=256) for _ in "ab"]), ValueError, "g_idx differ"),
        (lambda: tl_ext.cat([one(gated=True)] * 2), ValueError, "no gated weights"),
        (lambda: tl_ext.cat([one()] * 3, gated=True), ValueError, r"a gate and an up of one N, not .*\[8, 8, 8\]"),
        (lambda: tl_ext.cat([one(), one(n=9)], gated=True), ValueError, "a gate and an up of one N"),
        (lambda: tl_ext.cat([one(), one()], gated=1), TypeError, "True or False"),
        (lambda: tl_ext.cat([one(), tl_ext.stack([one()])]), ValueError, "experts=1"),
        (lambda: tl_ext.stack([one(), one(n=9)]), ValueError, "n=9"),
        (lambda: tl_ext.stack([one(), one(gated=True)]), ValueError, "gated=True"),
        (lambda: tl_ext.stack([tl_ext.stack([one()])]), ValueError, r"weights of \[N, K\]"),
        (lambda: one()[0], TypeError, r"only a weight of \[E, N, K\]"),
        (lambda: tl_ext.stack([one()])[1], IndexError, "no expert 1 among 1"),
        (lambda: tl_ext.stack([one()])[1:], IndexError, "none of the 1 experts"),
        (lambda: one("bf16", 7, gated=True), ValueError, "N cannot be 7"),
        (lambda: one(n=7, gated=True), ValueError, "N cannot be 7"),
        (lambda: tl_ext.pack(random(0, 8, 8)), ValueError, "E above 0"),
        (lambda: tl_ext.linear(random(1, 128), tl_ext.stack([one()])), ValueError, r"takes a weight of \[N, K\]"),
        (lambda: tl_ext.nn.Linear.from_packed(tl_ext.stack([one()])), ValueError, r"a weight of \[N, K\]"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
