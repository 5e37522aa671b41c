"""`convert` on transformers' mixtures of experts."""

import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from calls import GPUS
from cases import sampled
from mixtures import FAMILIES, E, H, I, mixture
from models import EXPERTS, assert_as_close, assert_its_logits, assert_same_state, only_experts, unpacked_twin
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import tl_ext
from tl_ext.formats import FORMATS
from tl_ext.nn import Experts, Linear, convert

pytestmark = pytest.mark.filterwarnings("ignore:these linear layers are left")
CASES = [
    (place, family, scheme) for place in ("sm_90a", "gfx942") for family in FAMILIES for scheme in (None, *FORMATS)
]
USUAL = [*((family, None) for family in FAMILIES), ("qwen3_moe", "w4a16"), ("gpt_oss", "w4a16_mxfp4")]


@pytest.mark.parametrize(
    ("place", "family", "scheme"),
    [
        *sampled(CASES, [("gfx942", *case) for case in USUAL]),
        *(
            pytest.param(*gpu.values, *case, marks=[*gpu.marks, *[pytest.mark.exhaustive] * (case not in USUAL[:4])])
            for gpu in GPUS
            for case in (each[1:] for each in CASES[: len(CASES) // 2])
        ),
    ],
    indirect=["place"],
)
def test_a_converted_model_gives_transformers_logits(place, family, scheme):
    with torch.device("cpu"):
        plain = mixture(family)
    model = convert(copy.deepcopy(plain.to(torch.get_default_device())), scheme, filter=only_experts)
    ours = model.get_submodule(EXPERTS)
    assert type(ours) is Experts and ours.gate_up.scheme == ours.down.scheme == scheme and not ours.training
    assert_its_logits(model, unpacked_twin(plain, ours) if scheme else plain)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_generates_and_compiles(family):
    plain, tokens = mixture(family), torch.tensor([[3, 17, 9, 21, 8]])
    with tl_ext.emulation("gfx942"), torch.no_grad():
        model = convert(copy.deepcopy(plain))
        got = model(tokens, use_cache=False).logits
        assert torch.equal(
            torch.compile(model, fullgraph=True, backend="aot_eager")(tokens, use_cache=False).logits, got
        )
        assert model.generate(tokens, max_new_tokens=2, do_sample=False)[0, 5] == got[0, -1].argmax()
    assert_as_close(got, plain(tokens).logits, plain.double()(tokens).logits)


@pytest.mark.exhaustive
def test_the_benchmarks_model_is_made_of_separate_copies_of_a_layer(monkeypatch):
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[2] / "benchmarks")
    benchmark, plain = runpy.run_path(str(folder / "mixture.py")), mixture("qwen3_moe", initializer_range=1.0)
    with tl_ext.emulation("gfx942"), torch.no_grad():
        ours = convert(copy.deepcopy(plain), filter=only_experts)
        ours, plain = (benchmark["deepened"](each, 2) for each in (ours, plain))
        assert len({layer.mlp.experts.down._data.data_ptr() for layer in ours.model.layers}) == 2
        assert benchmark["experts_in_use"](ours, 1) == 2
        got, rounded = (benchmark["step"](each, 2)() for each in (ours, plain))
        assert_as_close(got, rounded, benchmark["step"](plain.double(), 2)())


def test_quantising_is_quantize_on_the_fused_tensor():
    plain, options = mixture("qwen3_moe"), {"group_size": 32, "symmetric": False, "target": "sm_90a"}
    ours, theirs = (
        convert(copy.deepcopy(plain), "w4a16", **options).get_submodule(EXPERTS),
        plain.get_submodule(EXPERTS),
    )
    assert_same_state(ours.gate_up, tl_ext.quantize(theirs.gate_up_proj, "w4a16", gated=True, **options))
    assert_same_state(ours.down, tl_ext.quantize(theirs.down_proj, "w4a16", **options))


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("swish", "silu"),
        ("gelu", "gelu"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("relu", "relu"),
    ],
)
def test_the_activation_is_the_models(name, activation):
    model = convert(mixture("mixtral", hidden_act=name), target="sm_80")
    assert model.get_submodule(EXPERTS).activation == activation


class Doubled(MixtralExperts):
    def forward(self, *inputs):
        return 2 * super().forward(*inputs)


