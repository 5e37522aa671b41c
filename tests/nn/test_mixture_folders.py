"""Both loaders, on folders of mixtures of experts."""

import copy
import json
import re

import pytest
import torch
from cases import one_in, sampled
from mixtures import FAMILIES, E, H, I, mixture
from models import (
    CONFIGS,
    EXPERTS,
    SCHEMES,
    assert_its_logits,
    assert_same_state,
    only_experts,
    peak_of_loading,
    quantised_layer,
    unpacked_twin,
    write,
)
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Mxfp4Config
from transformers.core_model_loading import MergeModulelist

import tl_ext
from tl_ext.integrations.transformers import TlExtConfig
from tl_ext.nn import Experts, convert, from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:these linear layers are left")
load = AutoModelForCausalLM.from_pretrained
THIRD = f"{EXPERTS}.2.up_proj"


@pytest.fixture(autouse=True)
def emulated():
    with tl_ext.emulation("gfx942"):
        yield


def theirs(folder, scheme=None, **options):
    return load(folder, quantization_config=TlExtConfig(scheme, **options))


def checkpoint(family, form):
    """A config, a state with quantised layers for each expert, the plain model, and the experts' values."""
    dtype = torch.float16 if form in ("gptq-1", "gptq-2", "awq") else torch.bfloat16
    plain, weights = mixture(family, dtype), torch.empty(3, E, I * H, dtype=torch.float64)
    state = {
        key: x for key, x in plain.state_dict().items() if not key.endswith(("experts.gate_up_proj", ".down_proj"))
    }
    names = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    for expert in range(E):
        order = torch.randperm(H) if form == "gptq-1" else None
        for name, place, size in zip(names, weights, [(I, H, dtype, order)] * 2 + [(H, I, dtype)], strict=True):
            tensors, weight = quantised_layer(form, *size)
            tensors |= {"bias": torch.zeros(size[0], dtype=dtype)} if form == "gptq-1" and family != "gpt_oss" else {}
            state |= {f"{EXPERTS}.{expert}.{name}.{key}": x for key, x in tensors.items()}
            place[expert] = weight.flatten()
    if family == "mixtral":
        state = {key.replace(".mlp.", ".block_sparse_moe."): x for key, x in state.items()}
    values = torch.cat([*weights[:2].view(2, E, I, H)], 1), weights[2].view(E, H, I)
    return plain.config.to_dict() | {"quantization_config": CONFIGS[form]}, state, plain, values


def assert_values(model, values, scheme):
    for weight, wanted in zip(model.get_submodule(EXPERTS).children(), values, strict=True):
        assert weight.scheme == scheme
        assert torch.equal(weight.unpack(None if scheme == "w4a16" else torch.float32).float(), wanted.float())


def assert_round_trip(model, folder):
    model.save_pretrained(folder, max_shard_size="50KB")
    for again in load(folder), from_pretrained(folder, filter=lambda *_: False):
        assert_same_state(again, model)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("opened", "scheme"), [(from_pretrained, None), (theirs, "w4a16")])
def test_a_plain_folder_gives_what_convert_gives_and_round_trips(family, opened, scheme, tmp_path, monkeypatch):
    (plain := mixture(family)).save_pretrained(tmp_path / "plain", max_shard_size="50KB")
    real = MergeModulelist.convert

    def only_on_meta(self, tensors, *arguments, **options):
        assert all(x.is_meta for each in tensors.values() for x in each)
        return real(self, tensors, *arguments, **options)

    monkeypatch.setattr(MergeModulelist, "convert", only_on_meta)
    model = opened(tmp_path / "plain", scheme)
    assert type(model.get_submodule(EXPERTS)) is Experts
    assert_same_state(model, convert(plain, scheme))
    for number, each in enumerate([model, plain]):
        assert_round_trip(each, tmp_path / str(number))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_some_layers_are_left_by_a_filter_or_for_their_values(family, tmp_path):
    def filter(name, layer):
        return ".1." not in name and bool(layer.weight.any())

    plain = mixture(family, num_hidden_layers=3)
    plain.model.layers[2].mlp.experts.down_proj[3, 0, 0] = torch.inf
    plain.save_pretrained(tmp_path / "plain")
    with pytest.warns(UserWarning, match=r"layers\.2\.mlp\.experts: the weight holds an infinity"):
        model = from_pretrained(tmp_path / "plain", "w4a16", filter=filter)
    assert [type(each.mlp.experts) is Experts for each in model.model.layers] == [True, False, False]
    assert_same_state(model, convert(plain, "w4a16", filter=filter))
    assert_round_trip(model, tmp_path / "packed")


