"""A model's layers from its config.json, and the Ms that they are swept at."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from cases import one_in
from transformers import AutoConfig, AutoModel
from transformers.pytorch_utils import Conv1D

from tl_ext.bench.bands import BANDS, MOST_PER_BAND, draw_ms
from tl_ext.cli.models import FAMILIES, layers_of
from tl_ext.cli.selection import MODELS, Selection

CONFIGS = Path(__file__).parents[2] / "benchmarks" / "models"
SMALL = {"model_type": "llama", "hidden_size": 96, "intermediate_size": 240, "num_attention_heads": 12}
SMALL_LAYERS = {"qkv": (288, 96), "o": (96, 96), "gate_up": (480, 96), "down": (96, 240)}


@pytest.fixture
def layers(tmp_path):
    def read(content, ranks=1):
        (tmp_path / "config.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return layers_of(tmp_path / "config.json", ranks)

    return read


def selected(models=None, file=None, tensor_parallel=None, seed=None, per_band=None):
    return Selection(None, None, None, file, models, tensor_parallel, seed, per_band).named()


FUSED = dict.fromkeys(["k_proj", "v_proj"], "q_proj") | {"kv_a_proj_with_mqa": "q_a_proj", "gate_proj": "up_proj"}
VARIANTS = [
    ("deepseek_v2", {"q_lora_rank": None, "first_k_dense_replace": 1, "num_experts_per_tok": 2}),
    ("qwen3_moe", {"mlp_only_layers": [0], "head_dim": 128}),
    ("qwen2_moe", {"decoder_sparse_step": 2, "shared_expert_intermediate_size": 1024}),
    ("llama4_text", {"interleave_moe_layer_step": 2}),
    ("granitemoeshared", {"shared_intermediate_size": 512}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "hidden_size": 512, "num_attention_heads": 8}),
    ("gpt2", {"n_inner": 1000}),
]
NEEDED = {
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 2, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "glm4_moe": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}
"""Their defaults make no model."""
WITHOUT_A_TEXT_MODEL = "kimi_k2", "qwen2_vl", "qwen2_5_vl"
PLAIN = [(family, NEEDED.get(family, {})) for family in FAMILIES if family not in WITHOUT_A_TEXT_MODEL]


@pytest.mark.parametrize(("family", "changes"), one_in(20, VARIANTS + PLAIN))
def test_the_layers_are_those_that_transformers_builds(layers, family, changes):
    config = AutoConfig.for_model(family, **changes)
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    rows = Counter()
    for name, module in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        if isinstance(module, torch.nn.Linear | Conv1D) and any(map(str.isdigit, name.split("."))):
            if leaf not in ("gate", "router", "shared_expert_gate") and ".router" not in parent:
                n, k = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
                rows[parent, FUSED.get(leaf, leaf), k] += n
    assert set(layers(config.to_json_string(use_diff=False).encode()).values()) == {
        (n, k) for (*_, k), n in rows.items()
    }


def test_the_default_layers_are_those_of_their_configs():
    for model, wanted in MODELS.items():
        name, _, ranks = model.partition(":")
        assert wanted.items() <= layers_of(CONFIGS / f"{name}.json", int(ranks or 1)).items()


def test_each_model_may_have_its_own_ranks(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    found = selected([f"{CONFIGS}/mistral-small-24b.json:4", str(tmp_path)], tensor_parallel=2)
    names = {name: shape[1:3] for shape, name in found.items()}
    assert len(found) == 8 * 12
    assert (names["mistral-small-24b:4 qkv"], names["mistral-small-24b:4 o"]) == ((1536, 5120), (5120, 1024))
    assert names[f"{tmp_path.name}:2 down"] == (96, 120)


@pytest.mark.parametrize(("ranks", "rows"), [(1, 16 * 8), (2, 8 * 8), (4, 5 * 8), (12, 3 * 8)])
def test_kv_heads_are_replicated_when_they_are_few(layers, ranks, rows):
    assert layers(SMALL | {"num_key_value_heads": 2}, ranks)["qkv"] == (rows, 96)


def test_latent_attention_keeps_its_low_rank_projections_whole():
    found = layers_of(CONFIGS / "deepseek-v3.json", 8)
    assert list(found.values())[:4] == [(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)]
    assert (found["gate_up"], found["shared_down"]) == ((4608, 7168), (7168, 256))


def test_a_nested_config_may_leave_out_its_defaults(layers):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    assert layers({"model_type": "gemma3", "text_config": text, "vision_config": SMALL})["qkv"] == (4096, 2560)


@pytest.mark.parametrize("family", one_in(10, [family for family, _ in PLAIN if not family.startswith("deepseek")]))
def test_heads_that_are_left_out_are_transformers_defaults(layers, family):
    sizes = {"hidden_size": 64 * 72, "num_attention_heads": 64}
    whole = json.loads(AutoConfig.for_model(family, **sizes).to_json_string(use_diff=False))
    short = {name: value for name, value in whole.items() if name not in ("head_dim", "num_key_value_heads")}
    assert layers(short) == layers(whole)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_llavas_text_config_may_give_no_size(layers, family):
    whole = AutoConfig.for_model(family).to_json_string(use_diff=False).encode()
    assert layers({"model_type": "llava", "text_config": {"model_type": family}}) == layers(whole)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_people_save_it(layers, encoding):
    text = json.dumps(
        SMALL | {"_name_or_path": "größe", "head_dim": None, "hidden_size": 96.0}, ensure_ascii=False, indent=1
    )
    assert layers(text.replace("\n", "\r\n").encode(encoding)) == SMALL_LAYERS


def test_an_unknown_family_is_read_as_a_llama_with_a_warning(layers, capsys):
    assert layers(SMALL | {"model_type": "new"}) == SMALL_LAYERS
    assert "'new' is unknown" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "ranks", "message"),
    [
        (SMALL, 8, "12 attention heads cannot be shared among 8 ranks"),
        (SMALL | {"num_key_value_heads": 4}, 6, "4 KV heads cannot"),
        (SMALL | {"intermediate_size": 250}, 4, "250 MLP channels cannot"),
        (SMALL | {"hidden_size": 100}, 1, "it has no head_dim"),
        (SMALL | {"hidden_size": None}, 1, "it has no hidden_size"),
        (SMALL | {"hidden_size": "96"}, 1, "hidden_size must be a whole number"),
        (SMALL | {"num_key_value_heads": 0}, 1, "num_key_value_heads must be a whole number from 1"),
        (SMALL | {"intermediate_size": [240, 480]}, 1, "intermediate_size must be"),
        (SMALL | {"intermediate_size": float("nan")}, 1, "intermediate_size must be"),
        (SMALL | {"model_type": "jamba", "mamba_d_state": 16}, 1, "mamba_d_state shows that it is no Llama"),
        ([SMALL], 1, "must hold a JSON object"),
        (b'{"hidden_size": 96,', 1, "is no JSON"),
    ],
)
def test_an_error_names_the_file_and_the_cause(layers, content, ranks, message):
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        layers(content, ranks)


@pytest.mark.parametrize("count", range(1, MOST_PER_BAND + 1))
def test_each_band_gives_different_ms_of_its_own(count):
    for seed in range(100):
        ms = draw_ms(64, 128, seed, count)
        for band in BANDS:
            own = {m for m in ms if band.low <= m <= band.high}
            assert len(own) == count and (count == 1 or any(m & (m - 1) for m in own))


def test_ms_are_log_uniform_and_follow_the_seed_and_the_layer():
    assert draw_ms(64, 128) == draw_ms(64, 128, 0) not in (draw_ms(64, 128, 1), draw_ms(128, 64))
    ms = [m for n in range(1000) for m in draw_ms(n, 64) if m > 1024]
    assert [sum(low < m <= 2 * low for m in ms) for low in (1024, 2048, 4096)] == pytest.approx([1000] * 3, abs=10)


def test_a_list_of_layers_is_swept_on_request(tmp_path):
    (path := tmp_path / "layers.csv").write_text("N,K\n20,300\n")
    assert [shape.m for shape in selected(file=path)] == [1, 16, 64, 256, 4096]
    assert [shape.m for shape in selected(file=path, seed=0)] == draw_ms(20, 300)
