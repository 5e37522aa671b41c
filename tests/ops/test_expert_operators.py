"""`moe` and `grouped_linear` as torch operators, and their warm-up."""

import pytest
import torch
from calls import BF16, gated_output, on_one_target, random, sampled_on
from cases import sampled
from experts import INNER, WIDE, E, H, biases_for, experts, routing, stacked, tokens_for

import tl_ext
from tl_ext.ops import grouped, moe, warmup
from tl_ext.runtime import context


def dense_moe(x, gate_up, down, ids, weights, activation, gate_up_bias, down_bias):
    """Every expert on every token."""
    inner = gated_output(x @ gate_up.mT + gate_up_bias[:, None], activation)
    shares = (weights[..., None] * (ids[..., None] == torch.arange(len(down)))).sum(1)
    return torch.einsum("te,eth->th", shares, inner @ down.mT + down_bias[:, None])


def assert_gradients(ours, theirs, inputs, roundings):
    """Each passes so many roundings to 16 bits."""
    leaves, exact = (
        [x.to(dtype or x.dtype, copy=True).requires_grad_() for x in inputs] for dtype in (None, torch.double)
    )
    seed = random(*(result := ours(*leaves)).shape, dtype=result.dtype)
    wanted = torch.autograd.grad(theirs(*exact), exact, seed.double())
    for got, expected, x in zip(torch.autograd.grad(result, leaves, seed), wanted, inputs, strict=True):
        eps = max(torch.finfo(x.dtype).eps, torch.finfo(result.dtype).eps)
        assert got.dtype == x.dtype
        assert (got - expected).norm() <= roundings * eps / 2 * expected.norm()


CASES = [("bf16", "silu"), ("bf16", "swiglu_oai"), ("fp16", "gelu"), ("nvfp4 fp16", "gelu_tanh"), ("mxfp4", "silu")]


@on_one_target
@pytest.mark.parametrize(("kind", "activation"), sampled(CASES, CASES[1:2]))
def test_moes_gradients(place, kind, activation):
    (gate_up, down), (ids, weights) = experts(kind), routing(21)
    ids[::3, 0], ids[1::5, 1] = -1, E
    plain = [w.unpack(torch.float32).double() for w in (gate_up, down)]

    def ours(x, weights, first, second):
        return tl_ext.moe(x, gate_up, down, ids, weights, activation=activation, gate_up_bias=first, down_bias=second)

    def theirs(x, weights, *biases):
        return dense_moe(x, *plain, ids, weights, activation, *biases)

    inputs = tokens_for(gate_up, 21), weights, *biases_for(gate_up, down).values()
    assert_gradients(ours, theirs, inputs, roundings=4)


@on_one_target
@pytest.mark.parametrize("gated", sampled([(False,), (True,)], [(False,)]))
def test_grouped_linears_gradients(place, gated):
    w, offs = stacked("bf16", E, H, INNER, gated), torch.tensor([3, 3, 10, 11, 19, 20], dtype=torch.int32)
    owners = torch.searchsorted(offs, torch.arange(22), right=True)

    def theirs(x, bias):
        sums = x @ w.unpack().double().mT + bias[:, None]
        every = gated_output(sums, None) if gated else sums
        return torch.einsum("me,emn->mn", (owners[:, None] == torch.arange(E)).double(), every)

    assert_gradients(lambda x, b: tl_ext.grouped_linear(x, w, offs, b), theirs, (random(22, INNER), random(E, H)), 2)


