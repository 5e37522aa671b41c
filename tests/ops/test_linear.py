"""linear's results and refusals, emulated and on a GPU."""

import pytest
import torch
from calls import BF16, K, N, assert_product, checked_linear, layer, native, on_one_target, poisoned, random, sampled_on
from cases import one_in

import tl_ext

exhaustive = pytest.mark.exhaustive


@sampled_on("gfx942")
def test_one_weight_at_every_m_in_any_order(place, request):
    weight, w = layer()
    x, is_whole = random(300, K), place in ("cuda", "rocm") or request.config.getoption("--all")
    rows = torch.arange(1, 301) if is_whole else torch.tensor([1, 2, 8, 15, 16, 17, 33, 63, 64, 65, 127, 129, 257, 300])
    for m in rows[torch.randperm(len(rows))].tolist():
        checked_linear(x[:m], weight, w)


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
@pytest.mark.parametrize("bias_dtype", [None, BF16, torch.float32, torch.float16])
def test_bias_and_activation(place, activation, bias_dtype):
    weight, w = layer()
    bias = bias_dtype and random(2 * N, dtype=bias_dtype)[::2]
    for m in (3, 150):
        checked_linear(random(m, K) / 16, weight, w, bias, activation)


@on_one_target
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_an_activation_over_its_whole_range(place, activation):
    special = torch.tensor([0, torch.inf, torch.nan, 3e38, -3e38, 100, -100, 1e-30])
    bias = torch.cat([torch.linspace(-12, 12, N - len(special)), special])
    got = tl_ext.linear(torch.zeros(1, K, dtype=BF16), layer()[1], bias, activation=activation, out_dtype="float32")[0]
    z = bias.double()
    expected = {"relu": z.relu(), "gelu": z * torch.special.ndtr(z), "silu": z * z.sigmoid()}[activation]
    assert (((got - expected).abs() <= 2**-20 * z.abs()) | (got == expected) | (got.isnan() & z.isnan())).all()


@sampled_on("gfx942")
@pytest.mark.parametrize(
    ("dtype", "out", "activation"),
    [
        ("int8", None, "relu"),
        ("fp8", None, "silu"),
        pytest.param("float16", None, "gelu", marks=exhaustive),
        pytest.param("int8", torch.float32, "gelu", marks=exhaustive),
        pytest.param("bfloat16", torch.float32, None, marks=exhaustive),
    ],
)
def test_other_dtypes(place, dtype, out, activation):
    weight, w = layer(208, 720, native(dtype))
    bias = torch.randint(-(2**20), 2**20, (208,), dtype=torch.int32) if dtype == "int8" else random(208)
    for m in (1, 150):
        checked_linear(random(m, 720, dtype=weight.dtype), weight, w, bias, activation, out)


@sampled_on("gfx942")
@pytest.mark.parametrize(("n", "k"), [(1, 1), (129, 1001), (7, 4099)])
def test_odd_sizes(place, n, k):
    weight, w = layer(n, k)
    for m in (1, 70):
        checked_linear(random(m, k), weight, w, random(n), "gelu")


@pytest.mark.parametrize(
    "target", one_in(4, ["sm_86", "sm_89", "sm_100a", "sm_120", "gfx90a", "gfx950", "gfx1100", "gfx1201"])
)
@pytest.mark.parametrize("m", [pytest.param(5, marks=exhaustive), 300])
def test_the_other_targets(target, m):
    with tl_ext.emulation(target):
        weight, w = layer(1208, 136)
        checked_linear(random(m, 136), weight, w, random(1208), "silu")


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 3, 4)])
def test_leading_dimensions(place, shape):
    (weight, w), x = layer(), random(*shape, K)
    y = tl_ext.linear(x, w)
    assert y.is_contiguous()
    assert_product(y, x, weight.T)


@pytest.mark.parametrize("dtype", [BF16, torch.int8])
def test_nothing_to_multiply(place, dtype):
    out = torch.int32 if dtype == torch.int8 else BF16
    bias = random(N, dtype=torch.int8).to(out)
    y = tl_ext.linear(random(2, 0, K, dtype=dtype), layer(dtype=dtype)[1], bias)
    assert (y.shape, y.dtype) == ((2, 0, N), out)
    assert tl_ext.linear(random(3, K, dtype=dtype), layer(0, K, dtype)[1]).shape == (3, 0)
    x, w = random(3, 0, dtype=dtype), layer(N, 0, dtype)[1]
    assert torch.equal(tl_ext.linear(x, w, out=poisoned(3, N, dtype=out)), torch.zeros(3, N, dtype=out))
    assert torch.equal(tl_ext.linear(x, w, bias, activation="relu"), bias.relu().expand(3, N))


