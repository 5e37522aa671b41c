"""quantize, and what a quantised PackedWeight does by itself."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from calls import BF16, random
from hypothesis import given
from hypothesis import strategies as st
from schemes import FP16, KINDS, ONE_OF_EACH, int4_parts, quantised, spread, varied

import tl_ext
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.weights.header import parse
from tl_ext.weights.importers import from_8bit, from_int4

RELEASED = Path(__file__).parents[1] / "released" / "weights-2.safetensors"
LAYOUTS = "sm_90a", "gfx942", "gfx1100", "gfx1201"
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def hopper():
    with tl_ext.emulation("sm_90a"):
        yield


def assert_same(w, other):
    assert (w.shape, w.dtype, w.scheme) == (other.shape, other.dtype, other.scheme)
    assert torch.equal(w.unpack(torch.float32), other.unpack(torch.float32))


@pytest.mark.parametrize("target", LAYOUTS)
@pytest.mark.parametrize("dtype", [FP16, BF16, torch.float32])
@pytest.mark.parametrize(("size", "symmetric"), [(32, True), (64, False), (128, True), (-1, False), (None, True)])
@pytest.mark.parametrize(("scheme", "steps"), [("w4a16", 15), ("w8a16_int8", 255)])
def test_integers_are_within_half_a_step_or_for_the_search_one(target, dtype, size, symmetric, scheme, steps):
    weight = varied(37, 333, dtype)
    weight[0], weight[1], weight[2] = 0, weight[1].abs() + 1, 3
    w = tl_ext.quantize(weight, scheme, group_size=size, symmetric=symmetric, target=target)
    size, most = max(size or 0, 0) or 333, 1 if symmetric and scheme == "w4a16" else 0.5
    groups = torch.nn.functional.pad(weight.double(), (0, -333 % size)).view(37, -1, size)
    span = 2 * groups.abs().amax(-1) if symmetric else groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)
    step = spread(span / steps * (1 + torch.finfo(w.dtype).eps), 1, size)[:, :333]
    assert (w.shape, w.dtype, w.scheme) == (weight.shape, FP16 if dtype == FP16 else BF16, scheme)
    assert ((w.unpack(torch.float32) - weight.double()).abs() <= step * (most + steps * 2**-24)).all()
    assert torch.equal(w.unpack(), w.unpack(torch.float32).to(w.dtype))


def test_int4s_search_beats_the_plain_rules():
    weight = random(64, 1024).float()
    groups = weight.view(-1, 128)
    largest = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    errors = [
        (groups / scales).round().clamp(-8, 7) * scales - groups for scales in (largest.abs() / 7.5, largest / -8)
    ]
    assert (tl_ext.quantize(weight, "w4a16").unpack() - weight).norm() < 0.995 * min(each.norm() for each in errors)


@pytest.mark.parametrize("dtype", [FP16, BF16, torch.float32])
@pytest.mark.parametrize(("scheme", "size", "error"), [("w4a16_mxfp4", 32, 0.12), ("w4a16_nvfp4", 16, 0.09)])
def test_fp4_is_near_and_keeps_what_is_on_its_grid(dtype, scheme, size, error):
    weight = varied(37, 320, dtype)
    weight[0], weight[1, :40] = 0, 0
    got = tl_ext.quantize(weight, scheme).unpack(torch.float32)
    assert (got - weight).norm() <= error * weight.float().norm() and not got[weight == 0].any()
    assert ((got - weight).abs() <= spread(weight.view(37, -1, size).abs().amax(-1), 1, size) / 4).all()
    if size == 32:
        assert torch.equal(tl_ext.quantize(got, scheme).unpack(), got)


@pytest.mark.parametrize("dtype", [FP16, BF16, torch.float32])
@pytest.mark.parametrize("scheme", ["w4a16", "w4a16_mxfp4", "w4a16_nvfp4"])
def test_4_bits_reach_both_ends_of_the_range(dtype, scheme):
    limits = torch.finfo(BF16 if dtype == torch.float32 else dtype)
    for size in (limits.max, limits.smallest_normal * 16):
        weight = (torch.tensor([[1, -1, 0.3, 0]]) * size).to(dtype)
        got = tl_ext.quantize(weight, scheme).unpack().double()
        assert ((got - weight.double()).abs() <= size / 4).all()


@pytest.mark.parametrize(("scheme", "symmetric"), [("w4a16", False), ("w8a16_int8", True)])
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_steps_that_span_the_range_are_finite_or_refused(dtype, scheme, symmetric):
    limits = torch.finfo(dtype)
    weight = torch.tensor([[limits.max, -limits.max], [limits.smallest_normal * limits.eps, 0]], dtype=dtype)
    with pytest.raises(ValueError, match="scales are too large"):
        tl_ext.quantize(weight, scheme, symmetric=symmetric)
    weight[0] *= 0.875
    got = tl_ext.quantize(weight, scheme, symmetric=symmetric).unpack().double()
    assert ((got - weight.double()).abs() <= weight.double().abs().amax(1, keepdim=True) / 7).all()


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("dtype", [FP16, BF16, torch.float32])
@pytest.mark.parametrize("scheme", ["w8a8_int8", "w8a8_fp8", "w8a8_fp8_block"])
def test_8_bits_are_the_nearest_values(target, dtype, scheme):
    weight = varied(200, 333, dtype)
    weight[0] = 0
    w, (rows, cols) = tl_ext.quantize(weight, scheme, target=target), (128, 128) if "block" in scheme else (1, 333)
    largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], (rows, cols), ceil_mode=True)[0]
    scales = spread(largest.clamp(min=2.0**-100) / (127 if "int8" in scheme else 448), rows, cols)[:200, :333]
    values = (weight / scales).round() if "int8" in scheme else (weight / scales).to(torch.float8_e4m3fn).float()
    assert w.dtype == w.unpack().dtype == dtype
    assert torch.equal(w.unpack(torch.float32), values * scales)


@pytest.mark.parametrize("target", LAYOUTS)
@pytest.mark.parametrize("size", [16, 32, 96, 256])
@pytest.mark.parametrize("order", ["plain", "shuffled", "uneven"])
def test_any_groups_in_any_order(target, size, order):
    (codes, scales, zeros), groups = int4_parts(19, 600, size), torch.arange(600) // size
    groups = {"plain": groups, "shuffled": groups[torch.randperm(600)], "uneven": groups[torch.randint(600, (600,))]}[
        order
    ]
    w = from_int4(codes, scales, zeros, groups, target)
    assert torch.equal(w.unpack(), (codes.half() - zeros[:, groups]) * scales[:, groups])
    assert (parse(w._header).columns == 0) == (order == "plain" and size > 16)


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2112, 7168), (576, 1152)])
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_int4_takes_little_over_a_quarter(n, k, target):
    parts = (part.to("meta") for part in int4_parts(n, k, 128))
    assert from_int4(*parts, torch.randperm(k) // 128, target).nbytes <= 0.27 * 2 * n * k


def test_the_documented_order_of_nibbles():
    codes, scales, zeros = int4_parts(16, 64, 64)
    data = from_int4(codes, scales, zeros, torch.zeros(64, dtype=torch.long), "sm_80")._data
    lane, word, nibble = torch.meshgrid(*map(torch.arange, (32, 4, 8)), indexing="ij")
    stored = data[:512].view(torch.int32).view(32, 4, 1) >> 4 * nibble & 15
    row, col = lane // 4 + 8 * (nibble % 2), 16 * word + 8 * (nibble // 2 % 2) + 2 * (lane % 4) + nibble // 4
    assert torch.equal(stored, codes[row, col].long())
    pairs = data[512:].view(FP16).view(8, 2, 2).transpose(0, 1).reshape(16, 2)
    assert torch.equal(pairs, torch.cat([scales, zeros.half() + 1024], 1))


@every_kind
def test_it_survives_files_pickles_and_copies(kind, tmp_path):
    w = quantised(kind, 37, 333)
    tl_ext.save({"w": w}, tmp_path / "w")
    for other in (tl_ext.load(tmp_path / "w")["w"], pickle.loads(pickle.dumps(w)), copy.deepcopy(w), w.cpu()):
        assert_same(other, w)
    assert (w.version, w.scheme in repr(w)) == (2 if kind.startswith(ONE_OF_EACH) else 4, True)


@every_kind
def test_a_state_from_another_target_loads_in_place(kind):
    w = quantised(kind, 37, 384)
    with tl_ext.emulation("gfx942"):
        other = quantised(kind, 37, 384)
    address, layout = w._data.data_ptr(), w.layout
    w.load_state_dict(other.state_dict())
    assert_same(w, other)
    assert (w._data.data_ptr(), w.layout) == (address, layout)


def test_a_state_of_another_kind_needs_assign():
    weights = [tl_ext.pack(random(37, 384)), *(quantised(kind, 37, 384) for kind in ("int4", "int4 64", "int8"))]
    for w, other in zip(weights, weights[1:] + weights[:1], strict=True):
        w, before = copy.deepcopy(w), w
        with pytest.raises(RuntimeError, match=r"assign=True|quantize it first"):
            w.load_state_dict(other.state_dict())
        assert_same(w, before)
        w.load_state_dict(other.state_dict(), assign=True)
        assert_same(w, other)


def test_a_cast_converts_int4s_scales_and_no_codes():
    codes, scales, zeros = int4_parts(19, 256, 128)
    groups = torch.arange(256) // 128
    w = from_int4(codes, scales, zeros, groups, None)
    expected = from_int4(codes, scales.bfloat16(), zeros, groups, None)
    assert_same(w.to(BF16), expected)
    assert_same(torch.nn.Sequential(copy.deepcopy(w)).float()[0], w)
    assert_same(torch.nn.Sequential(w).bfloat16()[0], expected)


def test_a_cast_that_overflows_a_scale_is_refused():
    model = torch.nn.Sequential(tl_ext.quantize(random(16, 128) * 1e6, "w4a16"))
    before = model[0].unpack()
    with pytest.raises(ValueError, match="overflows float16"):
        model.half()
    assert torch.equal(model[0].unpack(), before)
    with pytest.raises(ValueError, match="overflows float32"):
        tl_ext.from_fp8_block(random(8, 8, dtype=torch.float8_e4m3fn), torch.tensor([[2e38]]), target="gfx942")


def test_a_large_scale_leaves_the_fused_decoding():
    codes, scales, _ = int4_parts(16, 128, 128, BF16)
    for scale in (2**18 - 2**10, -(2**18)):
        scales[3] = scale
        w = from_int4(codes, scales, None, torch.zeros(128, dtype=torch.long), None)
        assert parse(w._header).format.zeros == (scale < 0)
        assert torch.equal(w.unpack(), (codes.bfloat16() - 8) * scales)


def test_unpack_takes_a_floating_dtype_by_any_name():
    w = quantised("int8", 8, 8)
    assert torch.equal(w.unpack("fp32"), w.unpack(torch.float32))
    with pytest.raises(TypeError, match="unpacks to floats"):
        w.unpack(torch.int8)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_cast_of_8_bits_changes_only_the_output(dtype):
    w = tl_ext.quantize(varied(37, 333, dtype), "w8a8_fp8_block")
    assert (cast := w.to(FP16)).dtype == torch.nn.Sequential(copy.deepcopy(w)).half()[0].dtype == FP16
    assert torch.equal(cast.unpack(torch.float32), w.unpack(torch.float32))


@pytest.mark.parametrize("shape", [(130,), (2, 2)], ids=["rows", "blocks"])
def test_a_weight_that_reaches_fnuzs_largest_value_is_exact_or_refused(shape):
    values, scales = (torch.randn(130, 140) * 8).to(torch.float8_e4m3fnuz).float(), torch.rand(shape)
    values[128:, 128:], values[128:, :128], values[0, 0], values[129, 139] = 2**-9, 1.5, 2**-10, -240

    def moved(target):
        return from_8bit(values.to(torch.float8_e4m3fnuz), scales, BF16, target).unpack(torch.float32)

    assert torch.equal(moved("sm_90a"), moved("gfx942"))
    values[129, 130] = 3 * 2**-10
    with pytest.raises(ValueError, match="±240"):
        moved("sm_90a")


def patterned(target, name):
    numbers = torch.arange(19 * 200).view(19, 200) * 37
    if name.startswith("int4"):
        codes, scales = (
            (numbers // 5 % 16).byte(),
            (numbers[:, :4] % 61 - 30).to(FP16 if "order" in name else BF16) / 64,
        )
        groups = torch.arange(200) * (77 if "order" in name else 1) % 200 // 64
        return from_int4(codes, scales, codes[:, :4] if "order" in name else None, groups, target)
    values = (numbers % 31 - 15).to(torch.int8 if name == "int8" else torch.float8_e4m3fn)
    return from_8bit(values, torch.tensor([[0.5, 3.0]]) if name == "block" else numbers[:, 1] / 1024, FP16, target)


RELEASED_WEIGHTS = [
    (target, name)
    for target in LAYOUTS
    for name in ("int4", "int4 order", "int8", "fp8", "block")
    if name.startswith("int") or target != "gfx1100"
]


def test_version_2_still_opens():
    """This file is what a released tl-ext wrote. It is never made again."""
    loaded = tl_ext.load(RELEASED)
    assert len(loaded) == len(RELEASED_WEIGHTS)
    for target, name in RELEASED_WEIGHTS:
        assert_same(loaded[f"{target} {name}"], patterned("sm_90a", name))


FIELDS = st.sampled_from(["n", "k", "dtype", "layout", "version", "scheme", "stored", "group", "zeros", "columns"])
WORDS = st.sampled_from(["int4", "int8", "float32", "w4a16", "w8a8_int8", "w8a8_fp8_block", "8x64 swizzled"])


@given(st.sampled_from(["int4 order", "block"]), st.dictionaries(FIELDS, WORDS | st.integers(-1, 300) | st.none()))
def test_any_header_gives_a_weight_or_an_error(name, change):
    text = json.dumps(json.loads(patterned("sm_90a", name)._header) | dict(list(change.items())[:2]))
    try:
        header = parse(text)
        w = tl_ext.PackedWeight(torch.zeros(header.nbytes, dtype=torch.uint8), text)
    except ValueError:
        return
    assert w.unpack().shape == (header.n, header.k)


def test_damaged_columns_are_refused(tmp_path):
    w = patterned("sm_90a", "int4 order")
    w._data[-4:].view(torch.int32).fill_(7)
    tl_ext.save({"w": w}, tmp_path / "w")
    with pytest.raises(ValueError, match="order of columns"):
        tl_ext.load(tmp_path / "w")


@pytest.mark.parametrize(
    ("weight", "scheme", "options", "error", "message"),
    [
        (lambda: random(8, 8), "w3a16", {}, ValueError, "w4a16, w4a16_mxfp4, .*, w8a8_fp8_block"),
        (lambda: random(8), "w4a16", {}, ValueError, r"\[N, K\]"),
        (lambda: random(8, 8, dtype=torch.int8), "w8a8_int8", {}, TypeError, "float16, bfloat16 or float32"),
        (lambda: tl_ext.pack(random(8, 8)), "w4a16", {}, TypeError, "packed already"),
        (lambda: random(8, 8) / 0, "w4a16", {}, ValueError, "infinity or a NaN"),
        (lambda: random(8, 96), "w4a16", {"group_size": 48}, ValueError, "32, 64 or 128"),
        (lambda: random(8, 8), "w4a16", {"group_size": 32.0}, TypeError, "group_size must be an int"),
        (lambda: random(8, 8), "w4a16", {"symmetric": "no"}, TypeError, "True or False"),
        (lambda: random(8, 8), "w8a8_int8", {"symmetric": False}, ValueError, "is symmetric"),
        (lambda: random(8, 8), "w8a8_fp8_block", {"group_size": 64}, ValueError, "block of 128 by 128"),
        (lambda: random(1, 2**17), "w8a8_int8", {}, ValueError, "K of up to 131071"),
        (lambda: random(8, 8), "w8a8_fp8", {"target": "gfx90a"}, ValueError, "it has w4a16, .*w8a16_fp8, w8a8_int8$"),
        (lambda: random(8, 8), "w4a16_mxfp4", {"group_size": 16}, ValueError, "each 32 columns"),
        (lambda: random(8, 8), "w4a16_nvfp4", {"symmetric": False}, ValueError, "is symmetric"),
        (lambda: random(8, 8), "w8a16_fp8", {"group_size": 64}, ValueError, "with group_size=128, each block"),
        (lambda: random(8, 8), "w8a16_fp8", {"input_scale": 1.0}, ValueError, "w8a16_fp8 does not"),
        (lambda: random(8, 8), "w8a8_fp8", {"input_scale": 0}, ValueError, "must be positive"),
        (lambda: random(8, 8), "w8a8_fp8", {"input_scale": torch.nan}, ValueError, "must be positive"),
        (lambda: random(8, 8), "w8a8_fp8", {"input_scale": torch.ones(2)}, TypeError, "one number"),
    ],
)
def test_quantize_refuses(weight, scheme, options, error, message):
    with pytest.raises(error, match=message):
        tl_ext.quantize(weight(), scheme, **options)


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_has_int8_and_the_weight_only_schemes(target):
    weight = varied(19, 200)
    for scheme in ("w4a16", "w4a16_mxfp4", "w4a16_nvfp4", "w8a16_int8", "w8a16_fp8", "w8a8_int8"):
        assert_same(tl_ext.quantize(weight, scheme, target=target), tl_ext.quantize(weight, scheme))
