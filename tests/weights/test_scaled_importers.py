"""from_fp8_block and from_aiter: against files that their formats' makers wrote, and on bad input."""

from functools import partial

import pytest
import torch
from importing import (
    BF16,
    FN,
    FNUZ,
    FP16,
    HOPPER,
    assert_same,
    eight_bit,
    every_target,
    refused,
    valid,
    written,
)

import tl_ext

pytestmark = pytest.mark.filterwarnings("error")


def by_blocks(values, scales):
    rows, cols = (torch.arange(extent) // 128 for extent in values.shape)
    return values.float() * scales.float()[rows][:, cols]


def aiter(weight, rows=16):
    n, k = weight.shape
    blocks = weight.view(torch.uint8).reshape(n // rows, rows, -1, 16).transpose(1, 2)
    return blocks.reshape(n, k * weight.itemsize).view(weight.dtype)


@pytest.mark.parametrize("target", [HOPPER, "gfx942", "sm_80"])
def test_fp8_blocks_as_their_makers_read_them(target, device):
    tensors, expected = written("fp8-block", device)
    assert_same(tl_ext.from_fp8_block(**tensors, target=target).unpack(torch.float32)[: len(expected)], expected)


@pytest.mark.parametrize(("name", "rows"), [("bf16", 16), ("fp8", 16), ("int8", 32)])
def test_what_aiter_shuffled(name, rows, device):
    tensors, expected = written(f"aiter-{name}", device)
    assert_same(tl_ext.from_aiter(**tensors, layout=(rows, 16), target="gfx942").unpack(), expected)
    assert_same(aiter(expected, rows), tensors["weight"])


@every_target
@pytest.mark.parametrize("dtype", [FN, FNUZ])
@pytest.mark.parametrize("scale_dtype", [torch.float32, BF16, torch.float8_e8m0fnu])
@pytest.mark.parametrize(("n", "k"), [(256, 256), (130, 300), (5, 7)])
def test_fp8_blocks(target, dtype, scale_dtype, n, k, device):
    values = eight_bit(n, k, FN).float().to(dtype)
    scales = torch.randn(-(-n // 128), -(-k // 128)).to(scale_dtype)
    weight = tl_ext.from_fp8_block(values, scales, target=target)
    assert weight.scheme == "w8a8_fp8_block"
    assert_same(weight.unpack(torch.float32), by_blocks(values, scales))
    assert_same(weight.unpack(), by_blocks(values, scales).to(BF16))


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "gfx90a", "gfx1100"])
@pytest.mark.parametrize("dtype", [FN, FNUZ])
def test_fp8_on_a_target_without_it(target, dtype, device):
    values, blocks, rows = eight_bit(144, 288, dtype), torch.randn(2, 3), torch.randn(144, 1)
    for weight, expected in [
        (tl_ext.from_fp8_block(values, blocks, target=target), by_blocks(values, blocks)),
        (tl_ext.from_aiter(aiter(values), blocks, target=target), by_blocks(values, blocks)),
        (tl_ext.from_aiter(aiter(values), rows, target=target), values.float() * rows),
    ]:
        assert weight.scheme == "w8a16_fp8"
        assert_same(weight.unpack(torch.float32), expected)


@every_target
def test_every_e4m3fn_number_survives(target, device):
    codes = torch.arange(256, dtype=torch.int32).to(torch.uint8)
    values, scales = codes[codes & 127 != 127].view(FN).reshape(2, 127), torch.randn(1, 1)
    assert_same(tl_ext.from_fp8_block(values, scales, target=target).unpack(torch.float32), values.float() * scales)


@pytest.mark.parametrize(("dtype", "target"), [(FP16, HOPPER), (BF16, "gfx942"), (torch.int8, HOPPER), (FN, HOPPER)])
@pytest.mark.parametrize("rows", [16, 32])
def test_aiter_without_a_scale_is_pack(dtype, target, rows, device):
    plain = eight_bit(64, 96, dtype)
    weight, packed = (
        tl_ext.from_aiter(aiter(plain, rows), layout=(rows, 16), target=target),
        tl_ext.pack(plain, target=target),
    )
    assert all(torch.equal(tensor, packed.state_dict()[key]) for key, tensor in weight.state_dict().items())


@pytest.mark.parametrize(
    ("dtype", "target", "scheme"),
    [(torch.int8, HOPPER, "w8a8_int8"), (FN, HOPPER, "w8a8_fp8"), (FNUZ, "gfx942", "w8a8_fp8")],
)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (144,), (144, 1)])
def test_aiter_with_a_scale_for_rows(dtype, target, scheme, shape, device):
    plain, scale = eight_bit(144, 96, dtype), torch.randn(shape)
    weight = tl_ext.from_aiter(aiter(plain), scale, target=target)
    assert weight.scheme == scheme
    assert_same(weight.unpack(torch.float32), plain.float() * scale.reshape(-1, 1))


