"""Both ways in use every tensor of a folder, know it to be harmless, or name it. They check before they allocate."""

import json
import re

import pytest
import torch
from models import (
    CONFIGS,
    HEADS,
    UP,
    assert_same_state,
    checkpoint,
    llama,
    peak_of_loading,
    quantised_layer,
    tiny,
    write,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tl_ext
from tl_ext.integrations.transformers import TlExtConfig
from tl_ext.nn import convert, from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:these linear layers are left")


def theirs(folder, scheme=None, **options):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=TlExtConfig(scheme), **options)


both_ways = pytest.mark.parametrize("load", [from_pretrained, theirs])


@pytest.fixture(autouse=True)
def emulated():
    with tl_ext.emulation("sm_90a"):
        yield


@both_ways
@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({}, {"model.norm.weight": None}, "lacks: model.norm.weight"),
        ({}, {f"{UP}.weight": None}, f"lacks: {UP}.weight"),
        ({}, {"lm_head.weight": None}, "lacks: lm_head.weight"),
        (
            {"tie_word_embeddings": True},
            dict.fromkeys(["lm_head.weight", "model.embed_tokens.weight"]),
            "lacks: lm_head",
        ),
        ({"num_hidden_layers": 1}, {}, "no place for: model.layers.1."),
        ({"attention_bias": False}, {}, "no place for: model.layers.0.self_attn.k_proj.bias"),
        ({}, {"score.weight": torch.ones(2, 192)}, "no place for: score.weight"),
        ({}, {f"{UP}.lora_A.weight": torch.zeros(8, 192)}, f"no place for: {UP}.lora_A.weight"),
        ({}, {"norm.weight": torch.ones(192)}, "holds model.norm.weight twice"),
        ({}, {f"{UP}.weight": torch.ones(320, 192, dtype=torch.int32)}, f"{UP}.weight: it is torch.int32"),
        ({"vocab_size": 10**12}, {}, "another shape: lm_head.weight"),
        ({"intermediate_size": 10**12}, {}, "another shape: model.layers.0.mlp"),
    ],
)
def test_a_state_that_does_not_fit_its_config(load, settings, tensors, message, tmp_path):
    config, state, *_ = checkpoint(None)
    state = {key: tensor for key, tensor in (state | tensors).items() if tensor is not None}
    with pytest.raises(ValueError, match=re.escape(message)):
        load(write(tmp_path, config | settings, state), "w4a16")


@both_ways
@pytest.mark.parametrize(
    ("settings", "dropped", "message"),
    [
        ({}, "experts.3.w2", "another shape: .*experts.down_proj"),
        ({}, "experts.3.w1", "do not make up .*experts.gate_up_proj"),
        ({"num_local_experts": 4}, "none", "another shape: .*experts"),
    ],
)
def test_experts_that_do_not_add_up(load, settings, dropped, message, tmp_path):
    tiny("mixtral", **HEADS).save_pretrained(tmp_path)
    state = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items() if dropped not in key}
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, json.loads((tmp_path / "config.json").read_text()) | settings, state))


@both_ways
def test_harmless_tensors_and_files(load, tmp_path):
    config, state, plain, _ = checkpoint(None)
    old = {f"model.layers.0.self_attn.rotary_emb.{name}": torch.ones(16) for name in ("inv_freq", "cos_cached")}
    write(tmp_path, config, state | old | {f"{UP}.bias": torch.zeros(320)})
    for name in "consolidated.safetensors", "model.fp16.safetensors":
        save_file(llama().state_dict(), tmp_path / name)
    (tmp_path / "quantize_config.json").write_text('{"bits": 8}')
    (tmp_path / "._model.safetensors").write_bytes(b"a Mac's note")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "deleted.safetensors"}}')
    assert_same_state(load(tmp_path), convert(plain))


@both_ways
@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("adapter_model.safetensors", "base_model.lora_A.weight", "adapter_model.safetensors is an adapter's"),
        ("adapter_model.bin", "base_model.lora_A.weight", "adapter_model.bin is an adapter's"),
        ("value_head.safetensors", "v_head.weight", r"no place for: v_head.weight \(in value_head.safetensors\)"),
        ("model-00003-of-00003.safetensors", "lm_head.weight", "model-00003-of-00003.safetensors hold lm_head.weight"),
    ],
)
def test_files_beside_the_weights(load, name, key, message, tmp_path):
    save_file({key: torch.ones(96, 192)}, write(tmp_path, *checkpoint(None)[:2], shards=2) / name)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@both_ways
def test_a_folder_that_was_saved_twice(load, tmp_path):
    llama().save_pretrained(tmp_path)
    llama().save_pretrained(tmp_path, max_shard_size="300KB")
    with pytest.raises(ValueError, match=r"both .*model\.safetensors and model-00001.*delete the stale"):
        load(tmp_path)
    (last := llama()).save_pretrained(tmp_path)  # This deletes the shards, and leaves their index.
    assert_same_state(load(tmp_path), convert(last))


