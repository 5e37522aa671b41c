"""transformers' own `from_pretrained`, with our quantiser and without."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import HEADS, TOKENS, UP, assert_same_state, checkpoint, llama, released_llama, write
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import tl_ext
from tl_ext.integrations.transformers import TlExtConfig
from tl_ext.nn import Linear, convert, from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:these linear layers are left")
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def emulated():
    with tl_ext.emulation("sm_90a"):
        yield


@pytest.fixture
def plain(tmp_path):
    (model := llama()).save_pretrained(tmp_path / "plain", max_shard_size="300KB")
    return model


@pytest.mark.parametrize(
    ("scheme", "options", "device_map"),
    [
        (None, {}, None),
        ("w4a16", {"group_size": 32, "symmetric": False, "filter": lambda name, _: name != "lm_head"}, "auto"),
        ("w8a8_int8", {"target": "gfx942"}, {"model": "cpu", "lm_head": "cpu"}),
    ],
)
def test_it_gives_what_convert_gives_and_round_trips(plain, scheme, options, device_map, tmp_path):
    config, memory = TlExtConfig(scheme, **options), {"cpu": 2**30}
    model, report = load(
        tmp_path / "plain",
        quantization_config=config,
        device_map=device_map,
        max_memory=memory,
        output_loading_info=True,
    )
    assert not any(report.values()) and model.get_submodule(UP).weight.scheme == scheme
    assert_same_state(model, convert(plain, scheme, **options))
    for number, each in enumerate([model, plain, pickle.loads(pickle.dumps(copy.deepcopy(model)))]):
        each.save_pretrained(folder := tmp_path / str(number), max_shard_size="100KB")
        assert_same_state(load(folder, device_map=device_map, max_memory=memory), model)
    assert_same_state(from_pretrained(folder, scheme, **options), model)


def test_offloaded_layers_stay_plain_and_packed_ones_are_not_offloaded(plain, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "disk"}
    with pytest.warns(UserWarning, match="model.layers.1.self_attn.q_proj"):
        model = load(tmp_path / "plain", quantization_config=TlExtConfig(), **options)
    assert type(model.lm_head) is Linear and model.lm_head._hf_hook.execution_device == "cpu"
    convert(plain, filter=lambda name, _: ".1." not in name)
    with torch.no_grad():
        assert torch.equal(model(torch.tensor(TOKENS)).logits, plain(torch.tensor(TOKENS)).logits)
    convert(plain).save_pretrained(tmp_path / "packed")
    with pytest.raises(ValueError, match=r"offloads model\.layers\.1"):
        load(tmp_path / "packed", **options)


def test_an_automatic_map_counts_packed_bytes(plain, tmp_path):
    options = {
        "device_map": "auto",
        "offload_folder": tmp_path,
        "max_memory": {"cpu": plain.get_memory_footprint() // 2},
    }
    model = load(tmp_path / "plain", quantization_config=TlExtConfig("w4a16"), **options)
    assert not any(isinstance(each, torch.nn.Linear) for each in model.modules())
    model.save_pretrained(tmp_path / "packed")
    assert_same_state(load(tmp_path / "packed", **options), model)


def test_a_model_without_its_head_and_a_float32_folder(plain, tmp_path):
    plain.float().save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path, quantization_config=TlExtConfig("w4a16"))
    assert_same_state(model, convert(plain.model.bfloat16(), "w4a16"))


def test_a_filter_sees_each_weight(plain, tmp_path):
    def filter(name, layer):
        return bool(layer.weight[0, 0] > 0)

    assert_same_state(from_pretrained(tmp_path / "plain", filter=filter), convert(plain, filter=filter))


def test_our_models_can_be_cast_and_saved_with_another_state(plain, tmp_path):
    model = from_pretrained(tmp_path / "plain").half()
    model.save_pretrained(tmp_path / "other", state_dict=convert(other := llama(torch.float16)).state_dict())
    assert_same_state(from_pretrained(tmp_path / "other"), other)


def test_layers_that_the_checkpoint_holds_joined(tmp_path):
    """transformers cuts this family's q, k and v from one tensor, and would join their packed bytes again."""
    config = AutoConfig.for_model("nomic_bert", hidden_size=64, num_hidden_layers=1, vocab_size=96, **HEADS)
    (plain := AutoModel.from_config(config, dtype=torch.bfloat16)).save_pretrained(tmp_path / "plain")
    assert b"Wqkv" in (tmp_path / "plain/model.safetensors").read_bytes()
    options = {"filter": lambda name, _: "k_proj" not in name}
    model = from_pretrained(tmp_path / "plain", "w4a16", **options)
    for number, each in enumerate([model, convert(plain, "w4a16", **options)]):
        each.save_pretrained(tmp_path / str(number))
        assert_same_state(AutoModel.from_pretrained(tmp_path / str(number)), plain)


def test_a_loader_that_does_not_know_us_fails(plain, tmp_path):
    by_hand = copy.deepcopy(plain)
    by_hand.lm_head = Linear.from_linear(by_hand.lm_head)
    models = by_hand, convert(plain), load(tmp_path / "plain", quantization_config=TlExtConfig("w4a16"))
    for number, model in enumerate(models):
        model.save_pretrained(tmp_path / str(number))
        with pytest.raises(RuntimeError, match=r"size mismatch for lm_head\.weight"):
            llama().load_state_dict(model.state_dict(), strict=False)
    script = """if True:
        import pytest, transformers
        for folder in "012":
            with pytest.raises(RuntimeError, match="mismatched"):
                transformers.AutoModelForCausalLM.from_pretrained(folder)
        transformers.AutoModelForCausalLM.from_pretrained("plain")
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scheme": "w3a16"}, ValueError, "scheme must be one of"),
        ({"scheme": "w4a16", "group_size": 48}, ValueError, "group_size"),
        ({"filter": "mlp"}, TypeError, "filter must be a function"),
    ],
)
def test_bad_arguments(plain, arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        load(tmp_path / "plain", quantization_config=TlExtConfig(**arguments))


def test_what_only_our_loader_opens_and_what_neither_does(plain, tmp_path):
    config, state, *_ = checkpoint("gptq-2")
    (write(tmp_path, config, state) / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    with pytest.raises(ValueError, match=r"qweight.*tl_ext\.nn\.from_pretrained"):
        load(write(tmp_path, config, state), quantization_config=TlExtConfig())
    (tmp_path / "model.safetensors").unlink()
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="only from safetensors"):
        load(tmp_path, quantization_config=TlExtConfig())


@pytest.mark.parametrize(("version", "opened"), [(2, from_pretrained), (3, from_pretrained), (3, load)])
def test_released_folders_still_open(version, opened):
    """These folders are what a released tl-ext wrote. They are never made again."""
    assert_same_state(opened(Path(__file__).parents[1] / "released" / f"model-{version}"), released_llama())