@pytest.mark.parametrize(("n", "k", "blocks"), [(144, 288, (2, 3)), (16, 32, (1, 1)), (16, 2048, (1, 16))])
def test_aiter_with_a_scale_for_blocks(n, k, blocks, device):
    plain, scale = eight_bit(n, k, FNUZ), torch.randn(blocks)
    weight = tl_ext.from_aiter(aiter(plain), scale, target="gfx942")
    assert weight.scheme == "w8a8_fp8_block"
    assert_same(weight.unpack(torch.float32), by_blocks(plain, scale))


def padded_by_aiter(plain, k):
    padded = torch.nn.functional.pad(plain.view(torch.uint8), (0, (k - plain.shape[1]) * plain.itemsize))
    weight = aiter(padded.view(plain.dtype))
    weight.is_shuffled, weight.aiter_original_k, weight.aiter_padded_k = True, plain.shape[1], k
    return weight


@pytest.mark.parametrize(("k", "padded"), [(96, 128), (101, 512), (200, 256), (256, 256)])
def test_aiter_drops_the_columns_that_it_added(k, padded, device):
    for dtype in BF16, torch.int8, FN:
        plain = eight_bit(144, k, dtype)
        assert_same(tl_ext.from_aiter(padded_by_aiter(plain, padded), target=HOPPER).unpack(), plain)
    for shape in (), (144,), (144, 1), (2, -(-k // 128)), (2, padded // 128):
        scale = torch.randn(shape)
        expected = by_blocks(plain, scale) if shape[:1] == (2,) else plain.float() * scale.reshape(-1, 1)
        weight = tl_ext.from_aiter(padded_by_aiter(plain, padded), scale, target=HOPPER)
        assert_same(weight.unpack(torch.float32), expected)


@pytest.mark.parametrize(
    ("note", "value"),
    [
        *(("aiter_original_k", value) for value in (0, 64, 129, 96.0)),
        ("aiter_padded_k", 256),
        ("is_shuffled", False),
        ("aiter_shuffle_is_guinterleave", True),
        ("gate_up_interleave", True),
    ],
)
def test_notes_of_aiter_that_rule_out_our_reading(note, value):
    setattr(weight := padded_by_aiter(eight_bit(32, 96, BF16), 128), note, value)
    refused("aiter", ValueError, f"^weight.*{note}", {"weight": weight})


@pytest.mark.parametrize(("form", "name"), [("fp8", "weight"), ("fp8", "weight_scale_inv"), ("aiter", "scale")])
def test_a_shuffled_tensor_where_a_plain_one_belongs(form, name):
    tensors = valid(form)
    tensors[name].is_shuffled = True
    refused(form, ValueError, f"^{name}.is_shuffled", tensors)


def test_a_shuffled_weight_is_not_packed_as_a_plain_one():
    weight = padded_by_aiter(eight_bit(32, 128, BF16), 128)
    for packer in tl_ext.pack, partial(tl_ext.quantize, scheme="w4a16"):
        with pytest.raises(ValueError, match="from_aiter"):
            packer(weight, target=HOPPER)


def test_fp8_scales_that_divide():
    plain = torch.randn(128, 128) / 50
    scale = 448 / plain.abs().max().reshape(1, 1)
    tensors = {"weight": (plain * scale).clamp(-448, 448).to(FN), "weight_scale_inv": scale}
    refused("fp8", ValueError, "^weight_scale_inv .* divides; pass its reciprocal", tensors)


@pytest.mark.parametrize("form", ["fp8", "aiter"])
@pytest.mark.parametrize(("dtype", "byte"), [(FN, 0x7F), (FN, 0xFF), (FNUZ, 0x80)])
def test_a_nan_in_an_fp8_weight(form, dtype, byte, device):
    weight = eight_bit(32, 256, dtype)
    weight.view(torch.uint8)[3, 200] = byte
    refused(form, ValueError, "^weight holds a NaN", weight=weight)


def test_scales_of_other_blocks():
    for shape in (2, 1), (1, 4), (32, 1), (2,):
        refused("fp8", ValueError, r"^weight_scale_inv .* should be \[1, 2\]", weight_scale_inv=torch.randn(shape))
    for shape in (2, 1), (1, 32), (16,):
        refused("aiter", ValueError, r"^scale .* \[32, 1\] for its rows, or \[1, 2\]", scale=torch.randn(shape))
    refused("aiter", ValueError, "^scale .* for its rows$", weight=eight_bit(32, 256, torch.int8))
    refused("aiter", TypeError, "^weight must be int8 or", weight=eight_bit(32, 256, BF16))


def test_a_layout_that_aiter_cannot_have_used():
    for shape, layout in ((24, 256), (16, 16)), ((32, 240), (16, 16)), ((48, 256), (32, 16)), ((32, 248), (16, 4)):
        refused("aiter", ValueError, "^weight is .* cannot have shuffled", weight=eight_bit(*shape, FN), layout=layout)
    refused("aiter", TypeError, "^layout must be", layout=16)
    tensors = valid("aiter")
    tensors["weight"].aiter_shuffle_layout = 32, 16
    refused("aiter", ValueError, r"pass layout=\(32, 16\)", tensors)
