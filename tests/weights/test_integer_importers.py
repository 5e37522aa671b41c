"""The importers of integers: against files that each format's makers wrote, against each other, and on bad input."""

import pytest
import torch
from checkpoints import IMPORTERS, overwritten, saved_as, words
from importing import BF16, FP16, HOPPER, ORDERED, assert_same, every_target, int4, refused, valid, written

import tl_ext

pytestmark = pytest.mark.filterwarnings("error")
every_form = pytest.mark.parametrize("form", IMPORTERS)


def dequantised(codes, scales, zeros, groups):
    return ((codes - (8 if zeros is None else zeros[:, groups])) * scales.double()[:, groups]).to(scales.dtype)


def imported(form, tensors, **options):
    return IMPORTERS[form](**tensors, **{"target": HOPPER} | options)


def files_of(scheme, suffix):
    """Each with its importer and its scheme. AWQ has only 4 bits, and is not among them."""
    gptq = [(f"gptq{suffix}-{kind}", f"gptq-{kind[0]}") for kind in ("1-autogptq", "1-wrapped", "2")]
    kinds = "symmetric", "asymmetric", "channel", "act-order"
    return [(*each, scheme) for each in [*gptq, *((f"compressed{suffix}-{kind}", "compressed") for kind in kinds)]]


@every_target
@pytest.mark.parametrize(
    ("name", "form", "scheme"), [*files_of("w4a16", ""), ("awq", "awq", "w4a16"), *files_of("w8a16_int8", "8")]
)
def test_as_their_makers_read_them(name, form, scheme, target, device):
    tensors, expected = written(name, device)
    weight = imported(form, tensors, target=target)
    assert weight.scheme == scheme
    assert_same(weight.unpack(), expected)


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


@every_form
def test_each_inconsistent_shape_is_named(form):
    for name, tensor in valid(form).items():
        for axis in range(tensor.dim()):
            longer = torch.cat((tensor, tensor.narrow(axis, 0, 1)), axis)
            with pytest.raises((ValueError, TypeError), match=name if form != "awq" else "qweight|qzeros|scales"):
                imported(form, valid(form) | {name: longer}, group_size=None if form in ORDERED else 128)


@pytest.mark.cuda
def test_weight_shape_may_stay_on_the_cpu():
    tensors = valid("compressed")
    moved = {name: tensor if name == "weight_shape" else tensor.cuda() for name, tensor in tensors.items()}
    assert_same(imported("compressed", moved).unpack().cpu(), imported("compressed", tensors).unpack())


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
