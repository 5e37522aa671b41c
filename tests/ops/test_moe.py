"""`moe`'s results: for every format, for every routing, and in every kernel."""

from itertools import product

import pytest
import torch
from calls import BF16, GPUS, bits, on_gpus, on_one_target, random, sampled_on
from cases import one_in, sampled
from experts import INNER, WIDE, E, H, biases_for, checked_moe, experts, routing, tokens_for
from schemes import KINDS

import tl_ext
from tl_ext.gemm.heuristics import candidates
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.ops import moe
from tl_ext.ops.layer import Layer

FEW, SOME, MANY = 1, 21, 300
"""Tokens, which leave most experts without any, take narrow tiles, and take several wide ones for an expert."""


def run(tokens, kind="bf16", ids=None, biased=False, activation="silu", **sizes):
    gate_up, down = experts(kind, **sizes)
    drawn, weights = routing(tokens, 2 if ids is None else ids.shape[1], gate_up.shape[0])
    biases = biases_for(gate_up, down) if biased else {}
    x = tokens_for(gate_up, tokens)
    return checked_moe(x, gate_up, down, drawn if ids is None else ids, weights, activation, **biases)


TARGETS_BY_TURNS, COUNTS = ("sm_80", "sm_90a", "gfx942"), (FEW, SOME, MANY)
EMULATED = [("sm_90a", "mxfp4", SOME), ("sm_80", "int4 act-order", SOME), ("gfx942", "block", FEW)]
ON_A_GPU = [("mxfp4", SOME), ("block", MANY)]
FORMATS = list(product(["bf16", "fp16", *KINDS], COUNTS))
ROTATED = [(TARGETS_BY_TURNS[(i + i // 3) % 3], *case) for i, case in enumerate(FORMATS)]
"""Each format with each target, and with each count of tokens."""


@pytest.mark.parametrize(("target", "kind", "tokens"), sampled(dict.fromkeys(EMULATED + ROTATED), EMULATED))
def test_every_format_emulated(target, kind, tokens):
    with tl_ext.emulation(target):
        run(tokens, kind, biased=True)


@on_gpus
@pytest.mark.parametrize(("kind", "tokens"), sampled(FORMATS, ON_A_GPU))
def test_every_format_on_a_gpu(place, kind, tokens):
    run(tokens, kind, biased=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", sorted(set(TARGETS) - set(TARGETS_BY_TURNS)))
@pytest.mark.parametrize("kind", ["bf16", "int4", "int8"])
def test_every_target(target, kind):
    with tl_ext.emulation(target):
        for tokens in FEW, MANY:
            run(tokens, kind, biased=True)


@on_one_target
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "swiglu_oai"])
@pytest.mark.parametrize("biased", [False, True])
def test_activations(place, activation, biased):
    run(SOME, activation=activation, biased=biased)


ROUTINGS = {
    "an expert with none": lambda ids: torch.where(ids == 2, 3, ids),
    "all on one expert": lambda ids: torch.full_like(ids, E - 1),
    "one expert twice": lambda ids: ids[:, [0, 1, 0]],
    "int32": lambda ids: ids.int(),
    "other ranks' experts": lambda ids: torch.where(ids % 3 == 0, -1, torch.where(ids == 1, E, ids)),
    "only other ranks'": lambda ids: torch.where(ids % 2 == 0, -1, E).int(),
    "strided": lambda ids: ids.T.contiguous().T,
}


@pytest.mark.parametrize("name", ROUTINGS)
@pytest.mark.parametrize("tokens", sampled([(FEW,), (SOME,), (MANY,)], [(FEW,), (MANY,)]))
def test_routings(place, name, tokens):
    run(tokens, ids=ROUTINGS[name](routing(tokens)[0]))


@sampled_on("gfx942")
def test_more_tiles_than_a_panel_on_one_expert(place):
    run(1200, ids=torch.zeros(1200, 2, dtype=torch.int32), count=2, hidden=64, inner=32)


@pytest.mark.parametrize("place", [pytest.param("sm_90a", marks=pytest.mark.exhaustive), *GPUS], indirect=True)
@pytest.mark.parametrize("kind", one_in(3, ["block", "int8", "fp8"]))
def test_the_quantiser_gathers_many_tokens_for_a_wide_layer(place, kind, monkeypatch):
    monkeypatch.setattr(moe, "_refuse_strays", lambda ids, experts: None)
    (gate_up, down), (ids, weights) = experts(kind, count=3, hidden=136, inner=WIDE), routing(MANY, count=3)
    x, ids[::5, 0], ids[::7, 1] = tokens_for(gate_up, MANY), -1, 3
    clean = checked_moe(x, gate_up, down, ids, weights, **(biases := biases_for(gate_up, down)))
    x[1, -1], ids[2, 0] = torch.nan, 2**40
    got = tl_ext.moe(x, gate_up, down, ids, weights, **biases)
    assert got[1:3].isnan().all() and torch.equal(got[3:], clean[3:])


@sampled_on("gfx942")
@pytest.mark.parametrize("tokens", one_in(2, [70, 3]))
def test_512_experts_with_top_10(place, tokens):
    gate_up, down = tl_ext.pack(random(512, 32, 64), gated=True), tl_ext.pack(random(512, 64, 16))
    checked_moe(random(tokens, 64), gate_up, down, *routing(tokens, 10, 512))


@sampled_on("gfx942")
@pytest.mark.parametrize(
    ("kind", "hidden", "inner", "tokens"),
    one_in(6, list(product(["bf16", "int4 zeros 32", "int8"], [131, 1], [77], [SOME]))),
)
def test_odd_sizes(place, kind, hidden, inner, tokens):
    run(tokens, kind, biased=True, hidden=hidden, inner=inner)


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_no_tokens_or_no_choices(place, shape):
    got = tl_ext.moe(random(shape[0], H), *experts(), torch.zeros(shape, dtype=torch.int32), torch.ones(shape))
    assert torch.equal(got, torch.zeros(shape[0], H, dtype=BF16))


@on_one_target
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_weights_of_16_bits_and_an_x_with_gaps(place, dtype):
    ids, weights = routing(SOME)
    for x in random(SOME, H + 8)[:, 8:], random(SOME, H + 1)[:, 1:], random(H, SOME).T:
        checked_moe(x, *experts(), ids, weights.to(dtype))


@pytest.mark.parametrize(
    ("kind", "tokens"), sampled(product(["bf16", "mxfp4", "block"], [3, SOME, MANY]), [("bf16", 3), ("bf16", MANY)])
)
def test_a_nan_reaches_no_other_token(place, kind, tokens):
    (gate_up, down), (ids, weights) = experts(kind), routing(tokens)
    clean = tl_ext.moe(x := tokens_for(gate_up, tokens), gate_up, down, ids, weights)
    x[0, -1], weights[1, 0] = torch.nan, torch.nan
    got = tl_ext.moe(x, gate_up, down, ids, weights)
    assert got[:2].isnan().all() and clean.isfinite().all()
    assert torch.equal(got[2:], clean[2:])


@on_one_target
def test_the_weight_of_another_ranks_expert_is_not_read(place):
    ids, weights = routing(SOME)
    ids[:, 1], weights[:, 1] = -1, torch.nan
    assert checked_moe(random(SOME, H), *experts(), ids, weights).isfinite().all()


STRAYS = [(torch.int32, -2), (torch.int32, E + 1), (torch.int32, 2**31 - 1), (torch.int32, -(2**31))]
STRAYS += [(torch.int64, 2**32), (torch.int64, 2**32 - 1), (torch.int64, -(2**32) + 1), (torch.int64, -(2**63))]


@pytest.mark.parametrize("tokens", [2, MANY])
def test_a_stray_id_makes_its_token_nan(place, tokens, monkeypatch):
    """Emulated, the refusal is taken out, to see what the kernels do."""
    monkeypatch.setattr(moe, "_refuse_strays", lambda ids, experts: None)
    layer, (ids, weights), x = experts(), routing(tokens), random(tokens, H)
    clean = tl_ext.moe(x, *layer, ids, weights)
    for dtype, stray in STRAYS if tokens < MANY or x.is_cuda else STRAYS[::3]:
        ids[0, 1] = stray
        got = tl_ext.moe(x, *layer, ids.to(dtype), weights)
        assert got[0].isnan().all()
        assert torch.equal(got[1:], clean[1:])


@pytest.mark.parametrize(("dtype", "stray"), STRAYS)
def test_the_emulator_refuses_a_stray_id(dtype, stray):
    with tl_ext.emulation("sm_80"), pytest.raises(ValueError, match=f"from 0 to 5, or -1 or 6 .* not {stray}"):
        tl_ext.moe(random(1, H), *experts(), torch.tensor([[0, stray]], dtype=dtype), torch.ones(1, 2))


@pytest.mark.parametrize("place", [*one_in(3, ["gfx942", "sm_80", "sm_90a"]), *GPUS], indirect=True)
@pytest.mark.parametrize("kind", one_in(9, ["bf16", "mxfp4", "int4", "block", "int8"]))
def test_batch_invariance(place, kind):
    (gate_up, down), (ids, weights) = experts(kind), routing(MANY)
    x = tokens_for(gate_up, MANY)
    with tl_ext.set_batch_invariant(True):
        whole = checked_moe(x, gate_up, down, ids, weights)
        for count in FEW, SOME, 100:
            some = torch.randperm(MANY)[:count]
            assert torch.equal(bits(tl_ext.moe(x[some], gate_up, down, ids[some], weights[some])), bits(whole[some]))


@pytest.fixture
def forced(monkeypatch):
    """Makes each GEMM take its candidate of this number, counting around. Gives the most that any has."""

    def force(number):
        counts = []

        def choose(layer, m):
            counts.append(len(configs := candidates(layer.desc)))
            return configs[number % len(configs)]

        moe.plan_for.cache_clear()
        monkeypatch.setattr(Layer, "choose", choose)
        return counts

    yield force
    moe.plan_for.cache_clear()


@on_one_target
def test_the_order_of_the_slots_changes_no_bit(place, forced):
    """Atomics decide it. The last candidate is a decode kernel, whose blocks start at different places along K."""
    forced(-1)
    (gate_up, down), (ids, weights) = experts("fp16", count=3, hidden=4096, inner=32), routing(40, count=3)
    x, order = tokens_for(gate_up, 40), torch.randperm(40)
    shuffled = tl_ext.moe(x[order], gate_up, down, ids[order], weights[order])
    assert torch.equal(shuffled, tl_ext.moe(x, gate_up, down, ids, weights)[order])


MOST_CANDIDATES = 18


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("place", "kind"),
    [
        ("sm_90a", "bf16"),
        *(pytest.param("cuda", kind, marks=pytest.mark.cuda) for kind in ("bf16", "int4", "mxfp4", "block")),
    ],
    indirect=["place"],
)
@pytest.mark.parametrize("number", range(MOST_CANDIDATES))
def test_every_candidate(place, kind, number, forced):
    counts = forced(number)
    shares = torch.tensor([2, 9, 40, 75, 150, 300.0])  # Tiles of many widths.
    run(MANY, kind, ids=shares.multinomial(2 * MANY, replacement=True).view(MANY, 2), biased=number % 2)
    assert max(counts) <= MOST_CANDIDATES


@on_gpus
@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_a_graph_replays_with_other_experts_and_repeats_its_bits(place, tokens):
    layer, x, (ids, weights), graph = experts(), random(tokens, H), routing(tokens), torch.cuda.CUDAGraph()
    tl_ext.moe(x, *layer, ids, weights)
    with torch.cuda.graph(graph):  # The second call starts while the first still runs.
        got = tl_ext.moe(tl_ext.moe(x, *layer, ids, weights) / 1024, *layer, ids, weights)
    for _ in range(5):
        ids.copy_(routing(tokens)[0])
        graph.replay()
        assert torch.equal(got, checked_moe(checked_moe(x, *layer, ids, weights) / 1024, *layer, ids, weights))


@on_gpus
def test_the_host_never_waits(place):
    layer, x, (ids, weights) = experts(), random(MANY, H).requires_grad_(), routing(MANY)
    tl_ext.moe(x, *layer, ids, weights)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert tl_ext.moe(x, *layer, ids, weights).shape == x.shape
    finally:
        torch.cuda.set_sync_debug_mode("default")


@on_gpus
def test_more_than_2_to_the_31_elements(place, whole_gpu):
    with whole_gpu():
        count, size = 66, 4096  # The last two experts start past that.
        plain, last = (tl_ext.pack(random(2 * size, size) / 64, gated=True) for _ in range(2))
        gate_up = tl_ext.stack([plain] * (count - 1) + [last])
        down = tl_ext.stack([tl_ext.pack(random(size, size) / 64)] * count)
        assert gate_up.shape.numel() > 2**31
        for tokens in FEW, MANY:
            ids = torch.tensor([count - 1, count - 2]).expand(tokens, 2)
            checked_moe(random(tokens, size), gate_up, down, ids, torch.rand(tokens, 2))


@pytest.mark.parametrize("count", [8, 1024])
def test_scratch_grows_with_the_pairs_alone(count, monkeypatch):
    tokens, top_k, sizes = 5000, 4, []
    monkeypatch.setattr("tl_ext.ops.launch.launcher", skip := lambda *_: lambda *_: None)
    monkeypatch.setattr("tl_ext.ops.moe.launcher", skip)
    monkeypatch.setattr(
        torch, "empty_strided", lambda shape, *_, **kw: sizes.append(x := torch.empty(shape, **kw)) or x
    )
    with tl_ext.emulation("sm_90a"):
        gate_up, down = tl_ext.pack(random(count, 2 * 16, 8), gated=True), tl_ext.pack(random(count, 8, 16))
        tl_ext.moe(random(tokens, 8), gate_up, down, *routing(tokens, top_k, count))
    moe.plan_for.cache_clear()
    assert 0 < sum(x.nbytes for x in sizes) <= tokens * top_k * (2 * (16 + 8 + 8) + 12) + 32 * (count + 1)


def refusals():
    gate_up, down = experts()
    ids, weights = routing(3)
    yield {"x": random(3, H + 8)}, ValueError, rf"x must be \[T, {H}\]"
    yield {"x": random(1, 3, H)}, ValueError, rf"x must be \[T, {H}\]"
    yield {"x": random(3, H, dtype=torch.float32)}, TypeError, "x must be torch.float16 or torch.bfloat16"
    yield {"x": random(3, H, dtype=torch.float16)}, TypeError, "the weight's dtype"
    yield {"gate_up": gate_up.unpack()}, TypeError, "gate_up must come from tl_ext.pack"
    yield {"gate_up": gate_up[0]}, ValueError, r"gate_up must be \[E, N, K\]"
    yield {"gate_up": tl_ext.pack(gate_up.unpack())}, ValueError, "gate_up must be gated"
    yield {"down": down[1:]}, ValueError, rf"down must be \[{E}, {H}, {INNER}\]"
    yield {"down": down.to("meta")}, ValueError, "x is on cpu and down on meta"
    yield {"down": tl_ext.pack(random(1025, 8, 8))}, ValueError, "1024 experts"
    many = {"x": random(1, H), "expert_ids": ids[:1], "expert_weights": weights[:1]}
    yield {name: x.expand(2**26, -1) for name, x in many.items()}, ValueError, "x's rows may span 17179869184"
    yield {"expert_ids": ids.short()}, TypeError, "expert_ids must be torch.int32 or torch.int64"
    yield {"expert_ids": weights, "expert_weights": ids}, TypeError, "expert_ids must be"
    yield {"expert_ids": ids.tolist()}, TypeError, "expert_ids must be a dense torch tensor"
    yield {"expert_ids": ids[:2], "expert_weights": weights[:2]}, ValueError, r"must both be \[3, k\]"
    yield {"expert_weights": weights[:, :1]}, ValueError, r"must both be \[3, k\]"
    yield {"expert_weights": weights.double()}, TypeError, "expert_weights must be"
    yield {"activation": None}, ValueError, "must name the model's own"
    yield {"activation": "swish"}, ValueError, "one of .*swiglu_oai"
    yield {"gate_up_bias": random(2 * INNER)}, ValueError, rf"gate_up_bias must be \[{E}, {2 * INNER}\]"
    yield {"down_bias": random(E, H, dtype=torch.float64)}, TypeError, "down_bias must be"


def test_bad_input_is_refused_before_any_launch(monkeypatch):
    monkeypatch.setattr(moe.Plan, "__call__", None)
    with tl_ext.emulation("sm_80"):
        names = "x", "gate_up", "down", "expert_ids", "expert_weights"
        usual = dict(zip(names, (random(3, H), *experts(), *routing(3)), strict=True))
        for changes, error, message in refusals():
            with pytest.raises(error, match=message):
                tl_ext.moe(**usual | changes)
