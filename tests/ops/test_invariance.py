"""Batch invariance. Outputs are fp32 where they can be, since rounding to 16 bits hides most changes of order."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest
import torch
from calls import BF16, K, N, assert_product, bits, native, on_gpus, on_one_target, random
from cases import one_in, sampled
from schemes import KINDS, PLAIN, activations, assert_linear, by_the_rule, quantizes_x, weight

import tl_ext
from tl_ext.bench.calls import PackedCase
from tl_ext.gemm import GemmConfig
from tl_ext.gemm.heuristics import candidates, invariant, tuning
from tl_ext.intrinsics.isa import TARGETS
from tl_ext.ops import mode
from tl_ext.ops.layer import Layer
from tl_ext.ops.linear import forget_choices
from tl_ext.runtime import launcher

FP32, EVERY_KIND = torch.float32, [*PLAIN, *KINDS]
FEW_ROWS = 1, 17, 70
MANY_ROWS = *range(1, 34), *range(40, 1100, 23), 64, 128, 129, 256, 257, 512, 1024, 2048, 2500, 4099
exhaustive = pytest.mark.exhaustive
everywhere = pytest.mark.parametrize(
    "place",
    [
        *(pytest.param(target, marks=exhaustive) for target in ("sm_89", "sm_90a", "gfx942")),
        *(pytest.param(gpu, marks=getattr(pytest.mark, gpu)) for gpu in ("cuda", "rocm")),
    ],
    indirect=True,
)


@pytest.fixture(autouse=True)
def invariant_mode():
    forget_choices()
    with tl_ext.set_batch_invariant(True):
        yield
    forget_choices()


def rows_on(place):
    return MANY_ROWS if place in ("cuda", "rocm") else FEW_ROWS


def varying(call, x, rows):
    """The values of M at which some rows, drawn at random, lack the bits that they have among all of x."""
    whole, picks = call(x), [torch.randperm(len(x))[:m] for m in rows]
    return [len(pick) for pick in picks if not torch.equal(bits(call(bits(x)[pick].view(x.dtype))), bits(whole[pick]))]


def fused(w, activation="silu", out_dtype=FP32):
    return partial(tl_ext.linear, w=w, bias=random(w.shape[0]), activation=activation, out_dtype=out_dtype)


LAYERS = (1024, 8192), (6144, 4096)


@on_gpus
@pytest.mark.parametrize(
    ("kind", "shape"),
    sampled(product(EVERY_KIND, LAYERS), [("int4", LAYERS[1])]),
    ids=str,
)
def test_linear_on_a_models_layers(place, kind, shape):
    x = activations(w := weight(kind, *shape), max(MANY_ROWS))
    for activation, dtype in [(None, FP32), ("gelu", FP32), ("silu", BF16)]:
        tl_ext.warmup(w, out_dtype=dtype)
        assert not varying(fused(w, activation, dtype), x, MANY_ROWS), (activation, dtype)


@everywhere
@pytest.mark.parametrize("kind", sampled(product(EVERY_KIND), [("bf16",), ("nvfp4",)]))
def test_linear_on_a_ragged_layer(place, kind):
    x = activations(w := weight(kind, N + 1, K), max(rows_on(place)))
    call = fused(w)
    assert not varying(call, x, rows_on(place))
    if kind != "plain int8":  # Its sums are rounded to fp32, which its bound does not allow for.
        assert_linear(call(x), x, w, call.keywords["bias"], "silu")
    if quantizes_x(w):
        values, scales = by_the_rule(x, w)
        assert torch.equal(call(values[-3:], x_scale=scales[-3:]), call(x)[-3:])


@pytest.mark.parametrize(
    ("place", "kind"), sampled(product(TARGETS, EVERY_KIND), [("sm_89", "block")]), indirect=["place"]
)
def test_a_familys_tiles_give_the_same_bits(place, kind, monkeypatch):
    """A layer that is small enough to emulate would take few of them. So this forces the smallest of each depth."""
    x = activations(w := weight(kind, 40, K), 20)
    call, results = fused(w), []
    for rank in (lambda tile: tile[::-1], lambda tile: (-tile[2], -tile[0], tile[1])):

        def choose(layer, m, rank=rank):
            whole = (each for each in invariant(layer.desc, candidates(layer.desc)) if each.splits == 1)
            return min(whole, key=lambda each: rank(each.tile))

        forget_choices()
        monkeypatch.setattr(Layer, "choose", choose)
        results.append(call(x))
    assert results[0].isfinite().all() and torch.equal(*results)


@exhaustive
@pytest.mark.parametrize("place", ["sm_90a", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_only_this_mode_is_invariant(place):
    x = activations(w := weight("bf16", *((1024, 8192) if place == "cuda" else (256, 4096))), max(rows_on(place)))
    for is_on in (False, True):
        with tl_ext.set_batch_invariant(is_on):
            assert bool(varying(fused(w), x, rows_on(place)[::2])) != is_on


@everywhere
@pytest.mark.parametrize("dtype", one_in(2, ["fp8", "bfloat16"]))
def test_matmul(place, dtype):
    rows, (n, k) = rows_on(place), (1024, 4096) if place in ("cuda", "rocm") else (48, 528)
    a, b = random(max(rows), k, dtype=native(dtype)), random(k, n, dtype=native(dtype))
    matmul = partial(tl_ext.matmul, out_dtype=FP32)
    assert_product(expected := matmul(a, b), a, b)
    assert not varying(lambda a: matmul(a, b), a, rows[::2])
    ways = (lambda x: x), (lambda x: x.mT.contiguous().mT)
    for left, right, batches in product(ways, ways, (1, 4)):
        got = matmul(left(a[:64].view(batches, -1, k)), right(b.expand(batches, k, n).contiguous()))
        assert torch.equal(got.view(64, n), expected[:64])


@everywhere
@pytest.mark.parametrize("r", [16, 33, 72])
def test_monarch_in_the_default_mode(place, r):
    x, w1, w2 = random(70, r * r), random(r, r, r), random(r, r, r)
    with tl_ext.set_batch_invariant(False):
        assert not varying(lambda x: tl_ext.monarch(x, w1, w2), x, (1, 64, 65))


@everywhere
@pytest.mark.parametrize("kind", one_in(3, ["bf16", "int4 64", "fp8"]))
def test_the_gradient_of_x(place, kind):
    """It is a `linear` and a `matmul`, which are tried at many Ms above. Here each M may build two kernels in turn."""
    is_gpu = place in ("cuda", "rocm")
    x = activations(w := weight(kind, *((4096, 1024) if is_gpu else (K, 64))), max(rows_on(place)))
    call = fused(w, "silu" if is_gpu else "relu")

    def gradient(x):
        y = call(x := x.detach().requires_grad_())
        return torch.autograd.grad(y, x, y.detach())[0]

    assert not varying(gradient, x, (1, 70, 600) if is_gpu else (1, 70))


@everywhere
def test_compiled_code_follows_the_mode(place):
    torch.compiler.reset()
    x = activations(w := weight("bf16", 32, 2048), 2)
    call, backend = fused(w), "inductor" if place in ("cuda", "rocm") else "eager"

    def within(x, is_on):
        with tl_ext.set_batch_invariant(is_on):
            return call(x)

    whole = torch.compile(lambda x: call(x), fullgraph=True, backend=backend)
    broken = torch.compile(within, backend=backend)
    assert not torch.equal(within(x, False), within(x, True))
    for is_on in (False, True):
        assert torch.equal(broken(x, is_on), within(x, is_on)) and mode.is_invariant
        with tl_ext.set_batch_invariant(is_on):
            assert torch.equal(whole(x), call(x))


@exhaustive
@on_one_target
def test_warmup_builds_what_the_mode_needs(place):
    tl_ext.warmup(w := weight("bf16", N, K))
    builds = launcher.cache_info().misses
    for m in (1, 16, 100, 300):
        tl_ext.linear(random(m, K), w)
    assert launcher.cache_info().misses == builds


def test_only_winners_of_the_family_are_used():
    inside, outside = (GemmConfig("tiled", (32, 96, 64), (2, 2), 3, splits) for splits in (1, 2))
    with tl_ext.emulation("sm_80"):
        case = PackedCase(1, N, K, "bf16")
        tuning.add([tuning.Winner(case.layer.key, *each) for each in [(8, inside), (64, outside)]], tuning.location())
        forget_choices()
        assert case.layer.choose(8) == inside and case.layer.choose(64).splits == 1
        with tl_ext.set_batch_invariant(False):
            assert case.layer.choose(64) == outside


def test_it_is_a_call_and_a_context_for_all_threads():
    with pytest.raises(KeyError), tl_ext.set_batch_invariant(False):
        raise KeyError
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: mode.is_invariant).result()
        pool.submit(tl_ext.set_batch_invariant, False).result()
    assert not mode.is_invariant


def test_as_a_decorator_it_is_refused_and_changes_nothing():
    with pytest.raises(TypeError, match="with statement"):
        tl_ext.set_batch_invariant(False)(print)
    assert mode.is_invariant


@pytest.mark.parametrize("value", [1, "False", None, torch.tensor(False)], ids=repr)
def test_it_takes_only_a_bool(value):
    with pytest.raises(TypeError, match="True or False"):
        tl_ext.set_batch_invariant(value)
    assert mode.is_invariant is True
