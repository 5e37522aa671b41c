"""A backward pass through packed layers: refused until their weights are frozen."""

import copy
import pickle

import pytest
import torch
from calls import BF16, assert_product, bits, on_one_target, random
from torch import nn

from tl_ext.nn import Linear, convert

NEVER_FROZEN = r"never frozen.*requires_grad_\(False\)"
pytestmark = [on_one_target, pytest.mark.usefixtures("place")]


def plain(bias=True):
    return nn.Sequential(nn.Linear(64, 32, bias, dtype=BF16), nn.ReLU(inplace=True))


def from_the_meta_device():
    with torch.device("meta"):
        model = convert(plain())
    model.load_state_dict(convert(plain()).state_dict(), assign=True)
    assert not any(each.is_meta for each in model.parameters())
    return model


def in_inference_mode():
    model = plain(bias=False)
    with torch.inference_mode():
        convert(model)
    return model


UNFROZEN = {
    "converted": lambda: convert(plain()),
    "without a bias": lambda: convert(plain(bias=False)),
    "quantised": lambda: convert(plain(), "w4a16"),
    "from_linear": lambda: Linear.from_linear(plain()[0]),
    "made new": lambda: Linear(64, 32),
    "copied": lambda: copy.deepcopy(convert(plain())),
    "pickled": lambda: pickle.loads(pickle.dumps(convert(plain()))),
    "cast": lambda: convert(plain().half()).bfloat16(),
    "thawed": lambda: convert(plain().requires_grad_(False)).requires_grad_(),
    "from the meta device": from_the_meta_device,
    "in inference mode": in_inference_mode,
}


@pytest.mark.parametrize("name", UNFROZEN)
def test_it_infers_and_refuses_to_train(name):
    model, x = UNFROZEN[name](), random(3, 64)
    with torch.no_grad():
        expected = model(x)
    y = model(x)
    assert torch.equal(bits(y.detach()), bits(expected))
    with pytest.raises(RuntimeError, match=NEVER_FROZEN):
        y.sum().backward()


def as_peft_does(model):
    for parameter in convert(model).parameters():
        parameter.requires_grad = False


@pytest.mark.parametrize(
    "freeze",
    [
        lambda model: convert(model.requires_grad_(False)),
        lambda model: convert(model).requires_grad_(False),
        lambda model: convert(model)[0].weight.requires_grad_(False),
        lambda model: setattr(convert(model)[0].weight, "requires_grad", False),
        as_peft_does,
    ],
)
def test_a_frozen_layer_passes_gradients(freeze):
    model, x, seed = plain()[:1], random(3, 64).requires_grad_(), random(3, 32)
    freeze(model)
    assert not model[0].weight.requires_grad
    copy.deepcopy(model)(x).backward(seed)
    assert_product(x.grad, seed, model[0].weight.unpack())


def test_a_gradient_for_x_alone_needs_no_freezing():
    model, x, seed = convert(plain()[:1]), random(3, 64).requires_grad_(), random(3, 32)
    assert_product(torch.autograd.grad(model(x), x, seed)[0], seed, model[0].weight.unpack())


def test_compiled_code_infers_and_refuses_to_train():
    model, x = convert(plain()), random(3, 64).requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    y = compiled(x)
    assert torch.equal(y, model(x))
    with pytest.raises(RuntimeError, match=NEVER_FROZEN):
        y.sum().backward()
    model.requires_grad_(False)
    compiled(x).sum().backward()
    assert x.grad.any()


def test_compiled_code_sees_a_thaw():
    model, x = convert(plain()).requires_grad_(False), random(3, 64).requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(x).sum().backward()
    model.requires_grad_()
    with pytest.raises(RuntimeError, match=NEVER_FROZEN):
        compiled(x).sum().backward()
