import copy
import gc
import io
import itertools
import re
import warnings
import weakref

import pytest
import torch
from calls import BF16, assert_product, on_one_target, random
from schemes import assert_linear
from torch import nn
from torch.nn.utils import parametrize, prune

import tl_ext
from tl_ext.nn import Linear, conversion, convert


def mlp(*widths):
    return nn.Sequential(*(nn.Linear(k, n, dtype=BF16) for k, n in itertools.pairwise(widths)))


def left_by(model, *arguments, **options):
    """What the warning says, and the names of the layers that are still torch's."""
    with pytest.warns(UserWarning, match="left as they were") as caught:
        convert(model, *arguments, target="sm_80", **options)
    assert caught[0].filename == __file__
    names = [name for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, nn.Linear)]
    return str(caught[0].message), names


@on_one_target
@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_each_layer_is_replaced_in_place(place, scheme):
    model, x = nn.ModuleDict({"inner": mlp(136, 72, 40), "norm": nn.LayerNorm(40)}).eval(), random(3, 136)
    before = copy.deepcopy(model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert convert(model, scheme) is model
        assert convert(model, scheme) is model
    for new, old in zip(model["inner"], before["inner"], strict=True):
        assert type(new) is Linear and new.weight.scheme == scheme and not new.training
        with torch.no_grad():
            y = new(x)
        if scheme:
            assert torch.equal(new.weight.unpack(), tl_ext.quantize(old.weight, scheme).unpack())
            assert_linear(y, x, new.weight, old.bias)
        else:
            assert_product(y, x, old.weight.T, old.bias)
        x = y


def test_tied_weights_stay_tied():
    model = mlp(32, 32, 32, 32, 32).append(nn.Embedding(32, 32, dtype=BF16))
    model[1].weight, model[2].weight.data, model[3].weight = model[0].weight, model[0].weight.data, model[4].weight
    model.append(model[0])
    biases = [layer.bias for layer in model[:3]]
    message, left = left_by(model)
    assert left == ["3"] and "3: its weight is tied to 4.weight" in message and model[3].weight is model[4].weight
    assert model[0].weight is model[1].weight is model[2].weight and model[5] is model[0]
    assert all(layer.bias is bias for layer, bias in zip(model, biases, strict=False))


def test_it_says_what_it_left_and_why():
    names = "fine", "filtered", "twin", "wide", "hooked", "broken", "encoder", "decoder"
    model = nn.ModuleDict({name: nn.Linear(32, 32, dtype=BF16) for name in names})
    model.update({"own": Doubled(8, 8, dtype=BF16), "attention": nn.MultiheadAttention(8, 2, dtype=BF16)})
    model["twin"].weight = model["filtered"].weight
    model["wide"].float()
    model["hooked"].register_forward_hook(lambda *_: None)
    model["broken"].weight.data[3, 3] = torch.nan
    model["decoder"].weight = nn.Parameter(model["encoder"].weight.T)
    message, left = left_by(model, "w4a16", filter=lambda name, layer: name != "filtered")
    assert left == [*names[1:], "own", "attention.out_proj"]
    for line in (
        "filtered, twin: the filter leaves it out, or a layer that it is tied to",
        "wide: it is torch.float32; cast",
        "hooked: it has hooks",
        "broken: the weight holds an infinity or a NaN",
        "encoder, decoder: they see one weight in different ways",
        "own: it is a Doubled",
    ):
        assert line in message


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: setattr(layer, "__class__", Doubled), "it is a Doubled"),
        (lambda layer: setattr(layer, "forward", torch.relu), "hooks"),
        (lambda layer: layer.register_forward_hook(lambda *_, **__: None, with_kwargs=True), "hooks"),
        (lambda layer: layer.register_forward_pre_hook(lambda *_: None), "hooks"),
        (lambda layer: layer.register_full_backward_hook(lambda *_: None), "hooks"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "hooks"),
        (lambda layer: parametrize.register_parametrization(layer, "bias", nn.Tanh()), "(?i)parametriz"),
        (nn.utils.parametrizations.weight_norm, "(?i)parametriz"),
        (lambda layer: layer.register_buffer("scale", torch.ones(1)), "it has scale, which would be lost"),
    ],
)
def test_what_a_layer_does_beyond_its_product_is_never_lost(change, message):
    model = mlp(32, 32)
    change(model[0])
    with pytest.raises(TypeError, match=message):
        Linear.from_linear(model[0], target="sm_80")
    warning, left = left_by(model)
    assert left == ["0"] and re.search(message, warning)


