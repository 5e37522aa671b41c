"""What the importers do alike."""

import pytest
import torch
from importing import CALLS, HOPPER, SPOILED, assert_same, every_target, refused, valid

pytestmark = pytest.mark.filterwarnings("error")
every_call = pytest.mark.parametrize("form", CALLS)


@every_call
@every_target
def test_inputs_are_neither_changed_nor_kept(form, target, device):
    tensors = valid(form)
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    weight = CALLS[form](**tensors, target=target)
    expected = weight.unpack()
    for name, tensor in tensors.items():
        assert torch.equal(tensor.view(torch.uint8), before[name].view(torch.uint8))
        tensor.view(torch.uint8).zero_()
    assert_same(weight.unpack(), expected)


@every_call
def test_strided_tensors_and_parameters(form, device):
    tensors = valid(form)
    views = {
        name: torch.nn.Parameter(torch.stack((x, x), -1)[..., 1], x.is_floating_point()) for name, x in tensors.items()
    }
    weight = CALLS[form](**views, target=HOPPER).unpack()
    assert not weight.requires_grad
    assert_same(weight, CALLS[form](**tensors, target=HOPPER).unpack())


@every_call
@pytest.mark.parametrize(
    ("error", "spoil"), [*SPOILED, pytest.param((ValueError, TypeError), lambda x: torch.stack((x, x)), id="experts")]
)
def test_each_bad_tensor_is_named(form, error, spoil):
    for name, tensor in valid(form).items():
        refused(form, error, f"^{name} ", **{name: spoil(tensor)})


@pytest.mark.cuda
@every_call
def test_tensors_on_two_devices(form):
    for name, tensor in valid(form).items():
        if name != "weight_shape":
            refused(form, ValueError, f"(?=.*{name} ).*one device", **{name: tensor.cuda()})


@every_call
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_scale_that_is_not_finite(form, value, device):
    tensors = valid(form)
    (name,) = (name for name in tensors if "scale" in name)
    tensors[name][0, 1] = value
    refused(form, ValueError, rf"^{name} is not finite at \[0, 1\]", tensors)