def test_a_folder_of_ours_with_plain_experts(tmp_path):
    """As they were saved while `convert` left experts."""
    (model := convert(mixture("mixtral"), "w4a16", filter=lambda name, _: name != EXPERTS)).save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.3.w2.weight" in load_file(tmp_path / "model.safetensors")
    assert_same_state(load(tmp_path), model)
    assert_same_state(from_pretrained(tmp_path), convert(model))


def test_fused_names_another_dtype_and_a_model_without_its_head(tmp_path):
    plain = mixture("qwen3_moe", torch.float32)
    write(tmp_path, plain.config.to_dict(), plain.state_dict())
    model = AutoModel.from_pretrained(tmp_path, quantization_config=TlExtConfig(), dtype=torch.float16)
    assert_same_state(model, convert(copy.deepcopy(plain.model).half()))
    plain.get_submodule(EXPERTS).down_proj.mul_(1e7)
    with pytest.raises(ValueError, match=r"down_proj.* overflows float16"):
        from_pretrained(write(tmp_path, plain.config.to_dict(), plain.state_dict()), dtype=torch.float16)


def test_a_family_whose_folders_hold_the_experts_transposed(tmp_path):
    text = {"hidden_size": H, "num_hidden_layers": 1, "vocab_size": 24} | FAMILIES["qwen3_moe"]
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": H}
    config = AutoConfig.for_model(
        "qwen3_vl_moe", text_config=text, vision_config=vision | {"deepstack_visual_indexes": []}
    )
    plain = AutoModel.from_config(config, dtype=torch.bfloat16)
    state = {key: x.mT if ".experts." in key else x for key, x in plain.state_dict().items()}
    write(tmp_path / "plain", config.to_dict() | {"architectures": [type(plain).__name__]}, state)
    model = from_pretrained(tmp_path / "plain", filter=only_experts)
    model.save_pretrained(tmp_path / "packed")
    for each in model, AutoModel.from_pretrained(tmp_path / "packed"):
        assert_same_state(each, convert(plain, filter=only_experts))