def test_from_linear_takes_a_subclass_that_computes_the_same():
    plain = nn.MultiheadAttention(8, 2, dtype=BF16).eval().out_proj
    layer = Linear.from_linear(plain, target="sm_80")
    assert torch.equal(layer.weight.unpack(), plain.weight) and layer.bias is plain.bias and not layer.training


def test_a_layer_that_is_packed_in_another_scheme_is_listed():
    model = convert(mlp(32, 32), target="sm_80")
    assert "0: it is packed already, as torch.bfloat16" in left_by(model, "w4a16")[0]


def test_repeated_names_stand_once():
    model = nn.ModuleDict({"blocks": mlp(*[8] * 13), "fc1": mlp(8, 8)})
    assert left_by(model, filter=lambda *_: False)[0].endswith("\n  blocks.* (12), fc1.0: the filter leaves it out")


def test_only_one_layer_is_ever_held_twice(monkeypatch):
    model, alive, real = mlp(*[64] * 6), [], conversion.pack
    plain = [weakref.ref(layer.weight) for layer in model]

    def counting(weight, **options):
        alive.append(sum(each() is not None for each in plain))
        return real(weight, **options)

    monkeypatch.setattr(conversion, "pack", counting)
    gc.disable()  # The memory must not wait for a collection.
    try:
        convert(model, target="sm_80")
    finally:
        gc.enable()
    assert alive[1:] == [5, 4, 3, 2, 1] and not any(each() for each in plain)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scheme": "w3a16"}, ValueError, "scheme must be one of"),
        ({"scheme": ""}, ValueError, "scheme must be one of"),
        ({"scheme": "w4a16", "group_size": 48}, ValueError, "group_size"),
        ({"group_size": 32}, ValueError, "w4a16"),
        ({"scheme": "w8a8_fp8"}, ValueError, "sm_80 has no instruction"),
        ({"target": "sm_70"}, ValueError, "sm_70"),
        ({"filter": "mlp"}, TypeError, "filter must be a function"),
        ({"filter": lambda name, _: 1 / (1 - int(name))}, ZeroDivisionError, "division"),
    ],
)
def test_a_bad_argument_changes_nothing(arguments, error, message):
    model = mlp(32, 32, 32)
    with pytest.raises(error, match=message):
        convert(model, **{"target": "sm_80"} | arguments)
    assert all(type(layer) is nn.Linear for layer in model)


@pytest.mark.parametrize(("model", "message"), [(nn.Linear(2, 2), "from_linear"), ({}, "not a dict")])
def test_what_is_no_model(model, message):
    with pytest.raises(TypeError, match=message):
        convert(model, target="sm_80")


@pytest.mark.parametrize("scheme", [None, "w4a16", "w8a8_int8"])
def test_a_converted_model_loads_into_one_on_the_meta_device(scheme):
    model, file = convert(mlp(136, 72, 40), scheme, target="sm_80"), io.BytesIO()
    torch.save(model.state_dict(), file)
    with torch.device("meta"):
        empty = convert(mlp(136, 72, 40), scheme, target="sm_80")
    state = torch.load(io.BytesIO(file.getvalue()))
    empty.load_state_dict(state, assign=True)
    assert empty[0].weight._data.data_ptr() == state["0.weight.data"].data_ptr()
    torch.testing.assert_close(empty.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_torchs_own_encoder_layer_does_not_take_its_fused_path():
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True, dtype=BF16).eval()
    assert left_by(layer)[1] == ["self_attn.out_proj"]
    calls = []
    layer.linear2.forward = lambda x, real=layer.linear2.forward: calls.append(x) or real(x)
    with tl_ext.emulation("sm_80"), torch.no_grad():
        assert layer(random(1, 3, 32)).isfinite().all() and len(calls) == 1
