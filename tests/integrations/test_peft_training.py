"""Training adapters over packed layers, beside the same adapters over their unpacked weights."""

import copy
import pickle
from functools import partial

import peft
import pytest
import torch
from adapters import (
    MARKS,
    OPTIONS,
    Q,
    adapted,
    assert_equal,
    assert_near,
    gradients,
    logits,
    lora,
    pair,
    small,
)
from calls import BF16, assert_product, on_one_target, random
from cases import one_in, sampled
from mixtures import mixture
from models import FP16, assert_as_close
from schemes import assert_linear
from torch import nn

from tl_ext.formats import FORMATS
from tl_ext.nn import Linear, convert

pytestmark = MARKS


class Checked(torch.autograd.Function):
    """A plain layer's two products, rounded as a packed layer rounds them."""

    @staticmethod
    def forward(ctx, x, plain, packed):
        with torch.enable_grad():
            ctx.plain, ctx.x = plain, x.detach().requires_grad_()
            ctx.y = packed(ctx.x)
        assert_linear(ctx.y.detach(), x, packed.weight, plain.bias)
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, gradient):
        (of_x,) = torch.autograd.grad(ctx.y, ctx.x, gradient)
        assert_product(of_x, gradient, ctx.plain.weight)
        return of_x, None, None


SCHEMES = [None, *(scheme for scheme in FORMATS if scheme)]


@on_one_target
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    sampled([*((each, BF16) for each in SCHEMES), (None, FP16), ("w4a16", FP16)], [("w4a16", BF16)]),
)
def test_a_step_differs_from_the_unpacked_one_only_in_how_its_products_round(place, scheme, dtype):
    """Each product, forward and backward, is within its own bound. Given those roundings, not a bit differs."""
    packed, twin = pair(scheme, small(dtype))
    for name, layer in packed.named_modules():
        if isinstance(layer, Linear):
            plain = twin.get_submodule(name)
            plain.forward = lambda x, plain=plain, layer=layer: Checked.apply(x, plain, layer)
    got = gradients(adapted(packed, lora_dropout=0.25))
    assert len(got) == 14
    assert_equal(got, gradients(adapted(twin, lora_dropout=0.25)))


@pytest.mark.parametrize("name", one_in(2, OPTIONS))
def test_gradients(name):
    assert_near(gradients, *(adapted(each, **OPTIONS[name]) for each in pair()))


@on_one_target
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(place, reentrant):
    wanted, calls = gradients(copy.deepcopy(model := adapted(pair()[0], lora_dropout=0.25))), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.get_base_model().get_submodule(Q).register_forward_hook(lambda *_: calls.append(None))
    assert_equal(gradients(model), wanted)
    assert len(calls) == 2


@pytest.mark.parametrize("is_compiled", one_in(2, [False, True]))
@pytest.mark.parametrize("name", ["plain", "dora with dropout"])
@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_the_backward_pass_keeps_only_the_packed_weight(scheme, name, is_compiled):
    layers = convert(nn.Sequential(nn.Linear(64, 128, dtype=BF16)), scheme)
    data, kept = layers[0].weight._data, []
    model = adapted(layers, **OPTIONS[name]).train()
    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager") if is_compiled else model
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        run(random(5, 64).requires_grad_())
    assert any(x.data_ptr() == data.data_ptr() for x in kept)
    assert not [x.shape for x in kept if x.numel() >= 64 * 128 and x.data_ptr() != data.data_ptr()]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["plain", "dora"])
@on_one_target
def test_a_compiled_step(place, compiled, name):
    packed, twin = (adapted(each, **OPTIONS[name]) for each in pair())
    layer = packed.get_base_model().model.layers[0].mlp
    layer.forward = compiled(layer.forward)
    assert_near(gradients, packed, twin)


@pytest.mark.parametrize("scheme", one_in(2, ["w4a16", None]))
def test_a_model_that_is_prepared_for_kbit_training(scheme):
    packed, twin = pair(scheme)
    options = OPTIONS["copies"] | {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    rounded = gradients(adapted(copy.deepcopy(twin), **options))
    model, exact = (adapted(peft.prepare_model_for_kbit_training(each), **options) for each in (packed, twin))
    got = gradients(model.to("cpu"))
    assert got.keys() == rounded.keys() and logits(model).dtype == torch.float32
    found = [torch.cat([x.flatten().double() for x in each.values()]) for each in (got, rounded, gradients(exact))]
    assert_as_close(*found)


def test_autocast_and_adapters_of_16_bits():
    def in_autocast(model):
        with torch.autocast("cpu", BF16, enabled=model.dtype != torch.float64):
            return gradients(model)

    assert_near(in_autocast, *(adapted(each) for each in pair()))
    torch.manual_seed(1)
    model = peft.get_peft_model(pair()[0], lora(), autocast_adapter_dtype=False)
    assert {x.dtype for x in gradients(model).values()} == {BF16}


def test_several_adapters():
    base = logits((models := pair())[0])
    model, twin = (adapted(each) for each in models)
    for each in model, twin:
        torch.manual_seed(3)
        each.add_adapter("other", lora(target_modules=["q_proj", "lm_head"]))
        each.add_weighted_adapter(["default", "other"], [0.5, 2.0], "both", "cat")
    for name in "default", "other", "both":
        assert_near(partial(logits, adapter_names=[name]), model, twin)
    with model.disable_adapter():
        assert_equal(logits(model), base)
    assert_equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    assert_equal(logits(unloaded := model.unload()), base)
    assert type(unloaded.get_submodule(Q)) is Linear


@pytest.mark.exhaustive
@on_one_target
def test_gradients_pass_through_packed_experts(place):
    assert_near(
        gradients,
        *(adapted(each, target_modules=["q_proj", "v_proj"]) for each in pair(None, mixture("mixtral", vocab_size=64))),
    )
