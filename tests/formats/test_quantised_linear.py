"""linear on quantised weights, emulated and on a GPU."""

from itertools import product

import pytest
import torch
from calls import BF16, K, N, assert_product, bits, native, on_gpus, on_one_target, poisoned, random, sampled_on
from cases import one_in, sampled
from checkpoints import IMPORTERS, saved_as
from schemes import (
    DECODED,
    FP16,
    KINDS,
    ONE_OF_EACH,
    USUAL,
    assert_linear,
    by_the_rule,
    checked,
    int4_parts,
    quantised,
    varied,
)

import tl_ext
from tl_ext.intrinsics.device import EMULATED
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.ops.prologue import Prologue
from tl_ext.ops.tensors import padded
from tl_ext.runtime._tilelang import lowering
from tl_ext.runtime.context import context_of
from tl_ext.weights.header import parse

W8A8 = "int8", "fp8", "block"
STATIC = [f"static {kind}" for kind in W8A8]


@on_gpus
@pytest.mark.parametrize(
    ("kind", "m"),
    sampled(product(KINDS, ROWS := (1, 7, 16, 17, 64, 300, 4096)), [*product(USUAL, ROWS[::3]), *product(KINDS, [64])]),
)
def test_every_kind_at_every_m(place, kind, m):
    checked(quantised(kind, 1096, 1416), m, "silu")


@on_gpus
@pytest.mark.parametrize(
    ("kind", "shape"), one_in(3, product(["int4 act-order", *ONE_OF_EACH, *DECODED], [(1, 1), (129, 1001)])), ids=str
)
def test_odd_sizes(place, kind, shape):
    for m in (1, 70):
        checked(quantised(kind, *shape), m)


@pytest.mark.parametrize(
    ("target", "kind", "m"),
    sampled(
        product(TARGETS, KINDS, (7, 150)),
        [
            ("sm_89", "int4 64", 150),
            ("sm_90a", "int4 act-order", 7),
            ("sm_100a", "fp8", 150),
            ("gfx942", "block", 150),
            ("sm_90a", "mxfp4", 150),
            ("gfx942", "nvfp4", 7),
            ("gfx1100", "w8 int8", 150),
            ("sm_80", "w8 block", 7),
            ("sm_100a", "w8 fp8 fp16", 150),
        ],
    ),
)
def test_emulated(target, kind, m):
    with tl_ext.emulation(target):
        checked(quantised(kind, 139, 421), m, "gelu")


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "gfx942", "gfx1100"])
@pytest.mark.parametrize("kind", [*DECODED, "w8 block"])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 2880, 200), (70, 37, 2880)])
def test_gpt_osss_size_is_no_multiple_of_128(target, kind, m, n, k):
    with tl_ext.emulation(target):
        checked(quantised(kind, n, k), m, "gelu_tanh")


@sampled_on("sm_90a", among=("sm_90a", "gfx942"))
@pytest.mark.parametrize("kind", [*W8A8, *STATIC])
@pytest.mark.parametrize("k", [K, 4999])
def test_the_activations_quantiser_follows_the_rule(place, kind, k):
    w = quantised(kind, 8, k)
    x = varied(6, k, w.dtype)
    x[1], x[2, :128], x[3, -1], x[4] = 0, 0, torch.finfo(x.dtype).max, torch.finfo(x.dtype).smallest_normal / 4
    x[5] = torch.arange(k) % 255 / 2 - 63.5  # Ties, once a 127 sets the scale.
    x[5, ::128] = 127
    values, scales = by_the_rule(x, w)
    prologue = Prologue(parse(w._header), context_of(x.device, EMULATED.get()), len(x), x.dtype)
    got, got_scales = prologue(padded(x), k, w._data, None)
    assert torch.equal(got_scales, scales)
    assert torch.equal(got.float(), padded(values).float())