@both_ways
@pytest.mark.parametrize("scheme", [None, "w4a16"])
@pytest.mark.parametrize(("key", "factor"), [(f"{UP}.weight", 1e7), (f"{UP}.weight", 1e-9), ("model.norm.weight", 1e5)])
def test_values_outside_the_range_of_the_dtype(load, scheme, key, factor, tmp_path):
    config, state, *_ = checkpoint(None)
    write(tmp_path, config, state | {key: state[key] * factor})
    with pytest.raises(ValueError, match=f"{key} (over|under)flows float16"):
        load(tmp_path, scheme, dtype=torch.float16)


@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_packed_values_outside_the_range_of_the_dtype(scheme, tmp_path):
    (model := llama()).get_submodule(UP).weight.mul_(1e7)
    convert(model, scheme).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"cannot load {UP}: .*float16"):
        from_pretrained(tmp_path, dtype=torch.float16)


def test_a_damaged_packed_layer(tmp_path):
    convert(llama(), "w4a16").save_pretrained(tmp_path)
    state = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    state[f"{UP}.weight.data"][1000] ^= 4
    save_file(state, tmp_path / "model.safetensors")
    for load in from_pretrained, AutoModelForCausalLM.from_pretrained:
        with pytest.raises(ValueError, match=f"cannot load {UP}: .*checksum"):
            load(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen2", {"num_hidden_layers": 10**10, "layer_types": None}, "num_hidden_layers may be 65536"),
        ("llama", {"num_labels": 10**10}, "num_labels may be 65536"),
        ("llama", {"num_hidden_layers": 60000}, "asks for over .* modules"),
        ("gptj", {"n_positions": 10**11}, "bytes of buffers such as .*embed_positions"),
    ],
)
def test_an_absurd_config_is_refused_before_it_is_allocated(family, settings, message, tmp_path):
    tiny(family, **HEADS).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | settings))
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.exhaustive
def test_the_peak_is_the_packed_model_and_a_few_layers(tmp_path):
    llama(torch.float32).save_pretrained(tmp_path / "small")
    large = llama(torch.float32, hidden_size=768, intermediate_size=768, num_hidden_layers=20, num_key_value_heads=6)
    large.save_pretrained(tmp_path / "large")
    assert peak_of_loading(tmp_path) < convert(large.bfloat16(), "w4a16").get_memory_footprint() + 12 * 768**2 * 4


def as_awq(model):
    """Its config and state, with its inner layers in int4. The model gets their values."""
    state = dict(model.state_dict())
    for name, layer in model.base_model.named_modules(prefix=model.base_model_prefix):
        if isinstance(layer, torch.nn.Linear):
            tensors, weight = quantised_layer("awq", *state.pop(f"{name}.weight").shape, torch.float16)
            layer.weight.data = weight.half()
            state |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "float16"}
    return config | {"quantization_config": CONFIGS["awq"]}, {key: x.clone() for key, x in state.items()}


@pytest.mark.parametrize(
    ("family", "act"),
    [
        ("starcoder2", "model.layers.0.mlp.act"),
        ("bloom", "transformer.h.0.mlp.gelu_impl"),
        ("falcon", "transformer.h.0.mlp.act"),
    ],
)
def test_awq_divides_an_activation_by_its_scales(family, act, tmp_path):
    sizes = {"intermediate_size": 256, "num_key_value_heads": 2} if family == "starcoder2" else {}
    plain = tiny(family, num_hidden_layers=1, num_attention_heads=2, **sizes).half().eval()
    (config, state), scales = as_awq(plain), (torch.rand(256) + 0.2).half()
    plain.get_submodule(act).register_forward_hook(lambda module, inputs, y: y / scales)
    model = from_pretrained(write(tmp_path / "theirs", config, state | {f"{act}.scales": scales}))
    x = torch.randn(1, 3, 256).half()
    assert torch.equal(model.get_submodule(act)(x), plain.get_submodule(act)(x))
    model.save_pretrained(tmp_path / "ours")
    assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path / "ours"), model)


def test_a_quantised_layer_whose_class_computes_more(tmp_path):
    tiny("phimoe", **HEADS, num_local_experts=8).half().save_pretrained(tmp_path)
    state, router = load_file(tmp_path / "model.safetensors"), "model.layers.0.block_sparse_moe.gate"
    tensors = quantised_layer("awq", *state.pop(f"{router}.weight").shape, torch.float16)[0]
    state = {key: x.clone() for key, x in state.items()} | {f"{router}.{key}": x for key, x in tensors.items()}
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": CONFIGS["awq"]}
    with pytest.raises(ValueError, match="gate: it is a PhimoeTopKRouter, whose own forward would be lost"):
        from_pretrained(write(tmp_path, config, state))


def test_settings_in_the_quantisers_own_file(tmp_path):
    config, state, _, weights = checkpoint("gptq-2")
    (tmp_path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (write(tmp_path, config, state) / "model.safetensors").rename(tmp_path / "gptq_model-4bit-128g.safetensors")
    model = from_pretrained(tmp_path)
    assert all((model.get_submodule(name).weight.unpack() == weight).all() for name, weight in weights.items())


def test_a_loaded_model_must_be_frozen_to_train(tmp_path):
    model = from_pretrained(write(tmp_path, *checkpoint("awq")[:2]))
    assert all(each.weight.requires_grad for each in model.modules() if isinstance(each, tl_ext.nn.Linear))
