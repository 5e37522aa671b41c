"""The calls as torch operators: gradients, fake tensors and torch.compile."""

import pytest
import torch
from calls import BF16, K, N, assert_product, layer, on_one_target, random, sampled_on
from torch.nn import functional

import tl_ext


def assert_gradients(ours, theirs, *inputs):
    """Each is a sum of terms that were rounded once to 16 bits, and is then rounded itself."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    result = ours(*leaves)
    seed = random(*result.shape)
    exact, sizes = ([x.double().requires_grad_() for x in each] for each in (inputs, [x.abs() for x in inputs]))
    wanted = torch.autograd.grad(theirs(*exact), exact, seed.double())
    bounds = torch.autograd.grad(theirs(*sizes, sizes=True), sizes, 1.13 * seed.double().abs())
    for got, expected, bound in zip(torch.autograd.grad(result, leaves, seed), wanted, bounds, strict=True):
        assert got.dtype == BF16
        assert ((got - expected).abs() <= torch.finfo(BF16).eps * bound).all()
        assert (got - expected).norm() <= torch.finfo(BF16).eps * expected.norm()


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
def test_linears_gradients(place, activation):
    weight, w = layer()

    def theirs(x, bias, sizes=False):
        z = x @ (weight.abs() if sizes else weight).double().T + bias
        return getattr(functional, activation)(z) if activation and not sizes else z

    ours = lambda x, bias: tl_ext.linear(x, w, bias, activation=activation)  # noqa: E731
    assert_gradients(ours, theirs, random(2, 4, K) / 16, random(N))


@sampled_on("gfx942")
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((24, 40), (40, 32)),
        ((3, 24, 40), (40, 32)),
        ((24, 40), (3, 40, 32)),
        ((2, 1, 24, 40), (3, 40, 32)),
        ((40,), (2, 40, 32)),
        ((2, 24, 40), (40,)),
        ((40,), (40,)),
    ],
)
def test_matmuls_gradients(place, left, right):
    assert_gradients(tl_ext.matmul, lambda a, b, sizes=False: a @ b, random(*left), random(*right))


def test_a_backward_pass_after_the_emulation_is_emulated_too():
    with tl_ext.emulation("sm_90a"):
        (weight, w), x = layer(), random(8, K).requires_grad_()
        y = tl_ext.linear(x, w)
    y.backward(seed := random(8, N))
    assert_product(x.grad, seed, weight)


@on_one_target
def test_autograd_sees_that_out_has_changed(place):
    (_, w), out = layer(), random(2, N)
    loss = (random(N).requires_grad_() * out).sum()
    tl_ext.linear(random(2, K), w, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@sampled_on("sm_90a")
def test_opcheck(place):
    _, w = layer()
    x, bias, b = (random(*shape).requires_grad_() for shape in [(2, 4, K), (N,), (K, N)])
    for operator, arguments in [
        (torch.ops.tl_ext.linear, (x, w._data, w._header, bias, "gelu", BF16)),
        (torch.ops.tl_ext.matmul, (x, b, BF16)),
        (torch.ops.tl_ext.unpack, (w._data, w._header)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_torch_compile_takes_every_m_in_one_graph(place, compiled):
    module, b = tl_ext.nn.Linear(K, N, activation="silu"), random(N, 80)
    _, foreign = layer()
    foreign = tl_ext.pack(foreign.unpack(), target="gfx1100" if place.startswith(("sm", "cuda")) else "sm_80")

    def model(x, w):
        return tl_ext.matmul(module(x), b), tl_ext.linear(x.to(w.dtype), w, out=x.new_empty(len(x), w.shape[0]))

    function = compiled(model)
    with torch.no_grad():
        with pytest.warns(UserWarning, match="warmup does it once"):
            results = [(x := random(5, K), function(x, foreign))]
            with torch.compiler.set_stance("fail_on_recompile"):
                results += [(x := random(m, K), function(x, foreign)) for m in (2, 150)]
        for x, got in results:
            torch.testing.assert_close(got, model(x, foreign), rtol=0, atol=0)


@on_one_target
def test_torch_compile_gives_gradients(place, compiled):
    (weight, w), x, seed = layer(), random(8, K).requires_grad_(), random(8, N)
    compiled(lambda x: tl_ext.linear(x, w))(x).backward(seed)
    assert_product(x.grad, seed, weight)


def test_meta_tensors_need_no_target():
    w = tl_ext.pack(torch.empty(N, K, dtype=BF16, device="meta"), target="sm_80")
    y = tl_ext.linear(torch.empty(2, 3, K, dtype=BF16, device="meta"), w, out_dtype="fp32")
    assert (y.shape, y.dtype, y.device.type) == ((2, 3, N), torch.float32, "meta")


@on_one_target
def test_an_activations_gradient_under_saved_tensor_hooks(place):
    (_, w), x = layer(), random(3, K).requires_grad_()
    (expected,) = torch.autograd.grad(tl_ext.linear(x, w, activation="relu").sum(), x)
    with torch.autograd.graph.save_on_cpu():
        tl_ext.linear(x, w, activation="relu").sum().backward()
    assert expected.any() and torch.equal(x.grad, expected)
