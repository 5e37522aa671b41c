"""The importers: against files that each format's makers wrote, against each other, and on bad input."""

from functools import partial
from pathlib import Path

import pytest
import torch
from checkpoints import IMPORTERS, overwritten, saved_as, words
from safetensors.torch import load_file

import tl_ext

FILES = Path(__file__).parents[1] / "checkpoints"
FP16, BF16, FN, FNUZ = torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz
HOPPER = "sm_90a"
ORDERED = ["gptq-1", "gptq-2", "compressed"]

pytestmark = pytest.mark.filterwarnings("error")
every_form = pytest.mark.parametrize("form", IMPORTERS)
every_target = pytest.mark.parametrize("target", [HOPPER, "gfx942"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    with torch.device(request.param):
        yield request.param


def written(name, device="cpu"):
    tensors = load_file(FILES / f"{name}.safetensors", device=device)
    return tensors, tensors.pop("expected")


def int4(n=16, k=256, count=2, dtype=FP16):
    """Codes, scales of both signs, and zeros."""
    return torch.randint(16, (n, k)), torch.randn(n, count).to(dtype), torch.randint(16, (n, count))


def dequantised(codes, scales, zeros, groups):
    return ((codes - (8 if zeros is None else zeros[:, groups])) * scales.double()[:, groups]).to(scales.dtype)


def imported(form, tensors, **options):
    return IMPORTERS[form](**tensors, **{"target": HOPPER} | options)


def eight_bit(n, k, dtype):
    return (torch.randn(n, k) * 40).clamp(-127, 127).to(dtype)


def by_blocks(values, scales):
    rows, cols = (torch.arange(extent) // 128 for extent in values.shape)
    return values.float() * scales.float()[rows][:, cols]


def aiter(weight, rows=16):
    n, k = weight.shape
    blocks = weight.view(torch.uint8).reshape(n // rows, rows, -1, 16).transpose(1, 2)
    return blocks.reshape(n, k * weight.itemsize).view(weight.dtype)


def assert_same(actual, expected):
    assert (actual.dtype, actual.device) == (expected.dtype, expected.device)
    assert torch.equal(actual.double(), expected.double())


@every_target
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("gptq-1-autogptq", "gptq-1"),
        ("gptq-1-wrapped", "gptq-1"),
        ("gptq-2", "gptq-2"),
        ("awq", "awq"),
        *((f"compressed-{kind}", "compressed") for kind in ("symmetric", "asymmetric", "channel", "act-order")),
    ],
)
def test_int4_as_its_makers_read_it(name, form, target, device):
    tensors, expected = written(name, device)
    weight = imported(form, tensors, target=target)
    assert weight.scheme == "w4a16"
    assert_same(weight.unpack(), expected)


@every_target
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("gptq8-1-autogptq", "gptq-1"),
        ("gptq8-1-wrapped", "gptq-1"),
        ("gptq8-2", "gptq-2"),
        *((f"compressed8-{kind}", "compressed") for kind in ("symmetric", "asymmetric", "channel", "act-order")),
    ],
)
def test_int8_as_its_makers_read_it(name, form, target, device):
    tensors, expected = written(name, device)
    weight = imported(form, tensors, target=target)
    assert weight.scheme == "w8a16_int8"
    assert_same(weight.unpack(), expected)


@pytest.mark.parametrize("target", [HOPPER, "gfx942", "sm_80"])
def test_fp8_blocks_as_their_makers_read_them(target, device):
    tensors, expected = written("fp8-block", device)
    assert_same(tl_ext.from_fp8_block(**tensors, target=target).unpack(torch.float32)[: len(expected)], expected)


@pytest.mark.parametrize(("name", "rows"), [("bf16", 16), ("fp8", 16), ("int8", 32)])
def test_what_aiter_shuffled(name, rows, device):
    tensors, expected = written(f"aiter-{name}", device)
    assert_same(tl_ext.from_aiter(**tensors, layout=(rows, 16), target="gfx942").unpack(), expected)
    assert_same(aiter(expected, rows), tensors["weight"])