VIEWS = {
    "rows apart": lambda m: poisoned(m, K + 64)[:, 8 : K + 8],
    "rows oddly apart": lambda m: poisoned(m, K + 3)[:, :K],
    "odd offset": lambda m: poisoned(m * K + 1)[1:].view(m, K),
    "every other column": lambda m: poisoned(m, 2 * K)[:, ::2],
    "transposed": lambda m: poisoned(K, m).T,
    "batches apart": lambda m: poisoned(2, m, K)[:, : m // 2],
    "batches swapped": lambda m: poisoned(m // 2, 2, K).transpose(0, 1),
}


@sampled_on("gfx942")
@pytest.mark.parametrize("m", [4, 150])
def test_a_view_gives_the_bits_of_its_copy(place, m):
    _, w = layer()
    views = [view(m).normal_() for view in VIEWS.values()]
    views += [random(1, K).expand(m, K), random(m, 1).expand(m, K), random(m * 8 + K).unfold(0, K, 8)[:m]]
    for x in [*views, torch._neg_view(random(m, K))]:
        assert torch.equal(
            tl_ext.linear(x, w), tl_ext.linear(x.resolve_neg().clone(memory_format=torch.contiguous_format), w)
        )


@pytest.mark.parametrize("m", [4, 150])
@pytest.mark.parametrize("index", [slice(8, N + 8), slice(3, N + 3), slice(0, 2 * N, 2)])
def test_a_strided_out_leaves_its_neighbours(place, m, index):
    (_, w), x, whole = layer(), random(m, K), poisoned(m + 1, 2 * N)
    tl_ext.linear(x, w, out=whole[:m, index])
    assert torch.equal(whole[:m, index], tl_ext.linear(x, w))
    assert whole.isnan().sum() == whole.numel() - m * N


@on_one_target
def test_an_out_that_overlaps_is_refused_and_one_beside_x_is_not(place):
    (weight, w), whole = layer(), random(4, K + N)
    before = whole.clone()
    for x, bias, out, name in [
        (whole[:, :K], None, whole[:, K - 8 : -8], "x"),
        (random(4, K), whole[3, :N], whole[:, :N], "bias"),
        (random(4, K), None, w.state_dict()["data"].view(BF16)[: 4 * N].view(4, N), "w"),
        (random(4, K), None, whole[:1, :N].expand(4, N), "itself"),
    ]:
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            tl_ext.linear(x, w, bias, out=out)
    assert torch.equal(whole, before)
    assert_product(tl_ext.linear(whole[:, :K], w, out=whole[:, K:]), before[:, :K], weight.T)


@pytest.mark.parametrize(
    "place",
    [pytest.param("sm_89", marks=exhaustive), "sm_90a", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)
@pytest.mark.parametrize("m", [1, 80])
def test_long_positive_fp8_sums_keep_fp32s_bound(place, m):
    x, weight = (torch.rand(rows, 32768).to(native("fp8")) for rows in (m, 32))
    y, expected = tl_ext.linear(x, tl_ext.pack(weight), out_dtype=torch.float32), x.double() @ weight.double().T
    assert ((y - expected).abs() / expected).max() < 32768 * 2**-24


@on_one_target
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"w": random(N, K)}, TypeError, "tl_ext.pack"),
        (lambda: {"x": [1.0]}, TypeError, "x must be a dense"),
        (lambda: {"x": random(2, K).to_sparse()}, TypeError, "x must be a dense"),
        (lambda: {"x": random(2, K).half()}, TypeError, "weight's dtype, bfloat16"),
        (lambda: {"x": random(2, K + 1)}, ValueError, rf"\[\.\.\., {K}\]"),
        (lambda: {"x": random()}, ValueError, "x must be"),
        (lambda: {"x": random(1, K).expand(2**31, K)}, ValueError, "M must be from 1 to"),
        (lambda: {"bias": random(N + 1)}, ValueError, rf"bias must be \[{N}\]"),
        (lambda: {"bias": random(N).double()}, TypeError, "bias must be"),
        (lambda: {"activation": "tanh"}, ValueError, "relu, gelu, silu"),
        (lambda: {"activation": torch.relu}, ValueError, "relu, gelu, silu"),
        (lambda: {"out_dtype": torch.int32}, ValueError, "out_dtype must be one of"),
        (lambda: {"out": poisoned(2, N).half()}, TypeError, "out must be torch.bfloat16"),
        (lambda: {"out": poisoned(3, N)}, ValueError, rf"out must be \[2, {N}\]"),
        (lambda: {"x": random(2, K).requires_grad_(), "out": poisoned(2, N)}, ValueError, "has no gradient"),
        (lambda: {"w": layer()[1].to("meta")}, ValueError, r"w\.to\(x\.device\)"),
        (
            lambda: {"x": random(2, K).to(torch.int8), "w": layer(dtype=torch.int8)[1], "activation": "gelu"},
            ValueError,
            "floating out_dtype",
        ),
    ],
)
def test_bad_arguments(place, change, error, message):
    with pytest.raises(error, match=message):
        tl_ext.linear(**{"x": random(2, K), "w": layer()[1], **change()})


def test_a_cpu_tensor_needs_emulation():
    w = tl_ext.pack(random(N, K), target="sm_80")
    for call in (lambda: tl_ext.linear(random(2, K), w), lambda: tl_ext.matmul(random(2, K), random(K, N))):
        with pytest.raises(ValueError, match=r"with tl_ext\.emulation"):
            call()


def test_emulations_nest_and_name_the_target():
    with tl_ext.emulation("gfx942"):
        with pytest.raises(KeyError), tl_ext.emulation("sm_90"):
            assert "wgmma" in tl_ext.tl_matmul(64, 64, 64, "fp16", "fp16", "fp32").script()
            raise KeyError
        assert layer()[1].layout == "16x16"
        with pytest.raises(ValueError, match="TL_EXT_EMULATION_LIMIT"):
            tl_ext.linear(random(1, K).expand(2**15, K), layer()[1])
    with pytest.raises(ValueError, match="unsupported target"), tl_ext.emulation("sm_70"):
        pass
