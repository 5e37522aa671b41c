"""shuffle_weight and its inverse."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tl_ext import shuffle_weight, unshuffle_weight
from tl_ext.intrinsics.isa.targets import TARGETS

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2]
ORDERS = st.sampled_from([{"target": "sm_90a"}, {"target": "gfx950"}, {"layout": (16, 32)}, {"layout": (3, 5)}])
EXTENTS = st.integers(1, 150)


def random_bits(shape, dtype, device="cpu"):
    """NaNs too."""
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(0, 256, (shape[0], shape[1] * dtype.itemsize), dtype=torch.uint8, generator=generator)
    return raw.to(device).view(dtype)


def bits(x):
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.itemsize])


@given(EXTENTS, EXTENTS, st.sampled_from(DTYPES), st.sampled_from([1, 2]), st.booleans(), ORDERS)
def test_unshuffle_gives_back_every_bit_and_the_padding_is_zero(n, k, dtype, k_pack, is_transpose, order):
    x, options = random_bits((n, k), dtype), {"k_pack": k_pack, "is_transpose": is_transpose, **order}
    shuffled = shuffle_weight(x, **options)
    assert shuffled.is_contiguous()
    assert shuffled.dtype == dtype
    assert bits(shuffled).count_nonzero() == bits(x).count_nonzero()
    assert torch.equal(bits(unshuffle_weight(shuffled, x.shape, **options)), bits(x))


@pytest.mark.parametrize("is_transpose", [False, True])
@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1::2, 3::3], lambda x: x[:1].expand(9, -1), lambda x: x.requires_grad_()]
)
def test_any_strides(view, is_transpose):
    x = view(torch.randn(64, 128).half())
    first, second = (shuffle_weight(w, is_transpose=is_transpose, target="sm_80") for w in (x, x.clone().contiguous()))
    assert torch.equal(first, second)


def test_the_result_is_a_copy():
    x = torch.ones(8, 32).half()
    shuffled = shuffle_weight(x, is_transpose=True, target="sm_80")
    unshuffle_weight(shuffled, x.shape, is_transpose=True, target="sm_80").zero_()
    assert shuffled.all()
    shuffled.zero_()
    assert x.all()


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
def test_nvidias_order_is_blocks_of_8_rows_in_the_64_byte_swizzle(dtype):
    x = random_bits((16, 128 // dtype.itemsize), dtype)
    shuffled = shuffle_weight(x, is_transpose=True, target="sm_90a").view(torch.uint8)
    assert shuffled.shape == (2, 2, 512)
    for n, byte in product(range(16), range(128)):
        offset = n % 8 * 64 + (byte % 64 ^ n % 8 // 2 * 16)
        assert shuffled[n // 8, byte // 64, offset] == x.view(torch.uint8)[n, byte]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
def test_different_orders_never_share_a_shape(dtype):
    x, seen = random_bits((256, 256), dtype), {}
    for target, k_pack, is_transpose in product(TARGETS, [1, 2], [False, True]):
        shuffled = bits(shuffle_weight(x, k_pack=k_pack, is_transpose=is_transpose, target=target))
        assert shuffled.shape != x.shape
        assert torch.equal(seen.setdefault(shuffled.shape, shuffled), shuffled)


@pytest.mark.parametrize("k_pack", [1, 2])
@pytest.mark.parametrize(("dtype", "layout"), [(torch.int8, (16, 32)), (torch.float16, (16, 16))])
def test_a_layout_gives_tilelangs_convention_and_gfx942_reads_it(dtype, layout, k_pack):
    x, (rows, depth) = random_bits((128, 192), dtype), layout
    for is_transpose, (down, across) in [(True, (rows, depth * k_pack)), (False, (depth * k_pack, rows))]:
        expected = bits(x).view(128 // down, down, 192 // across, across).permute(0, 2, 1, 3)
        assert torch.equal(bits(shuffle_weight(x, layout, k_pack, is_transpose)), expected)
        assert torch.equal(bits(shuffle_weight(x, None, k_pack, is_transpose, target="gfx942")), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float8_e4m3fn])
def test_the_gpu_gives_the_same_bytes(dtype):
    x = random_bits((77, 200), dtype, "cuda")
    shuffled = shuffle_weight(x.T, target="sm_90a")
    assert shuffled.is_cuda
    assert torch.equal(bits(shuffled).cpu(), bits(shuffle_weight(x.T.cpu(), target="sm_90a")))
    assert torch.equal(bits(unshuffle_weight(shuffled, (200, 77), target="sm_90a")), bits(x.T))


X = torch.zeros(64, 64).half()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: shuffle_weight([[1]], target="sm_80"), TypeError, "torch tensor"),
        (lambda: shuffle_weight(X.double(), target="sm_80"), ValueError, "float64"),
        (lambda: shuffle_weight(X.to(torch.float8_e5m2), target="sm_80"), ValueError, "sm_89"),
        (lambda: shuffle_weight(X, k_pack=3, target="sm_80"), ValueError, "k_pack"),
        (lambda: shuffle_weight(X, layout="rows", target="sm_80"), TypeError, "layout"),
        (lambda: shuffle_weight(shuffle_weight(X, target="sm_80"), target="sm_80"), ValueError, "shuffled already"),
        (lambda: unshuffle_weight(X, (64, 64), target="sm_80"), ValueError, "shuffles to"),
        (lambda: unshuffle_weight(X, 64, target="sm_80"), ValueError, "two extents"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
