"""Tiny models with PEFT's adapters: packed, and with their unpacked weights."""

import copy
from functools import partial

import peft
import pytest
import torch
from models import TOKENS, assert_as_close, llama, tiny
from torch import nn

from tl_ext.nn import Linear, convert

MARKS = [
    pytest.mark.usefixtures("default_place"),
    *(pytest.mark.filterwarnings(f"ignore:{each}") for each in ("these linear layers are left", "fan_in_fan")),
]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 64}
Q = "model.layers.0.self_attn.q_proj"
small = partial(llama, **SIZES, attn_implementation="eager")


def pair(scheme="w4a16", plain=None):
    """A packed model, and a plain one with its unpacked weights."""
    packed = convert(copy.deepcopy(plain := plain or small()), scheme)
    for name, layer in packed.named_modules():
        if isinstance(layer, Linear):
            old, new = plain.get_submodule(name), layer.weight.unpack()
            old.weight.data = new if isinstance(old, nn.Linear) else new.T.contiguous()
    return packed, plain


def lora(**options):
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def adapted(model, config=lora, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def tokens():
    return torch.tensor(TOKENS) % 64


@torch.no_grad()
def logits(model, **options):
    return model.eval()(tokens(), use_cache=False, **options).logits


def gradients(model):
    """Of the loss, by every trainable parameter."""
    torch.manual_seed(2)
    model.train().zero_grad()
    model(tokens(), labels=tokens(), use_cache=False).loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    assert found and all(each.any() for each in found.values())
    return found


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def assert_near(measure, model, twin):
    """`measure` gives a tensor, or a dict of them."""
    found = [measure(each) for each in (model, twin, copy.deepcopy(twin).double())]
    if isinstance(found[0], dict):
        assert found[0].keys() == found[1].keys()
        found = [torch.cat([x.flatten().double() for x in each.values()]) for each in found]
    assert_as_close(*found)


OPTIONS = {
    "plain": {},
    "dora": {"use_dora": True},
    "dora with dropout": {"use_dora": True, "lora_dropout": 0.25},
    "rslora": {"use_rslora": True, "rank_pattern": {"up_proj": 2}},
    "biases": {"lora_bias": True, "bias": "all", "target_modules": ["q_proj", "o_proj"]},
    "a pattern": {"target_modules": ".*(q|up)_proj.*"},
    "the head": {"target_modules": ["lm_head", "embed_tokens"]},
    "copies": {"modules_to_save": ["lm_head", "mlp"], "target_modules": ["v_proj"]},
    "replicated": {"layer_replication": [(0, 1), (0, 1)]},
}


def gpt2():
    return tiny("gpt2", num_hidden_layers=1, num_attention_heads=2, bos_token_id=0, eos_token_id=0).eval()
