"""The module of experts, and their shards."""

import copy
import io
import pickle

import pytest
import torch
from calls import BF16, on_one_target, random
from cases import one_in
from checkpoints import IMPORTERS, saved_as
from mixtures import E, H, I
from schemes import KINDS, int4_parts, quantised, varied

import tl_ext
from tl_ext.nn import Experts
from tl_ext.weights.joining import stack_of
from tl_ext.weights.shards import shard


def experts(scheme=None, activation="silu", target=None):
    def packed(n, k, gated):
        w, options = random(E, n, k) / 8, {"gated": gated, "target": target}
        return tl_ext.quantize(w, scheme, **options) if scheme else tl_ext.pack(w, **options)

    biases = {"gate_up_bias": random(E, 2 * I), "down_bias": random(E, H)}
    return Experts(packed(2 * I, H, True), packed(H, I, False), activation=activation, **biases)


def routed(tokens=5):
    return random(tokens, H), torch.randint(E, (tokens, 2)), torch.rand(tokens, 2).to(BF16)


def assert_same(got, wanted):
    torch.testing.assert_close(got.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@on_one_target
def test_it_is_moe_with_its_weights_and_biases(place):
    layer, (x, ids, weights) = experts(activation="swiglu_oai"), routed()
    biases = {"gate_up_bias": layer.gate_up_bias, "down_bias": layer.down_bias}
    wanted = tl_ext.moe(x, layer.gate_up, layer.down, ids, weights, activation="swiglu_oai", **biases)
    assert torch.equal(layer(x, ids, weights), wanted) and wanted.any()
    with torch.autocast(x.device.type, torch.float16):
        assert torch.equal(layer(x.float(), ids, weights), wanted)


@pytest.mark.exhaustive
@on_one_target
def test_it_compiles_and_passes_gradients(place):
    layer, results = experts(activation="swiglu_oai"), []
    x, ids, weights = routed()
    inputs = [each.requires_grad_() for each in (x, weights, layer.gate_up_bias, layer.down_bias)]
    for call in layer, torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"):
        y = call(x, ids, weights)
        results.append([y, *torch.autograd.grad(y.sum(), inputs)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert all(each.any() for each in results[0])


@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_it_is_copied_saved_and_cast(scheme):
    layer, file = experts(scheme, "gelu", "sm_90a"), io.BytesIO()
    torch.save(layer.state_dict(), file)
    (other := experts(scheme, "gelu", "sm_90a")).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    (assigned := experts(None, "gelu", "gfx942").to("meta")).load_state_dict(layer.state_dict(), assign=True)
    for each in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), other, assigned:
        assert_same(each, layer)
        assert (each.activation, each.num_experts, each.hidden_size, each.intermediate_size) == ("gelu", E, H, I)
    assert b"tl_ext.nn.experts" not in pickle.dumps(layer)
    assert {each.dtype for each in (layer.half().gate_up, layer.down, layer.down_bias)} == {torch.float16}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda ours: {"down": ours.down.unpack()}, TypeError, "down must be a PackedWeight"),
        (lambda ours: {"gate_up": ours.gate_up[0]}, ValueError, r"gate_up .*\[E, N, K\]"),
        (lambda ours: {"gate_up": ours.down}, ValueError, "gate_up must be gated"),
        (lambda ours: {"down": ours.down[1:]}, ValueError, r"down must be \[4, 64, 128\]"),
        (lambda ours: {"down_bias": ours.gate_up_bias}, ValueError, r"down_bias must be \[4, 64\]"),
        (lambda ours: {"activation": "mish"}, ValueError, "activation must"),
        (lambda ours: {"activation": None}, ValueError, "activation must"),
    ],
)
def test_what_makes_no_experts_is_refused(change, error, message):
    ours = experts(target="sm_80")
    with pytest.raises(error, match=message):
        Experts(**{"gate_up": ours.gate_up, "down": ours.down} | change(ours))


@pytest.mark.parametrize(
    ("kind", "target"), one_in(3, [(k, t) for k in ("plain", *KINDS) for t in ("sm_90a", "gfx942")])
)
def test_shards_hold_each_expert_exactly(kind, target):
    def one(n, k, gated):
        return tl_ext.pack(varied(n, k), gated=gated) if kind == "plain" else quantised(kind, n, k, gated)

    with tl_ext.emulation(target):
        gate_up, down = (tl_ext.stack([one(*size) for _ in range(3)]) for size in [(512, 40, True), (40, 256, False)])
        for w, axis in (gate_up, 0), (down, 1):
            shards = [shard(w, axis, rank, 2) for rank in range(2)]
            assert {(each.scheme, each.gated) for each in shards} == {(w.scheme, w.gated)}
            runs = [each.unpack(torch.float32).unflatten(1, (1 + w.gated, -1)) for each in shards]
            assert torch.equal(torch.cat(runs, axis + 2).flatten(1, 2), w.unpack(torch.float32))
            assert w.input_scale is None or torch.equal(shards[1].input_scale, w.input_scale)


@pytest.mark.parametrize("step", [1, -1])
def test_experts_may_differ_in_their_groups_zero_points_and_order(step):
    """A writer leaves an expert that no token reached in its own order, and each shard pads its groups."""

    def imported(size, groups, has_zeros):
        codes, scales, zeros = int4_parts(24, 256, size)
        tensors = saved_as("gptq-2", codes[:, : len(groups)], scales, zeros if has_zeros else None, groups // size)
        return IMPORTERS["gptq-2"](**tensors, target="sm_90a")

    orders = torch.arange(200), torch.randperm(200), torch.randperm(256)[:200]
    weights = [imported(*each) for each in zip((128, 64, 32), orders, (False, True, False), strict=True)][::step]
    w = copy.deepcopy(stack_of(3, iter(weights)))
    assert torch.equal(w.unpack(), torch.stack([each.unpack() for each in weights]))
