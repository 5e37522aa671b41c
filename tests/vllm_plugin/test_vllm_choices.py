"""What the plugin leaves to vLLM, and what it refuses."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import llama
from safetensors.torch import load_file, save_file

import tl_ext

WITHOUT_THE_FLAG = """
import sys
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

config = EngineArgs(sys.argv[1], skip_tokenizer_init=True, max_model_len=64).create_engine_config()
assert "tl_ext" in QUANTIZATION_METHODS and "tl_ext" not in sys.modules
print(type(config.quant_config).__module__, config.model_config.quantization)
"""


def changed(folder, path, **settings):
    config = json.loads((shutil.copytree(folder.path, path / "model") / "config.json").read_text())
    config.get("quantization_config", {}).update(settings)
    (path / "model/config.json").write_text(json.dumps(config))
    return path / "model"


def test_without_the_flag_nothing_changes_and_nothing_is_imported(folder_of, environment):
    command = sys.executable, "-c", WITHOUT_THE_FLAG, folder_of("fp8").path
    printed = subprocess.check_output(command, env=environment(), text=True)
    assert printed.split()[-2:] == ["vllm.model_executor.layers.quantization.fp8", "fp8"]


def test_a_layer_that_we_cannot_serve_keeps_vllms_method_and_one_line_counts_each_kind(ranks, folder_of):
    many = {"num_experts": 1032, "moe_intermediate_size": 32}
    ((methods, lines),) = ranks()("rank.methods", folder_of("plain").path, hf_overrides=many)
    assert methods["model.layers.1.mlp.experts.routed_experts"] == "UnquantizedFusedMoEMethod"
    assert methods["model.layers.1.self_attn.qkv_proj"] == "TlExtLinearMethod"
    assert [line.split("; ") for line in lines] == [
        [
            "tl_ext: 6 linear layers are packed, from plain weights",
            "1 linear layers keep vLLM's method, as they are routers",
            "1 layers of experts keep vLLM's method, as a rank must have from 1 to 1024",
        ]
    ]


def test_a_layer_that_neither_can_serve_is_refused(ranks, folder_of):
    with pytest.raises(
        ValueError, match=r"cannot serve model.layers.1.mlp.experts, as LoRA is on, and vLLM has no act"
    ):
        ranks()("rank.methods", folder_of("gptq-1").path, enable_lora=True)


@pytest.mark.parametrize(
    ("kind", "lost", "cause"),
    [
        ("plain", "model.layers.0.self_attn.o_proj.", r"layers.0.self_attn.o_proj: its weight, or a part"),
        ("plain", "model.layers.0.self_attn.k_proj.", r"not initialized from checkpoint: .*qkv_proj.weight.k"),
        ("plain", "model.layers.1.mlp.experts.3.gate_proj.", r"layers.1.mlp.experts: its weight, or a part"),
        ("plain", "model.layers.1.input_layernorm.", r"not initialized from checkpoint: .*layers.1.input_layernorm"),
        ("awq", "model.layers.0.self_attn.k_proj.", r"layers.0.self_attn.qkv_proj: scales is not finite"),
        ("fp8", "model.layers.1.mlp.experts.2.up_proj.", r"layers.1.mlp.experts: it has a weight, which"),
        ("gptq-1", "model.layers.0.mlp.down_proj.g_idx", r"down_proj: g_idx runs from -1"),
        ("fp8 static", "model.layers.0.mlp.down_proj.input_scale", r"down_proj: .* one of input_scale"),
    ],
)
def test_missing_tensors_are_refused_by_their_layer(kind, lost, cause, ranks, folder_of, tmp_path):
    file = (path := changed(folder_of(kind), tmp_path)) / "model.safetensors"
    save_file({key: x.clone() for key, x in load_file(file).items() if not key.startswith(lost)}, file)
    with pytest.raises(ValueError, match=cause):
        ranks()("rank.unpacked", str(path))


def test_parts_in_different_orders_are_refused(ranks, folder_of, tmp_path):
    file = (path := changed(folder_of("gptq-1"), tmp_path)) / "model.safetensors"
    state, key = {key: x.clone() for key, x in load_file(file).items()}, "model.layers.0.self_attn.v_proj.g_idx"
    save_file(state | {key: state[key].flip(0)}, file)
    with pytest.raises(ValueError, match=r"qkv_proj: cannot cat act-order weights whose g_idx differ"):
        ranks()("rank.unpacked", str(path))


def test_gptq_zero_points_of_the_other_version_are_refused(ranks, folder_of, tmp_path):
    path = changed(folder_of("gptq symmetric"), tmp_path, checkpoint_format="gptq_v2")
    with pytest.raises(ValueError, match="its qzeros are those of version 1"):
        ranks()("rank.unpacked", str(path))


def test_settings_may_stand_in_the_quantisers_own_file(ranks, folder_of, tmp_path):
    config = json.loads((file := changed(folder := folder_of("awq"), tmp_path) / "config.json").read_text())
    Path(file.parent, "quant_config.json").write_text(json.dumps(config.pop("quantization_config")))
    file.write_text(json.dumps(config))
    (got,), (wanted,) = (ranks()("rank.unpacked", str(each)) for each in (file.parent, folder.path))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("quantization", ["tl_ext", None])
def test_a_folder_of_packed_weights_is_refused(quantization, ranks, tmp_path):
    tl_ext.nn.convert(llama(), target="sm_90a").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds packed weights"):
        ranks()("rank.methods", str(tmp_path), quantization=quantization)