@on_one_target
@pytest.mark.parametrize("kind", [*ONE_OF_EACH, *STATIC, "nvfp4"])
def test_a_nan_or_an_infinity_reaches_its_row_and_no_other(place, kind):
    w = quantised(kind, N, K)
    x = varied(4, K, w.dtype)
    x[1, 5], x[2, 700] = torch.nan, -torch.inf
    y = tl_ext.linear(x, w)
    assert not y[1:3].isfinite().any()
    assert_linear(y[::3], x[::3], w)


@on_one_target
@pytest.mark.parametrize("kind", W8A8)
def test_x_scale_in_every_form(place, kind):
    w = quantised(kind, N, K)
    x, scales = by_the_rule(varied(6, K, w.dtype), w)
    expected = tl_ext.linear(x, w, x_scale=scales)
    assert expected.dtype == w.dtype
    apart = poisoned(6, 3 * scales.shape[1], dtype=torch.float32)[:, 1::3].copy_(scales)
    for each in (scales.T.contiguous().T, apart, scales.view(2, 3, -1), *[scales[:, 0]] * (kind != "block")):
        assert torch.equal(tl_ext.linear(x.view(2, 3, K), w, x_scale=each).view(6, N), expected)
    if kind != "block":
        expected = tl_ext.linear(x, w, x_scale=torch.full((6,), 0.375))
        for each in (0.375, torch.tensor(0.375), torch.tensor([0.375])):
            assert torch.equal(tl_ext.linear(x, w, x_scale=each), expected)


@on_one_target
@pytest.mark.parametrize("kind", ["int4", "int4 act-order", "int8"])
def test_a_view_gives_the_bits_of_its_copy(place, kind):
    w = quantised(kind, N, K)
    for x in (poisoned(4, K + 64)[:, 8 : K + 8], poisoned(4, K + 3)[:, :K], poisoned(K, 4).T):
        x = x.view(w.dtype).normal_()
        assert torch.equal(tl_ext.linear(x, w), tl_ext.linear(x.contiguous(), w))


@on_one_target
@pytest.mark.parametrize(("kind", "dtype"), [("int4 64", BF16), ("int4", FP16), ("w8 int8", FP16), ("w8 block", FP16)])
def test_a_decoded_weight_takes_the_other_16_bit_dtype(place, kind, dtype):
    checked(quantised(kind, N, K), 4, dtype=dtype)


@on_one_target
def test_sums_past_fp16s_range_are_scaled_first(place):
    for scheme in ("w8a8_int8", "w8a8_fp8"):
        w, x = tl_ext.quantize(torch.rand(N, K).half() / 64, scheme), torch.rand(4, K).half()
        assert_linear(tl_ext.linear(x, w), x, w)


