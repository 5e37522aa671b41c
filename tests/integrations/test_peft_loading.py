"""Saved adapters, through PEFT's loader, transformers' and ours."""

import copy
import json
import sys

import peft
import pytest
import torch
import transformers
from adapters import (
    MARKS,
    OPTIONS,
    Q,
    adapted,
    assert_equal,
    assert_near,
    logits,
    lora,
    pair,
    small,
    tokens,
)
from calls import BF16, random
from cases import one_in
from safetensors.torch import load_file, save_file

from tl_ext.integrations.transformers import TlExtConfig
from tl_ext.nn import from_pretrained

pytestmark = MARKS
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("name", one_in(7, OPTIONS))
def test_an_adapter_goes_to_the_unpacked_model_and_back(name, tmp_path):
    packed, plain = pair()
    model = adapted(copy.deepcopy(packed), **OPTIONS[name])
    for x in filter(lambda x: x.requires_grad, model.parameters()):
        x.data += torch.randn_like(x) / 64
    model.save_pretrained(tmp_path / "ours")
    assert_near(logits, model, twin := peft.PeftModel.from_pretrained(plain, tmp_path / "ours"))
    twin.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    assert_equal(logits(peft.PeftModel.from_pretrained(packed, tmp_path / "theirs")), logits(model))


@pytest.mark.parametrize("name", ["dora", "copies"])
def test_loading_with_little_memory(name, tmp_path):
    """PEFT then makes every new parameter on the meta device."""
    adapted(pair()[0], **OPTIONS[name]).save_pretrained(tmp_path)
    assert_near(logits, *(peft.PeftModel.from_pretrained(each, tmp_path, low_cpu_mem_usage=True) for each in pair()))


LOADERS = {
    "ours": lambda folder: from_pretrained(folder, "w4a16"),
    "transformers'": lambda folder: load(folder, quantization_config=TlExtConfig("w4a16")),
}


@pytest.fixture
def saved(tmp_path):
    """A plain model in "base", and its adapter in "adapter"."""
    small().save_pretrained(tmp_path / "base")
    adapted(load(tmp_path / "base"), modules_to_save=["lm_head"]).save_pretrained(tmp_path / "adapter")
    return tmp_path / "base", tmp_path / "adapter"


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("where", one_in(2, ["alone", "beside packed weights", "beside plain weights"]))
def test_a_folder_with_an_adapter(saved, loader, where):
    base, adapter = saved
    wanted = peft.PeftModel.from_pretrained(from_pretrained(base, "w4a16"), adapter, autocast_adapter_dtype=False)
    if where != "alone":
        (load(base) if "plain" in where else from_pretrained(base, "w4a16")).save_pretrained(adapter)
        (base / "model.safetensors").unlink()
    model = LOADERS[loader](adapter)
    assert model.get_submodule(Q).base_layer.weight.scheme == "w4a16"
    assert_equal(logits(model), logits(wanted))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_head_that_was_saved_with_its_adapter_replaces_a_quantised_one(saved):
    adapted(plain := load(saved[0]), target_modules=["lm_head"]).save_pretrained(saved[1])
    with pytest.raises(TypeError, match="saved with its lm_head"):
        LOADERS["transformers'"](saved[1])
    head = LOADERS["ours"](saved[1]).lm_head
    assert torch.equal(head.base_layer.weight.unpack(), plain.lm_head.base_layer.weight)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("name", ["biases", "dora"])
def test_every_trained_tensor_is_read(loader, name, tmp_path):
    (plain := small()).save_pretrained(tmp_path)
    twin = adapted(plain, **OPTIONS[name])
    trained = {key: x for key, x in plain.named_parameters() if x.requires_grad}
    for x in trained.values():
        x.data = random(*x.shape)
    twin.save_pretrained(tmp_path)
    model = LOADERS[loader](tmp_path)
    assert_equal({key: model.get_parameter(key).to(BF16) for key in trained}, trained)


A = f"base_model.model.{Q}.lora_A.weight"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {A: None}, "lacks .*q_proj.lora_A"),
        ({}, {A: torch.ones(3, 64)}, "(?s)does not fit.*q_proj.lora_A"),
        ({}, {A.replace(".0.", ".7."): torch.ones(4, 64)}, r"no place for: .*layers\.7"),
        ({"peft_type": "IA3"}, {}, "is IA3, not LORA"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, {}, "names code to import"),
        ({"base_model_name_or_path": None}, {}, "names no base model"),
    ],
)
def test_adapters_that_our_loader_refuses(saved, config, tensors, message):
    path, weights = saved[1] / "adapter_config.json", saved[1] / "adapter_model.safetensors"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    save_file({key: x.clone() for key, x in (load_file(weights) | tensors).items() if x is not None}, weights)
    with pytest.raises(ValueError, match=message):
        from_pretrained(saved[1])


@pytest.mark.parametrize("loader", LOADERS)
def test_an_adapter_is_not_skipped_without_peft(saved, loader, monkeypatch):
    load(saved[0]).save_pretrained(saved[1])
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ValueError, match="pip install peft"):
        LOADERS[loader](saved[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("loader", LOADERS)
def test_transformers_own_adapters_and_trainer(saved, loader, tmp_path):
    (model := LOADERS[loader](saved[0])).add_adapter(lora(init_lora_weights=True))
    before = model(tokens(), labels=tokens()).loss
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=2, learning_rate=1e-2, use_cpu=True, gradient_checkpointing=True, save_steps=2
    )
    data = [{"input_ids": tokens()[0], "labels": tokens()[0]}]
    transformers.Trainer(model, settings, train_dataset=data).train()
    assert model.eval()(tokens(), labels=tokens()).loss < before
    (again := LOADERS[loader](saved[0])).load_adapter(str(tmp_path / "checkpoint-2"))
    assert_equal(logits(again), logits(model))
