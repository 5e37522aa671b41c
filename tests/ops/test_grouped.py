"""`grouped_linear`."""

from itertools import accumulate, product

import pytest
import torch
from calls import BF16, assert_product, native, on_one_target, random, sampled_on
from cases import one_in, sampled
from experts import INNER, E, H, assert_runs, stacked, tokens_for
from schemes import DECODED, ONE_OF_EACH

import tl_ext
from tl_ext.ops import grouped

COUNTS = [3, 0, 150, 1, 64, 17]


def offsets(counts):
    return torch.tensor(list(accumulate(counts)), dtype=torch.int32)


def run(w, counts=COUNTS, spare=0, activation=None):
    x, bias, offs = tokens_for(w, sum(counts) + spare), random(*w.shape[:2]), offsets(counts)
    got = tl_ext.grouped_linear(x, w, offs, bias, activation=activation)
    assert (got.shape, got.dtype) == ((len(x), w.shape[1] // (1 + w.gated)), x.dtype)
    assert_runs(got, x, w, offs.tolist(), bias, activation)
    assert not got[sum(counts) :].any()


KINDS = "bf16", *ONE_OF_EACH, *DECODED, "int4 act-order", "static int8"


@pytest.mark.parametrize(("kind", "gated"), sampled(product(KINDS, (False, True)), [("bf16", False)]))
def test_formats(place, kind, gated):
    run(stacked(kind, E, H * (1 + gated), INNER, gated), spare=5, activation="gelu")


@on_one_target
@pytest.mark.parametrize("counts", [[0] * E, [0] * 5 + [9], [1] * E])
@pytest.mark.parametrize("spare", [0, 40])
def test_runs(place, counts, spare):
    run(stacked("bf16", E, H, INNER), counts, spare)


@sampled_on("gfx942")
@pytest.mark.parametrize(("n", "k"), one_in(2, [(131, 77), (1, 1)]))
def test_odd_sizes(place, n, k):
    run(stacked("bf16", E, n, k), spare=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "out"), [("int8", torch.int32), ("fp8", BF16), ("bfloat16", torch.float32)])
def test_other_dtypes(place, dtype, out):
    weight, x, ends = random(E, H, INNER, dtype=native(dtype)), random(240, INNER, dtype=native(dtype)), offsets(COUNTS)
    got = tl_ext.grouped_linear(x, tl_ext.pack(weight), ends, out_dtype=out)
    assert got.dtype == out and not got[ends[-1] :].any()
    for expert, (count, end) in enumerate(zip(COUNTS, ends.tolist(), strict=True)):
        assert_product(got[end - count : end], x[end - count : end], weight[expert].T)


BAD_OFFSETS = [[1, 2, 1, 3, 4, 5], [-1, 0, 1, 2, 3, 4], [1, 2, 3, 4, 5, 11], [2**31 - 1, -(2**31), 0, 0, 0, 0]]


@pytest.mark.parametrize("offs", BAD_OFFSETS)
def test_bad_offsets_give_nan(place, offs, monkeypatch):
    arguments = random(10, INNER), stacked("bf16", E, H, INNER), torch.tensor(offs, dtype=torch.int32)
    if arguments[0].is_cpu:
        with pytest.raises(ValueError, match="offs must never fall, and must lie from 0 to M = 10"):
            tl_ext.grouped_linear(*arguments)
    monkeypatch.setattr(grouped, "_refuse_disorder", lambda offs, m: None)
    assert tl_ext.grouped_linear(*arguments).isnan().all()


def test_bad_input_is_refused():
    with tl_ext.emulation("sm_80"):
        usual = {"x": random(10, INNER), "w": stacked("bf16", E, H, INNER), "offs": offsets([1] * E)}
        for changes, error, message in [
            ({"w": usual["w"][0]}, ValueError, r"w must be \[E, N, K\]"),
            ({"w": tl_ext.pack(random(E, H, 0))}, ValueError, "an N and a K above 0"),
            ({"x": random(10, H)}, ValueError, rf"x must be \[M, {INNER}\]"),
            ({"x": random(1, INNER).expand(2**27 + 1, -1)}, ValueError, "M may be 134217728 at most"),
            ({"x": random(10, INNER, dtype=torch.int8), "w": stacked("int8", E, H, INNER)}, TypeError, "x itself"),
            ({"offs": usual["offs"].long()}, TypeError, "offs must be int32"),
            ({"offs": offsets([0] + [1] * E)}, ValueError, rf"offs must be \[{E}\], with the end"),
            ({"bias": random(H)}, ValueError, rf"the bias must be \[{E}, {H}\]"),
            ({"activation": "swiglu_oai"}, ValueError, "needs a gated weight"),
        ]:
            with pytest.raises(error, match=message):
                tl_ext.grouped_linear(**usual | changes)