@on_one_target
def test_every_checkpoint_form_gives_the_same_output(place):
    parts, x = int4_parts(N, 512, 128), random(4, 512, dtype=FP16)
    first, *others = (
        tl_ext.linear(x, load(**saved_as(form, *parts), group_size=128)) for form, load in IMPORTERS.items()
    )
    codes, scales, zeros = (part.repeat_interleave(512 // part.shape[1], 1).half() for part in parts)
    assert_product(first, x, ((codes - zeros) * scales).T)
    assert all(torch.equal(other, first) for other in others)


@on_gpus
@pytest.mark.parametrize("m", [1, 7, 16, 17, 64, 300, 4096])
def test_the_8_bit_importers(place, m):
    values, int8 = random(1096, 1416, dtype=torch.float8_e4m3fn), random(1104, 1440, dtype=torch.int8)
    checked(tl_ext.from_fp8_block(values, torch.rand(9, 12)), m)
    checked(tl_ext.from_aiter(int8, torch.rand(1104, 1) / 64), m)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("packed", "used"), [("sm_90a", "gfx942"), ("gfx942", "sm_90a")])
def test_a_weight_from_another_target(kind, packed, used):
    with tl_ext.emulation(packed):
        w = quantised(kind, 139, 421)
    before = w.unpack(torch.float32)
    with tl_ext.emulation(used):
        checked(w, 7)
    assert torch.equal(w.unpack(torch.float32), before)


@on_one_target
@pytest.mark.parametrize("kind", [*ONE_OF_EACH, *DECODED, "w8 block"])
def test_nothing_to_multiply(place, kind):
    w, bias = quantised(kind, N, 0), random(N)
    assert torch.equal(tl_ext.linear(random(3, 0), w, bias), bias.expand(3, N))
    assert tl_ext.linear(random(0, K), quantised(kind, N, K)).shape == (0, N)
    assert tl_ext.linear(random(3, K), quantised(kind, 0, K)).shape == (3, 0)


@on_gpus
@pytest.mark.parametrize("kind", sampled(product(["int4 act-order", *ONE_OF_EACH]), [("int4",), ("block",)]))
def test_a_loaded_weight_replays_in_a_graph_after_warmup(place, kind, tmp_path, monkeypatch):
    tl_ext.save({"w": quantised(kind, 1096, 1416)}, tmp_path / "w")
    w, graph = tl_ext.load(tmp_path / "w", device="cuda")["w"], torch.cuda.CUDAGraph()
    inputs = [varied(m, 1416, w.dtype) for m in (1, 16, 64, 300)]
    tl_ext.warmup(w)
    monkeypatch.delattr(lowering, "_artifact")
    with torch.cuda.graph(graph):
        results = [tl_ext.linear(x, w) for x in inputs]
    for _ in range(2):
        w.load_state_dict(quantised(kind, 1096, 1416).state_dict())
        for x in inputs:
            x.normal_()
        graph.replay()
        for x, y in zip(inputs, results, strict=True):
            assert_linear(y, x, w)


@on_gpus
@pytest.mark.parametrize("kind", ["int4", "block"])
def test_no_call_dequantises_into_memory(place, kind):
    w, x = quantised(kind, 4096, 4096), random(64, 4096)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = tl_ext.linear(x, w)
    assert torch.cuda.max_memory_allocated() - before < 2 * w.shape.numel() / 3
    assert_linear(y, x, w)


@on_one_target
@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_torch_compile(place, kind):
    w = quantised(kind, N, K)
    torch.compiler.reset()
    backend = "inductor" if place in ("cuda", "rocm") else "aot_eager"
    function = torch.compile(tl_ext.linear, fullgraph=True, dynamic=True, backend=backend)
    for m in (4, 3):
        with torch.compiler.set_stance("default" if m == 4 else "fail_on_recompile"):
            x = varied(m, K, w.dtype)
            assert_linear(y := function(x, w), x, w)
            if kind != "int4":
                values, scales = by_the_rule(x, w)
                assert torch.equal(function(values, w, x_scale=scales), y)


@on_one_target
@pytest.mark.parametrize("kind", ["int4", "int8", "mxfp4"])
def test_the_gradient_passes_through_the_quantiser(place, kind):
    w, x, seed = quantised(kind, N, K), random(8, K).requires_grad_(), random(8, N)
    tl_ext.linear(x, w).backward(seed)
    assert_product(x.grad, seed, w.unpack())


@on_one_target
def test_a_module_holds_a_quantised_weight(place):
    module, other = (tl_ext.nn.Linear.from_packed(quantised("int4", N, K), random(N)) for _ in range(2))
    other.load_state_dict(module.state_dict())
    with torch.no_grad():
        assert_linear(other(x := random(4, K)), x, module.weight, module.bias)
    assert torch.equal(bits(other.weight.unpack()), bits(module.weight.unpack()))


@pytest.mark.parametrize("origin", [FP16, torch.float32])
def test_autocast_chooses_xs_dtype_and_casts_no_codes(origin):
    with tl_ext.emulation("gfx942"), torch.autocast("cpu", BF16):
        module, x = tl_ext.nn.Linear.from_packed(tl_ext.quantize(varied(N, K, origin), "w8a8_int8")), 1e5 * random(4, K)
        results = module(x), module(x.float())
        with pytest.raises(ValueError, match="needs its x_scale"):
            module(int8_x())
    for y in results:
        assert y.dtype == BF16
        assert_linear(y, x, module.weight)


@pytest.mark.parametrize(("bias", "error"), [([0.0] * 8, TypeError), (torch.ones(7), ValueError)])
def test_a_module_refuses_a_wrong_bias(bias, error):
    with pytest.raises(error, match="the bias must be"):
        tl_ext.nn.Linear.from_packed(tl_ext.quantize(random(8, 8), "w4a16", target="sm_80"), bias)


def int8_x(*shape):
    return random(*shape or (2, K), dtype=torch.int8)


@on_one_target
@pytest.mark.parametrize(
    ("kind", "change", "error", "message"),
    [
        ("int4", lambda: {"x": random(2, K).float()}, TypeError, "w4a16 weight takes an x of"),
        ("int4", lambda: {"x": int8_x(), "x_scale": 1.0}, TypeError, "w4a16 weight takes an x of"),
        ("fp8", lambda: {"x": int8_x(), "x_scale": 1.0}, TypeError, "w8a8_fp8 weight takes an x of"),
        ("int8", lambda: {"x": int8_x()}, ValueError, "needs its x_scale"),
        ("int8", lambda: {"x_scale": 1.0}, ValueError, "x_scale is for an int8 or fp8 x"),
        ("int8", lambda: {"x": int8_x(), "w": tl_ext.pack(int8_x(N, K)), "x_scale": 1.0}, ValueError, "a w8a8 weight"),
        ("int8", lambda: {"x": int8_x(), "x_scale": random(2)}, TypeError, "x_scale must be float32"),
        ("int8", lambda: {"x": int8_x(), "x_scale": [1.0, 1.0]}, TypeError, "x_scale must be a dense"),
        ("int8", lambda: {"x": int8_x(), "x_scale": torch.ones(1, 2)}, ValueError, r"a scalar, \[2\] or \[2, 1\]"),
        ("int8", lambda: {"x": int8_x(), "x_scale": torch.ones(2, device="meta")}, ValueError, "x_scale on meta"),
        ("int8", lambda: {"x": int8_x(), "x_scale": torch.ones(2).requires_grad_()}, ValueError, "no gradient"),
        ("int8", lambda: {"x": int8_x(), "x_scale": 1e40}, ValueError, "a finite float32"),
        ("int8", lambda: {"x": int8_x(), "x_scale": torch.nan}, ValueError, "a finite float32"),
        ("int8", lambda: {"out_dtype": torch.int32}, ValueError, "gives floats"),
        (
            "block",
            lambda: {"x": random(2, K, dtype=native("fp8")), "x_scale": torch.ones(6, 2)},
            ValueError,
            r"\[2, 6\]",
        ),
        ("block", lambda: {"x": random(2, K, dtype=native("fp8")), "x_scale": 1.0}, ValueError, r"\[2, 6\]"),
    ],
)
def test_bad_arguments(place, kind, change, error, message):
    with pytest.raises(error, match=message):
        tl_ext.linear(**{"x": random(2, K), "w": quantised(kind, N, K), **change()})


def test_a_target_refuses_what_it_has_no_instruction_for():
    w, x = tl_ext.quantize(random(N, K), "w8a8_fp8", target="sm_90a"), random(2, K)
    with (
        tl_ext.emulation("sm_80"),
        pytest.raises(ValueError, match=r"no instruction for w8a8_fp8; it has .*w8a16_fp8, w8a8_int8"),
    ):
        tl_ext.linear(x, w)
    with tl_ext.emulation("gfx942"), pytest.raises(ValueError, match="it has float8_e4m3fnuz: convert"):
        tl_ext.linear(x.to(torch.float8_e4m3fn), w, x_scale=1.0)
