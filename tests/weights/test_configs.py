"""Configs: where a folder's settings come from, and which of them each layer gets."""

import re
import subprocess

import pytest
import torch
from checkpoints import overwritten, saved_as

from tl_ext.weights.configs import dynamic, importer_for, settings_of
from tl_ext.weights.importers import from_8bit

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
OLD_GPTQ = {"bits": 4, "group_size": 64, "damp_percent": 0.01, "desc_act": False, "sym": False}
OLD_AWQ = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
UP, QUERY = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj"
MLP = r".*\.mlp\."

both_methods = pytest.mark.parametrize(("form", "config"), [("gptq-1", GPTQ), ("awq", AWQ)])


def layer(form, size=64, *, n=16, k=128, zeros=None, g_idx=None, bits=4):
    """Its tensors and its weight."""
    groups = torch.arange(k) // size if g_idx is None else g_idx
    codes, scales = torch.randint(2**bits, (n, k)), torch.randn(n, -(-k // size)).half()
    zeros = torch.randint(1, 16, scales.shape) if zeros is None else torch.as_tensor(zeros).expand(scales.shape)
    return saved_as(form, codes, scales, zeros, g_idx, bits), (codes - zeros[:, groups]) * scales[:, groups]


def assert_loads(config, case, name=UP):
    tensors, weight = case
    assert torch.equal(importer_for(config)(name, tensors, "sm_90a").unpack(weight.dtype), weight)


def assert_refused(config, case, message, name=UP):
    with pytest.raises(ValueError, match=message):
        importer_for(config)(name, case[0], "sm_90a")


@pytest.mark.parametrize(
    ("form", "config", "files"),
    [
        ("gptq-1", None, {"quantize_config.json": OLD_GPTQ}),
        ("gptq-1", None, {"quant_config.json": OLD_GPTQ}),
        ("gptq-1", None, {"quantization_config.json": GPTQ}),
        ("gptq-1", None, {"quantize_config.json": {"wbits": 4, "q_group_size": 64, "desc_act": False}}),
        ("gptq-2", None, {"quantize_config.json": OLD_GPTQ | {"method": "gptq", "format": "gptq_v2"}}),
        ("awq", None, {"quant_config.json": OLD_AWQ}),
        ("awq", None, {"quant_config.json": {"w_bit": 4, "q_group_size": 64}}),
        ("awq", None, {"quantize_config.json": AWQ | {"desc_act": False, "format": "gemm"}}),
        ("gptq-1", OLD_GPTQ, {}),
        ("awq", AWQ, {"quant_config.json": OLD_AWQ}),
        ("awq", {"quant_method": "awq"}, {"quant_config.json": OLD_AWQ}),
        ("gptq-2", GPTQ, {"quantize_config.json": OLD_GPTQ | {"checkpoint_format": "gptq_v2"}}),
        ("gptq-2", GPTQ | {"format": "gptq_v2"}, {"quantize_config.json": OLD_GPTQ}),
        ("gptq-1", GPTQ | {"damp_percent": 0.1, "dynamic": None}, {"quantize_config.json": OLD_GPTQ | {"sym": True}}),
        ("gptq-1", GPTQ, {"quantization_config.json": {"quant_method": "auto-round"}}),
    ],
)
def test_settings_from_any_file(form, config, files):
    assert_loads(settings_of(config, files.get), layer(form))


def test_a_plain_model_has_no_settings_and_no_quantised_layer():
    assert settings_of(None, {"quantize_config.json": {}}.get) is None
    assert_refused(None, layer("awq"), "it has a qweight, which the config")


def test_a_method_without_side_files_reads_none():
    config = {"quant_method": "compressed-tensors"}
    assert settings_of(config, pytest.fail) == config


@pytest.mark.parametrize(
    ("config", "side", "message"),
    [
        (GPTQ, {"group_size": 96}, "group_size is 96 in quantize_config.json, and 64 in config.json"),
        (AWQ, {"w_bit": 8}, "bits is 8 in"),
        (AWQ, {"version": "GEMV"}, "version is 'GEMV' in"),
        (GPTQ, AWQ, "quant_method is 'awq' in"),
        (GPTQ | {"checkpoint_format": "gptq"}, {"checkpoint_format": "gptq_v2"}, "checkpoint_format is 'gptq_v2' in"),
        (GPTQ | {"checkpoint_format": "gptq"}, {"format": "gptq_v2"}, "format is 'gptq_v2'"),
        (GPTQ | {"dynamic": {MLP: {"group_size": 32}}}, {"dynamic": {MLP: {"group_size": 96}}}, "dynamic is"),
        (GPTQ | {"rotation": None}, {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        (GPTQ | {"is_marlin_format": True}, {"is_marlin_format": False}, "is_marlin_format is True"),
        (FP8, {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (None, OLD_AWQ | {"version": "GEMV"}, "version is 'gemv'"),
        (None, {"scheme": "ours"}, "quant_method is None"),
    ],
)
def test_what_a_side_file_contradicts_or_adds_is_refused_by_name(config, side, message):
    with pytest.raises(ValueError, match=message):
        importer_for(settings_of(config, {"quantize_config.json": side}.get))


def test_act_order_in_either_file_needs_a_g_idx_unless_there_is_one_group():
    for ours, theirs in (True, False), (False, True):
        settings = settings_of(GPTQ | {"desc_act": ours}, {"quantize_config.json": {"desc_act": theirs}}.get)
        assert_refused(settings, layer("gptq-1"), "it has no g_idx")
        assert_loads(settings, layer("gptq-1", g_idx=torch.randperm(128) // 64))
    assert_loads(GPTQ | {"desc_act": True, "group_size": -1}, layer("gptq-1", 128))


def test_a_g_idx_counts_without_desc_act():
    assert_loads(GPTQ, layer("gptq-1", g_idx=torch.randperm(128) // 64))


@both_methods
def test_tensors_choose_among_overrides_without_running_a_pattern(form, config, monkeypatch):
    monkeypatch.setattr(subprocess, "run", pytest.fail)
    entries = {f"+:{MLP}": {"group_size": 32, "sym": True}, "lm_head": {"group_size": -1}, "-:.*gate": {"bits": 16}}
    config = config | {"dynamic": entries | {".*k_proj": {"bits": 4, "group_size": 128, "mse": 2.4}, ".*v_proj": {}}}
    for name, size, zeros in (UP, 32, 8), (QUERY, 64, None), ("lm_head", 128, None):
        assert_loads(config, layer(form, size, zeros=zeros), name)


def test_a_g_idx_chooses_between_sizes_that_both_fit(monkeypatch):
    monkeypatch.setattr(subprocess, "run", pytest.fail)
    for size in 64, 96:
        case = layer("gptq-1", size, g_idx=torch.randperm(128) // size)
        assert_loads(GPTQ | {"dynamic": {MLP: {"group_size": 96, "desc_act": True}}}, case)


@both_methods
@pytest.mark.parametrize(
    ("entries", "size"),
    [
        ({f"+:{MLP}": 96}, 96),
        ({r"(?!.*attn).*proj$": 96}, 96),
        ({"mlp": 96}, 64),  # A match starts at the name's start,
        ({r"model\.layers": 96}, 96),  # but need not reach its end.
        ({".*up_proj": 64, MLP: 96}, 64),
        ({MLP: 96, ".*up_proj": 64}, 96),
    ],
)
def test_patterns_choose_between_sizes_that_both_fit(form, config, entries, size):
    entries = {pattern: {"group_size": each} for pattern, each in entries.items()}
    assert_loads(config | {"dynamic": entries}, layer(form, size))


def test_overrides_keep_the_order_of_the_side_file():
    entries = {MLP: {"group_size": 96}, ".*": {"group_size": 64}}
    config = GPTQ | {"dynamic": dict(sorted(entries.items()))}
    assert_loads(settings_of(config, {"quantize_config.json": {"dynamic": entries}}.get), layer("gptq-1", 96))


def test_4_and_8_bits_by_layer(monkeypatch):
    monkeypatch.setattr(subprocess, "run", pytest.fail)
    config = GPTQ | {"sym": True, "dynamic": {MLP: {"bits": 8}}}
    assert_loads(config, layer("gptq-1", zeros=128, bits=8))
    assert_loads(config, layer("gptq-1", zeros=8), QUERY)
    assert_refused(config, layer("gptq-1", zeros=8, bits=8), "all 8, and the config's sym says that they are 128")
    assert_refused(config, layer("gptq-2", zeros=128, bits=8), "its qzeros are those of version 2")
    assert_refused(GPTQ, layer("gptq-1", bits=8), "its tensors have 8 bits")


@both_methods
def test_a_quantised_kv_cache_is_no_obstacle(form, config):
    assert_loads(config | {"static_kv_dtype": "fp8", "static_attention_dtype": "fp8"}, layer(form))


def test_modelopts_two_files_must_agree():
    files = {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
    with pytest.raises(ValueError, match=r"quant_algo is 'NVFP4' in hf_quant_config\.json, and 'FP8' in config\.json"):
        settings_of({"quant_method": "modelopt", "quant_algo": "FP8"}, files.get)


def of_fp8(*groups):
    """A config of compressed-tensors, from each group's changes to its weights and activations."""
    common = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    groups = [{"weights": common | weights, "input_activations": x and common | x} for weights, x in groups]
    named = {str(number): group for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": named}


PLAIN, STATIC, DYNAMIC = (({}, x) for x in (None, {"dynamic": False}, {"dynamic": True, "strategy": "token"}))
BLOCKS = {"strategy": "block", "block_structure": [128, 128]}


@pytest.mark.parametrize(
    ("config", "shape", "activations"),
    [
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, (), "dynamic"),
        (FP8 | {"activation_scheme": "static"}, (1, 2), "static"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, (), "plain"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (16,), "dynamic"),
        (of_fp8((BLOCKS, STATIC[1])), (1, 2), "static"),
        (of_fp8(STATIC, DYNAMIC), (1,), "static"),
        (of_fp8(STATIC, DYNAMIC), (1,), "dynamic"),
        (of_fp8(DYNAMIC, PLAIN), (1,), "plain"),
    ],
)
def test_the_activations_that_an_fp8_layer_gets(config, shape, activations):
    weight, scale = torch.randn(16, 256).to(torch.float8_e4m3fn), torch.rand(shape)
    static = {"input_scale": torch.rand(())} if activations == "static" else {}
    got = importer_for(config)(UP, {"weight": weight, "weight_scale": scale} | static, "sm_90a")
    scales = scale if len(shape) == 2 else scale.expand(16)
    wanted = from_8bit(weight, scales, torch.bfloat16, "sm_90a", **static, weight_only=activations == "plain")
    assert got.scheme.startswith("w8a16" if activations == "plain" else "w8a8")
    torch.testing.assert_close(got.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_desc_act_and_sym_by_layer():
    config = GPTQ | {"dynamic": {MLP: {"desc_act": True}, ".*q_proj": {"sym": True}}}
    assert_loads(config, layer("gptq-1"), QUERY)
    assert_refused(config, layer("gptq-1"), "it has no g_idx")
    assert_loads(config, layer("gptq-1", zeros=3), "lm_head")
    assert_refused(config, layer("gptq-1", zeros=3), "all 3, and the config's sym", QUERY)


@both_methods
def test_a_size_that_no_override_gives(form, config):
    assert_refused(config | {"dynamic": {MLP: {"group_size": 32}}}, layer(form, 16), "group_size=32 makes 4")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("-:.*up_proj", "say that it is not quantised"),
        ("(", "re does not take"),
        ("[[:alpha:]]+", "re does not take"),
        ("(.*.*)*!", "take over 1 s"),
    ],
)
def test_patterns_that_give_no_answer(pattern, message, monkeypatch):
    if "1 s" in message:
        monkeypatch.setattr(dynamic, "MOST_SECONDS", 1)
    config = AWQ | {"dynamic": {".*k_proj": {"group_size": 96}, pattern: {}}}
    assert_refused(config, layer("awq"), f"quantization_config.dynamic, which .*{message}")


def test_an_exclusion_comes_before_an_earlier_override():
    assert_refused(AWQ | {"dynamic": {MLP: {"group_size": 96}, f"-:{MLP}": {}}}, layer("awq"), "not quantised")


@both_methods
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dynamic": {"lm_head": {"bits": 3}}}, "dynamic.lm_head.bits is 3"),
        ({"dynamic": {"lm_head": {"group_size": 0}}}, "dynamic.lm_head.group_size must be"),
        ({"dynamic": {"lm_head": {"pack_dtype": "int16"}}}, "dynamic.lm_head.pack_dtype is"),
        ({"dynamic": {"lm_head": {"format": "gptq_v2"}}}, "dynamic.lm_head."),
        ({"dynamic": {"lm_head": 4}}, "dynamic.lm_head must be a JSON object"),
        ({"dynamic": ["lm_head"]}, "dynamic must be a JSON object"),
        ({"rotation": "hadamard"}, "rotation is"),
        ({"adapter": {"name": "lora"}}, "adapter is"),
        ({"act_bits": 8}, "act_bits is 8"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config is"),
    ],
)
def test_settings_that_change_the_values_are_refused_at_once(form, config, change, named):
    with pytest.raises(ValueError, match=re.escape(f"quantization_config.{named}")):
        importer_for(config | change)


@pytest.mark.parametrize("n", [1, 8, 13, 64])
@pytest.mark.parametrize(("version", "label"), [(1, "gptq_v2"), (2, "gptq")])
def test_sym_shows_the_other_version_in_a_layer_of_any_size(n, version, label):
    config, case = GPTQ | {"sym": True, "group_size": -1}, layer(f"gptq-{version}", 128, n=n, zeros=8)
    assert_refused(config | {"checkpoint_format": label}, case, f"its qzeros are those of version {version}")
    assert_loads(config | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}, case)


def test_the_quantizer_says_how_a_zero_point_of_0_was_written():
    def by(*names):
        return GPTQ | {"meta": {"quantizer": list(names)}}

    at_the_end, inside = (torch.tensor(each * 2)[:, None] for each in ([5] * 6 + [0, 1], [5, 0] + [9] * 6))
    for zeros in at_the_end, inside:
        assert_loads(by("optimum:2.3.1", "gptqmodel:7.7.0"), layer("gptq-1", zeros=zeros))
        assert_refused(by("optimum:1.24.0"), layer("gptq-1", zeros=zeros), "the quantizer is .*optimum")
    assert_refused(GPTQ, layer("gptq-1", zeros=at_the_end), "AutoGPTQ has overwritten")
    assert_loads(GPTQ, case := layer("gptq-1", zeros=inside))
    case[0]["qzeros"] = overwritten(inside.expand(16, 2))
    assert_refused(GPTQ, case, "AutoGPTQ has overwritten")


def test_fp8_scales_as_exponents_and_large_ones():
    weight, exponents = (torch.randn(16, 256) * 400).clamp(-448, 448).to(torch.float8_e4m3fn), torch.tensor([[9, 11]])
    expected = weight.float() * 2.0 ** exponents.repeat_interleave(128, 1)
    in_bytes = {"weight": weight, "weight_scale_inv": (exponents + 127).to(torch.uint8)}
    for tensors in in_bytes, in_bytes | {"weight_scale_inv": 2.0**exponents}:
        assert_loads(FP8 | {"scale_fmt": "ue8m0"}, (tensors, expected))
    with pytest.raises(TypeError, match="weight_scale_inv must be"):
        importer_for(FP8)(UP, in_bytes, "sm_90a")
    with pytest.raises(ValueError, match="scale_fmt is 'e4m3'"):
        importer_for(FP8 | {"scale_fmt": "e4m3"})


@pytest.mark.parametrize(
    ("weights", "form", "named"),
    [({}, "int-quantized", "g.format is"), ({"sub_block_structure": [1, 16]}, None, "sub_block_structure is")],
)
def test_compressed_groups_of_another_packing(weights, form, named):
    group = {"weights": {"num_bits": 4, "strategy": "channel"} | weights, "format": form}
    with pytest.raises(ValueError, match=named):
        importer_for({"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": {"g": group}})


@pytest.mark.parametrize("name", ["weight", "layer", "target"])
def test_a_tensor_that_the_method_does_not_have(name):
    tensors, _ = layer("awq")
    assert_refused(AWQ, [tensors | {name: torch.ones(1)}], f"its tensors, .*{name}, do not fit the config")