def test_a_device_map_counts_packed_experts_and_offloads_only_plain_ones(tmp_path):
    (plain := mixture("mixtral", num_hidden_layers=2)).save_pretrained(tmp_path / "plain")
    memory = {"cpu": plain.get_memory_footprint() // 2}
    options = {"device_map": "auto", "max_memory": memory, "offload_folder": tmp_path / "disk"}
    model = load(tmp_path / "plain", quantization_config=TlExtConfig("w4a16"), **options)
    model.save_pretrained(tmp_path / "packed")
    for each in model, load(tmp_path / "packed", **options):
        assert_same_state(each, convert(copy.deepcopy(plain), "w4a16"))
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options["device_map"] = places | {"model.layers.1": "disk"}
    model = load(tmp_path / "plain", quantization_config=TlExtConfig(filter=only_experts), **options)
    assert [type(each.mlp.experts) is Experts for each in model.model.layers] == [True, False]
    convert(plain, filter=only_experts).save_pretrained(tmp_path / "experts")
    with pytest.raises(ValueError, match=r"offloads model\.layers\.1\.mlp\.experts"):
        load(tmp_path / "experts", **options)


QUANTISED = [(family, form) for form in CONFIGS for family in FAMILIES]


@pytest.mark.parametrize(("family", "form"), one_in(5, QUANTISED))
def test_each_format_is_imported_exactly_and_round_trips(family, form, tmp_path):
    config, state, _, values = checkpoint(family, form)
    model = from_pretrained(write(tmp_path / "theirs", config, state, shards=3))
    assert_values(model, values, SCHEMES.get(form, "w4a16"))
    assert_round_trip(model, tmp_path / "ours")


@pytest.mark.parametrize(("family", "form"), sampled(QUANTISED, [("deepseek_v3", "fp8")]))
def test_a_quantised_folder_gives_the_logits_of_its_dequantised_twin(family, form, tmp_path):
    config, state, plain, _ = checkpoint(family, form)
    model = from_pretrained(write(tmp_path, config, state), filter=only_experts)
    assert_its_logits(model, unpacked_twin(plain, model.get_submodule(EXPERTS)))


def test_fp8_experts_of_ours_open_where_there_is_no_fp8(tmp_path):
    config, state, _, values = checkpoint("deepseek_v3", "fp8")
    from_pretrained(write(tmp_path / "theirs", config, state)).save_pretrained(tmp_path / "ours")
    for folder in "theirs", "ours":
        assert_values(from_pretrained(tmp_path / folder, target="sm_80"), values, "w8a16_fp8")


def fused_fp8(state):
    """As transformers holds it."""
    for theirs, ours in ("weight", ""), ("weight_scale_inv", "_scale_inv"):
        gate, up, down = (
            torch.stack([state.pop(f"{EXPERTS}.{expert}.{name}_proj.{theirs}") for expert in range(E)])
            for name in ("gate", "up", "down")
        )
        state |= {f"{EXPERTS}.gate_up_proj{ours}": torch.cat([gate, up], 1), f"{EXPERTS}.down_proj{ours}": down}
    return state


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fp8_under_fused_names(is_transposed, tmp_path):
    config, state, _, values = checkpoint("qwen3_moe", "fp8")
    state = {key: x.mT if is_transposed and x.dim() == 3 else x for key, x in fused_fp8(state).items()}
    scales = {f"{EXPERTS}.{name}_proj_activation_scale": torch.rand(E) for name in ("gate_up", "down")}
    config["quantization_config"] = CONFIGS["fp8"] | {"activation_scheme": "static"}
    model = from_pretrained(write(tmp_path, config, state | scales), target="sm_90a")
    assert_values(model, values, "w8a8_fp8_block")
    assert torch.equal(model.get_submodule(EXPERTS).down.input_scale, scales[f"{EXPERTS}.down_proj_activation_scale"])


def test_a_block_of_scales_that_the_gate_and_up_share_is_refused(tmp_path):
    plain = mixture("qwen3_moe", moe_intermediate_size=200)
    state = dict(plain.state_dict())
    for key in f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj":
        blocks = [-(-size // 128) for size in state[key].shape[1:]]
        state |= {key: state[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.ones(E, *blocks)}
    with pytest.raises(ValueError, match="gate_up_proj: the gate and up share blocks"):
        from_pretrained(write(tmp_path, plain.config.to_dict() | {"quantization_config": CONFIGS["fp8"]}, state))


def mxfp4():
    plain = mixture("gpt_oss")
    state = {key: x for key, x in plain.state_dict().items() if not key.endswith("_proj")}
    for name, n, k in ("gate_up", 2 * I, H), ("down", H, I):
        state[f"{EXPERTS}.{name}_proj_blocks"] = torch.randint(256, (E, n, k // 32, 16), dtype=torch.uint8)
        state[f"{EXPERTS}.{name}_proj_scales"] = torch.randint(121, 125, (E, n, k // 32), dtype=torch.uint8)
    return plain.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}, state


def test_gpt_oss_in_mxfp4_gives_the_logits_of_transformers_reading(tmp_path):
    folder = write(tmp_path / "theirs", *mxfp4())
    model = from_pretrained(folder, filter=only_experts)
    assert {weight.scheme for weight in model.get_submodule(EXPERTS).children()} == {"w4a16_mxfp4"}
    assert_its_logits(
        model, load(folder, quantization_config=Mxfp4Config(dequantize=True), experts_implementation="eager")
    )
    assert_round_trip(model, tmp_path / "ours")


def test_a_plain_projection_beside_a_quantised_one(tmp_path):
    config, state, _, (gate_up, down) = checkpoint("qwen3_moe", "awq")
    state = {key: x for key, x in state.items() if "down_proj" not in key}
    state |= {f"{EXPERTS}.{expert}.down_proj.weight": down[expert].half() for expert in range(E)}
    experts = from_pretrained(write(tmp_path, config, state), filter=lambda *_: False).get_submodule(EXPERTS)
    assert (experts.gate_up.scheme, experts.down.scheme) == ("w4a16", None)
    assert (experts.gate_up.unpack() == gate_up).all() and (experts.down.unpack() == down).all()


@pytest.mark.parametrize("form", ["gptq-2", "fp8"])
def test_a_quantised_router_is_dequantised(form, tmp_path):
    (config, state, plain, _), router = checkpoint("qwen3_moe", form), "model.layers.0.mlp.gate"
    tensors, weight = quantised_layer(form, *state.pop(f"{router}.weight").shape, plain.dtype)
    model = from_pretrained(write(tmp_path, config, state | {f"{router}.{key}": x for key, x in tensors.items()}))
    assert torch.equal(model.get_submodule(router).weight, weight.to(plain.dtype))


def without(part):
    return lambda config, state: [state.pop(key) for key in list(state) if part in key]


def putting(key, value):
    return lambda config, state: state.update({key: value})


def plain_third(config, state):
    without(THIRD)(config, state)
    state[f"{THIRD}.weight"] = torch.ones(I, H)


@pytest.mark.parametrize(
    ("form", "damage", "message"),
    [
        ("awq", without(THIRD), "experts: the checkpoint has 0 weights for expert 2's up"),
        ("awq", without(f"{THIRD}.qzeros"), f"{THIRD}: its tensors.*qzeros"),
        ("awq", plain_third, f"{THIRD}: it has a weight, which the config"),
        ("awq", putting(f"{THIRD}.bias", torch.ones(I)), f"no place for {THIRD}.bias"),
        ("awq", putting(f"{EXPERTS}.4.up_proj.qweight", torch.ones(1)), "4 experts, and the checkpoint has more"),
        ("awq", putting(f"{EXPERTS}.2.w3.scales", torch.ones(1)), "holds .*scales twice"),
        ("awq", putting(f"{EXPERTS}.down_proj", torch.ones(E, H, I)), "2 weights for expert 0's down"),
        ("awq", lambda config, _: config.update(moe_intermediate_size=64), "another shape: .*experts.gate_up_proj"),
        ("awq", lambda config, _: config.update(hidden_act="mish"), "are quantised, .*: the experts' gate is none of"),
        ("compressed zeros", putting(f"{THIRD}.weight_g_idx", torch.arange(H) % 2), "gate_up_proj: cannot cat"),
        ("mxfp4", without("down_proj_bias"), "0 biases for expert 0's down"),
        ("mxfp4", without("down_proj_scales"), r"expert 0 of .*down_proj: its tensors, blocks,"),
        ("mxfp4", putting(f"{EXPERTS}.down_proj_bias", torch.ones(E, 3)), "another shape: .*down_proj.bias"),
        ("mxfp4", putting(f"{EXPERTS}.down_proj_bias", torch.ones(3, H)), r"4 experts, and .*bias is \[3, 64\]"),
    ],
)
def test_experts_that_would_be_misread_are_refused(form, damage, message, tmp_path):
    config, state, *_ = mxfp4() if form == "mxfp4" else checkpoint("qwen3_moe", form)
    damage(config, state)
    with pytest.raises(ValueError, match=message):
        from_pretrained(write(tmp_path, config, state))


def test_damaged_experts_of_ours_are_refused(tmp_path):
    convert(mixture("qwen3_moe"), "w4a16").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    state = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    with pytest.raises(ValueError, match=r"another shape: .*experts\.gate_up_proj"):
        from_pretrained(write(tmp_path, config | {"moe_intermediate_size": 64}, state))
    state[f"{EXPERTS}.down.data"][1000] ^= 4
    with pytest.raises(ValueError, match=f"cannot load {re.escape(EXPERTS)}.down_proj: .*checksum"):
        load(write(tmp_path, config, state))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_peak_is_the_packed_model_and_a_few_experts(family, tmp_path):
    """One family's folder has a tensor for each expert, and the other's has them fused. int4 takes a quarter."""
    mixture(family).save_pretrained(tmp_path / "small")
    large = mixture(family, hidden_size=512, intermediate_size=256, num_local_experts=128)
    large.save_pretrained(tmp_path / "large")
    assert peak_of_loading(tmp_path) < large.get_memory_footprint() * (1 / 4 + 1 / 8)