def changed(change, family="mixtral"):
    def make():
        change((model := mixture(family)).get_submodule(EXPERTS), model)
        return model

    return make


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (changed(lambda it, _: setattr(it, "limit", 7.25), "gpt_oss"), "the experts' gate is none of relu, gelu, silu"),
        (changed(lambda it, _: setattr(it, "alpha", 1.7), "gpt_oss"), "the experts' gate is none of"),
        (lambda: mixture("mixtral", hidden_act="gelu_10"), "the experts' gate is none of"),
        (lambda: mixture("mixtral", hidden_act="quick_gelu"), "the experts' gate is none of"),
        (lambda: mixture("mixtral", hidden_act="prelu"), "its activation has weights"),
        (changed(lambda it, _: setattr(it, "act_fn", torch.nn.Hardtanh(0, 1e6))), "the experts' gate is none of"),
        (changed(lambda it, _: setattr(it, "has_gate", False)), "the experts have no gate"),
        (changed(lambda it, _: setattr(it, "__class__", Doubled)), "the experts are fused .* multiplies by itself"),
        (changed(lambda it, _: setattr(it, "norm", torch.nn.Tanh())), "it has norm, which would be lost"),
        (changed(lambda it, _: it.register_forward_hook(lambda *_: None)), "it has hooks"),
        (changed(lambda it, model: setattr(model, "twin", it.down_proj)), "its down_proj is tied to twin"),
        (changed(lambda _, model: setattr(model.model.layers[0].mlp, "forward", print)), "its block's forward is"),
        (changed(lambda it, _: it.float()), "it is torch.float32"),
        (changed(lambda it, _: it.down_proj[2, 0].fill_(torch.inf)), "the weight holds an infinity"),
    ],
)
def test_experts_that_it_cannot_run_are_left_whole_and_named(make, reason):
    model = make()
    before, state = (each := model.get_submodule(EXPERTS)), copy.deepcopy(each.state_dict())
    with pytest.warns(UserWarning, match=f"{re.escape(EXPERTS)}: {reason}"):
        convert(model, "w4a16", target="sm_80")
    assert model.get_submodule(EXPERTS) is before and type(model.lm_head) is Linear
    torch.testing.assert_close(before.state_dict(), state, rtol=0, atol=0)


def test_a_filter_for_linear_layers_sees_an_expert_as_one():
    model, seen = mixture("gpt_oss"), {}
    with pytest.warns(UserWarning, match="experts: the filter leaves it out"):
        convert(model, filter=lambda name, layer: seen.setdefault(name, layer).out_features < 2 * I, target="sm_80")
    layer, gate = seen[EXPERTS], model.get_submodule(EXPERTS).gate_up_proj[0, :, ::2].T
    assert type(layer) is torch.nn.Linear and layer.in_features == H and torch.equal(layer.weight[:I], gate)


def test_a_router_that_is_a_linear_layer_keeps_its_precision():
    model = mixture("afmoe", num_experts=E, moe_intermediate_size=I, num_dense_layers=0)
    with pytest.warns(UserWarning, match=r"mlp\.router\.gate: it is a router's"):
        convert(model, "w4a16", target="sm_80")
    mlp = model.model.layers[0].mlp
    assert (type(mlp.router.gate), type(mlp.shared_experts.gate_proj)) == (torch.nn.Linear, Linear)
    with pytest.warns(UserWarning, match=r"(?s)experts.*: it is packed already, as w4a16.*it is a router's"):
        convert(model, "w8a8_int8", target="sm_80")


def test_experts_cannot_replace_themselves():
    with pytest.raises(TypeError, match="convert the module that holds them"):
        convert(mixture("mixtral").get_submodule(EXPERTS), target="sm_80")


def test_experts_must_be_frozen_to_train_the_router():
    with tl_ext.emulation("gfx942"):
        model = convert(mixture("mixtral").requires_grad_(), filter=only_experts)
        block, x = model.model.layers[0].mlp, torch.randn(1, 5, H, dtype=torch.bfloat16)
        assert block.experts.gate_up.requires_grad and block.experts.down.requires_grad
        with pytest.raises(RuntimeError, match="never frozen"):
            torch.autograd.grad(block(x).sum(), list(block.experts.parameters()))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_states_with_packed_experts_and_with_plain_ones_load(family):
    """A state that was saved while `convert` left experts has them plain, beside quantised layers."""
    plain, options = mixture(family), {"target": "sm_80"}
    older = convert(copy.deepcopy(plain), "w4a16", filter=lambda name, _: name != EXPERTS, **options)
    newer = convert(copy.deepcopy(plain), "w4a16", **options)
    for saved, wanted in (newer, newer), (older, convert(copy.deepcopy(older), **options)):
        with torch.device("meta"):
            empty = convert(mixture(family), "w4a16", **options)
        empty.load_state_dict(saved.state_dict(), assign=True)
        assert_same_state(empty, wanted)
    (other := convert(mixture(family), **options)).load_state_dict(plain.state_dict())
    assert_same_state(other, convert(copy.deepcopy(plain), **options))
    with pytest.raises(RuntimeError, match=r"size mismatch for .*experts\.gate_up_proj"):
        plain.load_state_dict(convert(copy.deepcopy(plain), filter=only_experts, **options).state_dict(), strict=False)