@every_form
@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("k", "size", "given"),
    [
        (256, 32, None),
        (256, 128, 128),
        (200, 64, 64),
        (192, 128, 128),
        (192, 96, 96),
        (480, 96, None),
        (640, 128, None),
        (352, 64, None),
        (64, 16, None),
        (72, 72, None),
        (72, 72, -1),
        (8, 128, 128),
    ],
)
def test_every_form_gives_the_same_weight(form, dtype, symmetric, k, size, given, device):
    codes, scales, zeros = int4(24, k, -(-k // size), dtype)
    zeros = None if symmetric else zeros
    weight = imported(form, saved_as(form, codes, scales, zeros), group_size=given)
    assert_same(weight.unpack(), dequantised(codes, scales, zeros, torch.arange(k) // size))


@pytest.mark.parametrize("form", ORDERED)
@pytest.mark.parametrize(("n", "k"), [(16, 192), (13, 165), (1, 130)])
@pytest.mark.parametrize("order", ["plain", "act-order", "uneven"])
def test_g_idx_gives_the_groups(form, n, k, order, device):
    groups = {"plain": torch.arange(k) // 128, "act-order": torch.randperm(k) // 128, "uneven": torch.randint(2, (k,))}
    parts = *int4(n, k), groups[order]
    for size in None, 128:
        assert_same(imported(form, saved_as(form, *parts), group_size=size).unpack(), dequantised(*parts))


def int8(n=16, k=256, count=2):
    return torch.randint(256, (n, k)), torch.randn(n, count).half(), torch.randint(1, 256, (n, count))


@pytest.mark.parametrize("form", ORDERED)
@pytest.mark.parametrize(("n", "k", "size"), [(16, 192, 128), (13, 165, 32), (1, 130, 130), (9, 3, 3)])
def test_8_bits_follow_from_the_shapes(form, n, k, size, device):
    parts = *int8(n, k, -(-k // size)), torch.randperm(k) // size
    weight = imported(form, saved_as(form, *parts, bits=8), group_size=size)
    assert weight.scheme == "w8a16_int8"
    assert_same(weight.unpack(), dequantised(*parts))


@pytest.mark.parametrize(("version", "other"), [(1, 2), (2, 1)])
def test_symmetric_8_bits_of_the_other_version(version, other):
    codes, scales, _ = int8()
    tensors = saved_as(f"gptq-{version}", codes, scales[:, :1], bits=8)
    assert_same(imported(f"gptq-{version}", tensors).unpack(), (codes - 128) * scales[:, :1])
    refused(f"gptq-{other}", ValueError, f"^qzeros holds the zero points of version {version}", tensors)


def test_8_bit_zero_points_that_autogptq_overwrote():
    codes, scales, zeros = int8(count=1)
    zeros[5] = 0
    tensors = saved_as("gptq-1", codes, scales, zeros, bits=8)
    assert_same(imported("gptq-1", tensors).unpack(), (codes - zeros) * scales)
    refused("gptq-1", ValueError, "^qzeros .* is 255s, as when AutoGPTQ", tensors, qzeros=overwritten(zeros, 8))


def test_8_bit_zero_points_in_bytes():
    (codes, scales, _), zeros = int8(count=1), torch.linspace(-128, 127, 16).to(torch.int8)[:, None]
    weight = tl_ext.from_compressed_tensors(words(codes, bits=8), scales, [16, 256], zeros, target=HOPPER)
    assert_same(weight.unpack(), (codes - 128 - zeros) * scales)


def test_version_1_carries_through_a_zero_point_of_0():
    codes, scales, _ = int4(8, 32, 1)
    zeros = torch.tensor([[0], [1], [0], [15], [8], [3], [9], [0]])
    tensors = saved_as("gptq-2", codes, scales, zeros) | {"qzeros": torch.tensor([[0xF827DEFF - 2**32]]).int()}
    assert_same(imported("gptq-1", tensors).unpack(), (codes - zeros) * scales)


def with_a_zero_point_of_0(n, place, count=2):
    codes, scales, _ = int4(n, 32 * count, count)
    zeros = torch.randint(5, 11, (n, count))
    zeros[place, 1] = 0
    return codes, scales, zeros, torch.arange(32 * count) // 32


@pytest.mark.parametrize(("n", "place"), [*((16, place) for place in range(8, 16)), (13, 8), (13, 11), (13, 12)])
def test_version_1_is_refused_where_a_neighbour_was_overwritten(n, place, device):
    parts = with_a_zero_point_of_0(n, place)
    tensors = saved_as("gptq-1", *parts)
    assert_same(imported("gptq-1", tensors).unpack(), dequantised(*parts))
    tensors["qzeros"] = overwritten(parts[2])
    if place == n - 1:
        assert_same(imported("gptq-1", tensors).unpack(), dequantised(*parts))
    else:
        refused("gptq-1", ValueError, "^qzeros .* AutoGPTQ has overwritten", tensors)


def test_what_autogptq_overwrote():
    refused("gptq-1", ValueError, "^qzeros .* AutoGPTQ has overwritten", written("gptq-1-overwritten")[0])


def test_a_borrow_that_looks_overwritten_needs_other_evidence():
    parts = with_a_zero_point_of_0(16, 6)
    parts[2][7, 1] = 1
    refused("gptq-1", ValueError, 'pass quantizer="gptqmodel"', saved_as("gptq-1", *parts))
    assert_same(imported("gptq-1", saved_as("gptq-1", *parts), quantizer="gptqmodel").unpack(), dequantised(*parts))
    refused("gptq-1", TypeError, "^quantizer must be", quantizer=True)
    padded = parts[0][:13], parts[1][:13], parts[2][:13], parts[3]
    parts[2][9, 0] = 0
    for each in parts, padded:
        assert_same(imported("gptq-1", saved_as("gptq-1", *each)).unpack(), dequantised(*each))


def test_zero_points_that_wrapped_without_borrowing(device):
    codes, scales, zeros, groups = with_a_zero_point_of_0(256, slice(2, None, 8), 8)
    zeros = zeros.masked_fill(zeros > 0, 7) + (zeros > 7)
    tensors = saved_as("gptq-1", codes, scales, zeros, groups)
    assert_same(imported("gptq-1", tensors).unpack(), dequantised(codes, scales, zeros, groups))
    refused("gptq-1", ValueError, "^qzeros .* did not borrow", tensors, qzeros=words((zeros.T - 1) % 16))


def rounded(weight, size=64):
    """To 16 steps between each group's least and greatest value."""
    groups = weight.unflatten(1, (-1, size))
    scales = (groups.amax(-1, keepdim=True) - groups.amin(-1, keepdim=True)) / 15
    zeros = (-groups.amin(-1, keepdim=True) / scales).round()
    codes = ((groups / scales).round() + zeros).clamp(0, 15).flatten(1)
    return codes.long(), scales[..., 0].half(), zeros[..., 0].long(), torch.arange(weight.shape[1]) // size


@pytest.mark.parametrize(("version", "other"), [(1, 2), (2, 1)])
def test_zero_points_of_the_other_version(version, other, device):
    symmetric = [(*int4(n)[:2], None, torch.arange(256) // 128) for n in (8, 13, 64)]
    for parts in *symmetric, rounded(torch.randn(64, 512)):
        tensors = saved_as(f"gptq-{version}", *parts)
        assert_same(imported(f"gptq-{version}", tensors).unpack(), dequantised(*parts))
        refused(f"gptq-{other}", ValueError, f"^qzeros holds the zero points of version {version}", tensors)


@pytest.mark.parametrize(("form", "zero"), [("gptq-1", 9), ("gptq-2", 7)])
def test_zero_points_that_only_resemble_the_other_versions(form, zero):
    tiny = *int4(8, 64, 1)[:2], torch.full((8, 1), zero), torch.zeros(64, dtype=torch.long)
    codes, scales, zeros, groups = *int4(64)[:2], torch.full((64, 2), zero), torch.arange(256) // 128
    centred = (torch.randn(64, 256) * 2 + zero).round().clamp(0, 15).long(), scales, zeros, groups
    but_one = codes, scales, zeros.index_fill(0, torch.tensor(5), 8), groups
    skewed = [rounded(torch.randn(64, 512) + mean) for mean in (-1, 1)]
    for parts in tiny, centred, but_one, *skewed:
        assert_same(imported(form, saved_as(form, *parts)).unpack(), dequantised(*parts))


def test_weight_g_idx_of_minus_ones_means_none(device):
    parts = int4()
    weight = imported("compressed", saved_as("compressed", *parts, torch.full((256,), -1)), group_size=128)
    assert_same(weight.unpack(), dequantised(*parts, torch.arange(256) // 128))


@pytest.mark.parametrize("shape", [(), (1,), (16, 1)])
def test_compressed_zero_points_in_bytes(shape, device):
    codes, scale, zero = int4()[0], torch.randn(shape).half(), torch.randint(-8, 8, shape, dtype=torch.int8)
    weight = tl_ext.from_compressed_tensors(words(codes), scale, [16, 256], zero, target=HOPPER)
    assert_same(weight.unpack(), (codes - 8 - zero) * scale)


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


CALLS = IMPORTERS | {"awq": partial(tl_ext.from_awq, group_size=128)}
CALLS |= {"fp8": tl_ext.from_fp8_block, "aiter": tl_ext.from_aiter}
every_call = pytest.mark.parametrize("form", CALLS)


def valid(form):
    if form in IMPORTERS:
        return saved_as(form, *int4(32), torch.randperm(256) // 128 if form in ORDERED else None)
    return {"weight": eight_bit(32, 256, FN), "scale" if form == "aiter" else "weight_scale_inv": torch.randn(1, 2)}


@every_call
@every_target
def test_inputs_are_neither_changed_nor_kept(form, target, device):
    tensors = valid(form)
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    weight = CALLS[form](**tensors, target=target)
    expected = weight.unpack()
    for name, tensor in tensors.items():
        assert torch.equal(tensor.view(torch.uint8), before[name].view(torch.uint8))
        tensor.view(torch.uint8).zero_()
    assert_same(weight.unpack(), expected)


@every_call
def test_strided_tensors_and_parameters(form, device):
    tensors = valid(form)
    views = {
        name: torch.nn.Parameter(torch.stack((x, x), -1)[..., 1], x.is_floating_point()) for name, x in tensors.items()
    }
    weight = CALLS[form](**views, target=HOPPER).unpack()
    assert not weight.requires_grad
    assert_same(weight, CALLS[form](**tensors, target=HOPPER).unpack())


def refused(form, error, match, tensors=None, **changes):
    with pytest.raises(error, match=match):
        CALLS[form](**(tensors or valid(form)) | changes, target=HOPPER)


@every_call
@pytest.mark.parametrize(
    ("error", "spoil"),
    [
        (TypeError, lambda x: x.double()),
        (TypeError, lambda x: "a name"),
        (TypeError, lambda x: torch.eye(2).to_sparse()),
        (ValueError, lambda x: x.to("meta")),
        (ValueError, lambda x: x[:0]),
        ((ValueError, TypeError), lambda x: torch.stack((x, x))),
    ],
    ids=["dtype", "string", "sparse", "meta", "empty", "experts"],
)
def test_each_bad_tensor_is_named(form, error, spoil):
    for name, tensor in valid(form).items():
        refused(form, error, f"^{name} ", **{name: spoil(tensor)})


@every_form
def test_each_inconsistent_shape_is_named(form):
    for name, tensor in valid(form).items():
        for axis in range(tensor.dim()):
            longer = torch.cat((tensor, tensor.narrow(axis, 0, 1)), axis)
            with pytest.raises((ValueError, TypeError), match=name if form != "awq" else "qweight|qzeros|scales"):
                imported(form, valid(form) | {name: longer}, group_size=None if form in ORDERED else 128)


@pytest.mark.cuda
@every_call
def test_tensors_on_two_devices(form):
    for name, tensor in valid(form).items():
        if name != "weight_shape":
            refused(form, ValueError, f"(?=.*{name} ).*one device", **{name: tensor.cuda()})


@pytest.mark.cuda
def test_weight_shape_may_stay_on_the_cpu():
    tensors = valid("compressed")
    moved = {name: tensor if name == "weight_shape" else tensor.cuda() for name, tensor in tensors.items()}
    assert_same(imported("compressed", moved).unpack().cpu(), imported("compressed", tensors).unpack())


@every_call
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_scale_that_is_not_finite(form, value, device):
    tensors = valid(form)
    (name,) = (name for name in tensors if "scale" in name)
    tensors[name][0, 1] = value
    refused(form, ValueError, rf"^{name} is not finite at \[0, 1\]", tensors)


@pytest.mark.parametrize("form", ["fp8", "aiter"])
@pytest.mark.parametrize(("dtype", "byte"), [(FN, 0x7F), (FN, 0xFF), (FNUZ, 0x80)])
def test_a_nan_in_an_fp8_weight(form, dtype, byte, device):
    weight = eight_bit(32, 256, dtype)
    weight.view(torch.uint8)[3, 200] = byte
    refused(form, ValueError, "^weight holds a NaN", weight=weight)


@pytest.mark.parametrize("form", ORDERED)
@pytest.mark.parametrize("value", [-1, 2])
def test_g_idx_out_of_range(form, value, device):
    groups = torch.arange(256) // 128
    groups[7] = value
    refused(form, ValueError, "g_idx runs from .* groups 0 to 1", saved_as(form, *int4(), groups))


@pytest.mark.parametrize("form", ORDERED)
def test_g_idx_that_contradicts_the_group_size(form):
    with pytest.raises(ValueError, match="g_idx puts 256 columns in one group, but group_size=128"):
        imported(form, saved_as(form, *int4(), torch.zeros(256, dtype=torch.long)), group_size=128)


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_other_bit_widths(bits):
    def blank(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    message = f" is .* {bits}-bit values; only 4-bit"
    refused("awq", ValueError, "^qweight" + message, qweight=blank(256, bits), qzeros=blank(2, bits))
    if bits != 8:
        refused("gptq-2", ValueError, "^qzeros" + message, qweight=blank(8 * bits, 32), qzeros=blank(2, bits))
        refused("compressed", ValueError, "^weight_packed" + message, weight_packed=blank(32, 8 * bits))


def test_tensors_of_two_bit_widths():
    wide = saved_as("gptq-2", *int8(32), bits=8) | saved_as("compressed", *int8(32), bits=8)
    refused("gptq-2", ValueError, "^g_idx .* qzeros gives 8 bits", qzeros=wide["qzeros"])
    refused("compressed", ValueError, "^weight_zero_point .* 4-bit values", weight_packed=wide["weight_packed"])


def test_zero_points_in_bytes_must_fit():
    for points, match in (torch.full((32, 2), 8), "outside -8 to 7"), (torch.zeros(4, 2), r"should be \[32, 2\]"):
        refused("compressed", ValueError, f"^weight_zero_point .*{match}", weight_zero_point=points.to(torch.int8))


@every_form
@pytest.mark.parametrize(
    ("k", "count", "size", "error", "match"),
    [
        (128, 3, None, ValueError, "do not divide K = 128; pass the group_size"),
        (128, 2, None, ValueError, "64 columns each, or 96 .* pass the group_size"),
        (512, 4, None, ValueError, "128 columns each, or 160 .* pass the group_size"),
        (240, 3, None, ValueError, "80 columns each, or 96 .* pass the group_size"),
        (4096, 2, None, ValueError, "2048 columns each, or 2080 .* pass the group_size"),
        (192, 2, None, ValueError, "96 columns each, or 128 .* pass the group_size"),
        (960, 8, None, ValueError, "120 columns each, or 128 .* pass the group_size"),
        (256, 2, 64, ValueError, "has 2 groups, but group_size=64 makes 4"),
        (256, 2, -1, ValueError, "has 2 groups, but group_size=-1 makes 1"),
        (256, 2, 0, ValueError, "group_size must be positive"),
        (256, 2, 128.0, TypeError, "group_size must be an int"),
        (256, 1, True, TypeError, "group_size must be an int"),
    ],
)
def test_group_size_is_never_guessed(form, k, count, size, error, match):
    refused(form, error, match, saved_as(form, *int4(16, k, count)), group_size=size)


def test_version_is_never_guessed():
    with pytest.raises(TypeError, match="version"):
        tl_ext.from_gptq(**valid("gptq-1"), target=HOPPER)
    for version, error in (3, ValueError), (None, TypeError), (True, TypeError), ("gptq_v2", TypeError):
        refused("gptq-1", error, "^version must be", version=version)


def test_another_formats_tensors():
    refused("gptq-2", ValueError, "importer for their format", valid("awq"))
    refused("awq", ValueError, "importer for their format", saved_as("gptq-2", *int4(32)))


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
