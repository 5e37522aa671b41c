"""Weights at the ends of float16's and bfloat16's ranges: right, or refused."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from calls import BF16, K, N, assert_product, random
from cases import one_in
from schemes import FP16, assert_linear, int4_parts

import tl_ext
from tl_ext.formats import integer_range
from tl_ext.formats.integers import Int4
from tl_ext.formats.ranges import narrowed
from tl_ext.weights.importers import from_int4
from tl_ext.weights.shards import shard

ENDS = pytest.mark.parametrize(("size", "fault"), [(1e5, "overflows"), (1e-7, "underflows")])


@pytest.fixture(autouse=True)
def hopper():
    with tl_ext.emulation("sm_90a"):
        yield


def with_one_group(size, **options):
    weight = random(40, 256)
    weight[21, 128:] *= size
    return tl_ext.quantize(weight, "w4a16", **options)


def assert_refused(w, fault):
    with pytest.raises(ValueError, match=f"{fault} float16.*bfloat16"):
        tl_ext.linear(random(0, w.shape[1], dtype=FP16), w)


@ENDS
@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.float64])
def test_a_narrowing_cast(size, fault, dtype):
    x = (torch.randn(99) * size).to(dtype)
    x[:2] = torch.tensor([torch.nan, -torch.inf])
    with pytest.raises(ValueError, match=f"^x {fault} float16"):
        narrowed(x, FP16, "x")
    for fine in (x / size, x.clamp(-1, 1).nan_to_num(), x[:2], x[:0], x[2:] * 0, x.half().to(dtype), x.to("meta")):
        torch.testing.assert_close(narrowed(fine, FP16, "x"), fine.half(), rtol=0, atol=0, equal_nan=True)


@ENDS
@pytest.mark.parametrize("symmetric", [True, False])
def test_a_weight_keeps_its_range_wherever_it_goes(size, fault, symmetric, tmp_path):
    w, ordinary = (with_one_group(each, symmetric=symmetric) for each in (size, 1))
    tl_ext.save({"w": w}, tmp_path / "new")
    old = w._header.replace(f', "excess": "{fault}"', "")
    safetensors.torch.save_file({"w": w._data}, tmp_path / "old", {"tl_ext:w": old})
    loaded, assigned = copy.deepcopy(ordinary), ordinary.to("meta")
    sharing = loaded.cpu()
    loaded.load_state_dict(w.state_dict())
    assigned.load_state_dict(w.state_dict(), assign=True)
    files = (tl_ext.load(tmp_path / name)["w"] for name in ("new", "old"))
    copies = w.cpu(), copy.deepcopy(w), pickle.loads(pickle.dumps(w)), shard(w, 0, 1, 2), shard(w, 1, 1, 2)
    for each in (w, loaded, sharing, assigned, *files, *copies):
        assert_refused(each, fault)
    with tl_ext.emulation("gfx942"), pytest.raises(ValueError, match=fault):
        tl_ext.warmup(w, x_dtype=FP16)
    assert_refused(w, fault)
    loaded.load_state_dict(ordinary.state_dict())
    for each in (loaded, shard(w, 0, 0, 2), shard(w, 1, 0, 2)):
        assert not len(tl_ext.linear(random(0, each.shape[1], dtype=FP16), each))


def test_the_operator_and_compiled_code_refuse_without_reading_the_weight(monkeypatch):
    w, state, x = with_one_group(1), with_one_group(1e5).state_dict(), random(0, 256, dtype=FP16)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: tl_ext.linear(x, w), fullgraph=True, backend="aot_eager")
    assert compiled(x).shape == (0, 40)
    w.load_state_dict(state)
    monkeypatch.delattr(integer_range, "faults_of")
    for call in (lambda: compiled(x), lambda: tl_ext.linear(x.requires_grad_(), w)):
        with pytest.raises(ValueError, match="overflows float16"):
            call()


@pytest.mark.parametrize("k", [K, 640])
@pytest.mark.parametrize("order", ["plain", "shuffled"])
def test_values_that_fit_are_served_whatever_their_scales_and_padding(k, order):
    codes, scales, _ = int4_parts(N, k, 128, BF16)
    columns = torch.arange(k) if order == "plain" else torch.randperm(k)
    scales[scales.abs() < 2**-10] = 0
    codes[:2], codes[2], codes[3] = 8, codes[2].clamp(min=1), codes[3] % 2 * 8
    scales[0], scales[1], scales[2], scales[3] = 1e30, 1e-39, 9024, 2**-27
    w, x = from_int4(codes, scales, None, columns // 128, None), random(4, k, dtype=FP16) / 64
    assert torch.equal(w.unpack().half().float(), ((codes.bfloat16() - 8) * scales[:, columns // 128]).float())
    assert_linear(tl_ext.linear(x, w), x, w)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_old", [False, True])
def test_tiny_symmetric_weights_lose_no_bits(is_old):
    codes, scales, _ = int4_parts(N, K, 128, BF16)
    parts = codes, scales * 2**-110, None, torch.arange(K) // 128
    w, x = from_int4(*parts, None), random(4, K) * 2.0**100
    if is_old:
        stored, header = Int4.from_tensors(*parts)
        header = header.on(tl_ext.intrinsics.device.resolve_target(None))
        w = tl_ext.PackedWeight(header.format.encode(stored, header), header.text)
    assert_product(tl_ext.linear(x, w), x, ((codes.bfloat16() - 8) * parts[1][:, parts[3]]).T)


def test_groups_of_zeros_keep_the_fused_decoding_and_load_unexamined(tmp_path, monkeypatch):
    w = with_one_group(0)
    assert w._header == with_one_group(1)._header
    assert torch.equal(w.to(FP16).unpack(torch.float32), w.unpack(torch.float32))
    tl_ext.save({"w": w}, tmp_path / "w")
    monkeypatch.delattr(integer_range, "examined")
    assert tl_ext.load(tmp_path / "w")["w"]._header == w._header


def test_a_weight_with_zero_points_takes_a_state_without():
    w, other = with_one_group(2**-115), with_one_group(1)
    w.load_state_dict(other.state_dict())
    assert torch.equal(w.unpack(), other.unpack())


@ENDS
@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_a_cast_to_float16_is_refused_and_changes_nothing(size, fault, scheme):
    def packed(weight):
        return tl_ext.quantize(weight, scheme) if scheme else tl_ext.pack(weight)

    w, half = packed(weight := random(16, 128) * size), packed(random(16, 128, dtype=FP16))
    before = w.unpack(), half.unpack()
    layer = tl_ext.nn.Linear.from_packed(half)
    for cast in (
        lambda: w.to(FP16),
        lambda: torch.nn.Sequential(w).half(),
        lambda: half.load_state_dict(w.state_dict()),
        lambda: layer.load_state_dict({"weight": w if scheme else weight.float()}),
    ):
        with pytest.raises((ValueError, RuntimeError), match=f"{fault} float16"):
            cast()
    assert all(map(torch.equal, (w.unpack(), half.unpack()), before))


def test_a_few_tiny_elements_are_cast():
    weight = random(16, 128)
    weight[3] *= 1e-20
    assert torch.equal(tl_ext.pack(weight).to(FP16).unpack(), weight.half())


@ENDS
def test_a_w8a8_weight_keeps_its_values_in_float16(size, fault):
    w = tl_ext.quantize(random(16, 128) * size, "w8a8_int8")
    assert torch.equal(w.to(FP16).unpack(BF16), w.unpack())
    with pytest.raises(ValueError, match=f"{fault} float16"):
        w.to(FP16).unpack()


def test_a_weight_under_every_8_bit_scale_is_refused():
    with pytest.raises(ValueError, match="underflows w8a8_int8"):
        tl_ext.quantize(random(8, 8) * 2**-110, "w8a8_int8")


@pytest.mark.parametrize(
    ("scheme", "size", "dtype", "x_dtype"),
    [
        ("w8a8_int8", 1e6, BF16, FP16),
        ("w8a8_int8", 1e-9, BF16, FP16),
        ("w8a8_int8", 1e6, FP16, FP16),
        ("w8a8_int8", 1e6, FP16, BF16),
        pytest.param("w8a8_fp8_block", 1e6, FP16, FP16, marks=pytest.mark.exhaustive),
        pytest.param(None, 1e-3, FP16, FP16, marks=pytest.mark.exhaustive),
    ],
)
def test_a_gradient_is_right_past_float16s_range(scheme, size, dtype, x_dtype):
    weight = random(N, K) * size
    w = (tl_ext.quantize(weight, scheme) if scheme else tl_ext.pack(weight)).to(dtype)
    x, seed = random(8, K, dtype=x_dtype).requires_grad_(), torch.randn(8, N) * 100 / size
    seed[0] = 0
    tl_ext.linear(x, w, out_dtype=torch.float32).backward(seed)
    expected = seed.double() @ w.unpack(torch.float32).double()
    assert (x.grad - expected).norm() <= torch.finfo(x_dtype).eps * expected.norm()


@pytest.mark.parametrize(("size", "batch"), one_in(2, [(1e4, (2,)), (1e-4, ())]))
def test_matmuls_gradients_are_right_past_float16s_range(size, batch):
    a, b = ((random(*shape) * size).half().requires_grad_() for shape in [(*batch, 8, 64), (64, 24)])
    seed = torch.randn(*batch, 8, 24) * (1e5 if size < 1 else 1e-7)
    with tl_ext.emulation("gfx942"):  # It takes three kernels, and Hopper's are slow to build.
        tl_ext.matmul(a, b, out_dtype=torch.float32).backward(seed)
    exact = [x.detach().double().requires_grad_() for x in (a, b)]
    (exact[0] @ exact[1]).backward(seed.double())
    for x, twin in zip((a, b), exact, strict=True):
        assert (x.grad - twin.grad).norm() <= torch.finfo(FP16).eps * twin.grad.norm()