@on_one_target
def test_opcheck(place):
    (gate_up, down), (ids, weights), offs = experts(), routing(21), torch.arange(3, 21, 3, dtype=torch.int32)
    x, inner, weights, *biases = (
        each.requires_grad_()
        for each in (random(21, H), random(21, INNER), weights, *biases_for(gate_up, down).values())
    )
    layer = gate_up._data, gate_up._header, down._data, down._header
    for operator, arguments in [
        (torch.ops.tl_ext.moe, (x, *layer, ids, weights, "silu", *biases)),
        (torch.ops.tl_ext.grouped_linear, (inner, *layer[2:], offs, biases[1], None, BF16)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@on_one_target
def test_torch_compile_takes_every_count_of_tokens_in_one_graph(place, compiled):
    gate_up, down = experts()

    def model(x, ids, weights, offs):
        return tl_ext.moe(x, gate_up, down, ids, weights), tl_ext.grouped_linear(x[:, :INNER], down, offs)

    function = compiled(model)
    with torch.no_grad():
        for tokens in 21, 3, 300:
            ids, weights = routing(tokens)
            arguments = random(tokens, H), ids, weights, (ids[:, :1] <= torch.arange(E)).sum(0, dtype=torch.int32)
            with torch.compiler.set_stance("default" if tokens == 21 else "fail_on_recompile"):
                got = function(*arguments)
            torch.testing.assert_close(got, model(*arguments), rtol=0, atol=0)


@sampled_on("gfx942", among=["gfx942"])
def test_torch_compile_gives_gradients(place, compiled):
    layer, (ids, weights) = experts(), routing(21)
    leaves, seed = (random(21, H).requires_grad_(), weights.requires_grad_()), random(21, H)

    def model(x, weights):
        return tl_ext.moe(x, *layer, ids, weights)

    got, expected = (torch.autograd.grad(each(*leaves), leaves, seed) for each in (compiled(model), model))
    assert all((a - b).norm() <= torch.finfo(BF16).eps * b.norm() for a, b in zip(got, expected, strict=True))


def test_meta_tensors_need_no_target():
    with torch.device("meta"):
        gate_up, down = (tl_ext.pack(random(E, H, k), gated=k == H, target="sm_80") for k in (H, H // 2))
        assert tl_ext.moe(random(3, H), gate_up, down, *routing(3)).shape == (3, H)
        assert tl_ext.grouped_linear(random(3, H), gate_up, torch.empty(E, dtype=torch.int32)).shape == (3, H // 2)


@on_one_target
def test_a_weight_from_another_target_is_repacked(place):
    layer, arguments = experts(), routing(21)
    target, x = "gfx1100" if place.startswith(("sm", "cuda")) else "sm_80", random(21, H)
    foreign = [tl_ext.pack(w.unpack(), gated=w.gated, target=target) for w in layer]
    assert torch.equal(tl_ext.moe(x, *foreign, *arguments), tl_ext.moe(x, *layer, *arguments))


@pytest.mark.parametrize(
    ("target", "kinds"),
    sampled(
        [(t, k) for t in ("sm_90a", "gfx942") for k in [("block", "block"), ("mxfp4", "static fp8"), ("bf16", "int4")]],
        [("sm_90a", ("block", "block"))],
    ),
)
@pytest.mark.parametrize(("is_invariant", "inner"), [(False, INNER), (False, WIDE), (True, WIDE)])
def test_warmup_covers_every_count_of_tokens(target, kinds, is_invariant, inner, monkeypatch):
    """Nothing is built or run. It compares the kernels that are asked for."""
    warmed, used = set(), set()
    monkeypatch.setattr(warmup, "build_all", lambda jobs: warmed.update(kernel for kernel, _ in jobs))
    for module in "launch", "prologue", "moe", "grouped":
        monkeypatch.setattr(f"tl_ext.ops.{module}.launcher", lambda kernel, _: used.add(kernel) or (lambda *_: None))
    monkeypatch.setattr(context.DeviceContext, "empty", lambda _, shape, __, dtype: torch.empty(shape, dtype=dtype))
    try:
        with tl_ext.emulation(target), tl_ext.set_batch_invariant(is_invariant):
            module = torch.nn.Module()
            module.gate_up, module.down = (experts(kind, inner=inner)[i].to(BF16) for i, kind in enumerate(kinds))
            module.activation = "swiglu_oai"
            tl_ext.warmup([module, module.down])
            for tokens in *range(1, 20), 100, 300, 1000, 20000:
                x, (ids, weights) = torch.empty(tokens, H, dtype=BF16), routing(tokens)
                tl_ext.moe(x, module.gate_up, module.down, ids, weights, activation="swiglu_oai")
                tl_ext.grouped_linear(x.new_empty(tokens, inner), module.down, torch.zeros(E, dtype=torch.int32))
    finally:
        moe.plan_for.cache_clear()
        grouped.gemm_for.cache_clear()
    assert len(used) > 4 and used <= warmed
