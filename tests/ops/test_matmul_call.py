"""tl_ext.matmul beside torch.matmul, emulated and on a GPU."""

import pytest
import torch
from calls import BF16, assert_product, layer, native, on_one_target, poisoned, random, sampled_on

import tl_ext
from tl_ext.ops import tensors

M, N, K = 48, 80, 208


def transposed(x):
    return x.mT.contiguous().mT


def checked(a, b, dtype=BF16):
    out = poisoned(*(a.double() @ b.double()).shape, dtype=dtype)
    assert tl_ext.matmul(a, b, out=out) is out
    assert_product(out, a, b)


@sampled_on("sm_90a")
@pytest.mark.parametrize(
    ("dtype", "a_transposed", "b_transposed"),
    [
        ("bfloat16", False, False),
        ("bfloat16", True, True),
        ("int8", False, True),
        ("fp8", True, False),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("float16", False, True),
                ("float16", True, False),
                ("int8", False, False),
                ("fp8", False, True),
            ]
        ),
    ],
)
def test_transposed_views_are_not_copied(place, dtype, a_transposed, b_transposed, monkeypatch):
    monkeypatch.delattr(tensors, "padded")
    a, b = random(3, M, K, dtype=native(dtype)), random(3, K, N, dtype=native(dtype))
    out = {"int8": torch.int32, "float16": torch.float16}.get(dtype, BF16)
    checked(transposed(a) if a_transposed else a, transposed(b) if b_transposed else b, out)


@on_one_target
def test_shapes_follow_torch(place):
    for left, right in [
        ((K,), (K,)),
        ((K,), (K, N)),
        ((M, K), (K,)),
        ((2, M, K), (K,)),
        ((K,), (2, K, N)),
        ((2, 3, M, K), (K, N)),
        ((M, K), (2, 3, K, N)),
        ((1, M, K), (3, K, N)),
        ((2, 1, M, K), (3, K, N)),
        ((1, K), (K, 1)),
        ((2, 0, K), (K, N)),
        ((0, M, K), (1, K, N)),
        ((M, 0), (0, N)),
    ]:
        checked(random(*left), random(*right))


@sampled_on("gfx942")
def test_ragged_and_scattered_operands(place):
    checked(random(2, 67, 99), random(2, 99, 35))
    checked(random(2, M, 3, K).transpose(1, 2), random(M * K + 1)[1:].view(K, M))
    checked(random(M, 3, K).transpose(0, 1), random(N, 3, K).permute(1, 2, 0))
    checked(random(1, M, K).expand(3, M, K), random(1, 1, N).expand(3, K, N))
    square = random(K, K)
    checked(square, square[:N].T)


@sampled_on("gfx942")
def test_a_long_k_under_few_tiles(place):
    checked(random(16, 16384), random(32, 16384).T)


@on_one_target
def test_a_strided_out(place):
    for a, b, index in [
        (random(2, M, K), random(2, K, N), (..., slice(8, N + 8))),
        (random(2, M, K), random(2, K, N), (slice(None), slice(M), slice(N))),
        (random(2, M, K), random(K), (slice(None), slice(M), 3)),
    ]:
        whole = poisoned(2, M + 2 * (len(index) == 3), 2 * N)
        assert_product(tl_ext.matmul(a, b, out=whole[index]), a, b)
        assert whole.isnan().sum() == whole.numel() - whole[index].numel()


@on_one_target
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda a: (a.float(), a.float(), None), TypeError, "float16, bfloat16, int8 or fp8"),
        (lambda a: (a, a.half(), None), TypeError, "one dtype"),
        (lambda a: (a, a[:8], None), ValueError, "cannot multiply"),
        (lambda a: (a, a[0, 0], None), ValueError, "cannot multiply"),
        (lambda a: (a.expand(2, M, M), a.expand(3, M, M), None), ValueError, "do not broadcast"),
        (lambda a: (a, layer(M, M)[1], None), TypeError, "goes to tl_ext.linear"),
        (lambda a: (a.clone(), a, a), ValueError, "out overlaps b"),
        (lambda a: (a, a.to("meta"), None), ValueError, "one device"),
    ],
)
def test_bad_arguments(place, arguments, error, message):
    a, b, out = arguments(random(M, M))
    with pytest.raises(error, match=message):
        tl_ext.matmul(a, b, out=out)
