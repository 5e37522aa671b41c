"""Merging adapters into packed layers."""

import copy

import pytest
import torch
from adapters import (
    MARKS,
    OPTIONS,
    Q,
    adapted,
    gpt2,
    pair,
    small,
)
from calls import BF16
from cases import one_in
from models import assert_same_state
from torch import nn

from tl_ext.nn import convert, from_pretrained

pytestmark = MARKS


def assert_packs(model, plain):
    assert_same_state(model, convert(copy.deepcopy(plain)))


@pytest.mark.parametrize("safe", one_in(2, [False, True]))
@pytest.mark.parametrize(
    ("make", "options"),
    [
        *((small, OPTIONS[name]) for name in ("plain", "dora", "biases")),
        *((small, {"init_lora_weights": start}) for start in ("pissa", "olora")),
        (gpt2, {}),
        (gpt2, {"use_dora": True}),
    ],
)
def test_merging_gives_the_bits_that_it_gives_a_plain_model(make, options, safe, tmp_path):
    model, twin = (adapted(each, **options) for each in pair(None, make()))
    for step in lambda each: each.merge_adapter(safe_merge=safe), lambda each: each.unmerge_adapter():
        step(model), step(twin)
        assert_packs(model, twin)
    model, twin = (each.merge_and_unload(safe_merge=safe) for each in (model, twin))
    assert_packs(model, twin)
    model.save_pretrained(tmp_path)
    assert_packs(from_pretrained(tmp_path), twin)


def test_merging_leaves_a_layer_that_shared_the_weight():
    layers = nn.Sequential(nn.Linear(64, 64, dtype=BF16), nn.Linear(64, 64, dtype=BF16))
    layers[1].weight = weight = layers[0].weight
    merged = adapted(convert(layers), target_modules=["0"]).merge_and_unload()
    assert [torch.equal(each.weight.unpack(), weight) for each in merged] == [False, True]


def test_merging_into_a_quantised_weight_is_refused_before_anything_changes():
    model = adapted(pair()[0], target_modules=["embed_tokens", "q_proj"])
    before = copy.deepcopy(model)
    for merge in model.merge_and_unload, model.merge_adapter, model.get_base_model().get_submodule(Q).merge:
        with pytest.raises(ValueError, match="cannot merge an adapter into a w4a16 weight"):
            merge()
    assert_same_state(model, before)
