"""The models that other packages quantised and saved, against those packages' own logits."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from cases import one_in, sampled
from models import assert_as_close, assert_same_state, only_experts, write
from safetensors.torch import load_file

import tl_ext
from tl_ext.nn import from_pretrained

FOLDER = Path(__file__).parents[1] / "checkpoints" / "models"
NVFP4, FP8 = "w4a16_nvfp4", "w8a8_fp8"
SCHEMES = {
    "compressed-nvfp4": [NVFP4] * 7,
    "compressed-mxfp4": ["w4a16_mxfp4"] * 7,
    "compressed-fp8": [FP8] * 7,
    "compressed-int8": ["w8a8_int8"] * 7,
    "compressed-mixed": ["w8a16_int8", "w4a16", "w8a16_int8", NVFP4, *["w8a16_fp8"] * 3],
    "modelopt-nvfp4": [NVFP4] * 7,
    "modelopt-fp8": [FP8] * 7,
    "modelopt-mixed": [*[FP8] * 4, NVFP4, NVFP4, FP8],
    "autofp8": [FP8] * 7,
    "transformers-fp8": [FP8] * 7,
    "gptq-8": [*["w8a16_int8"] * 4, "w4a16", "w8a16_int8", "w8a16_int8"],
}
"""Of q, k, v, o, gate, up and down, on a target that has fp8."""
MIXTURES = {
    "gptq-mixtral": "w4a16",
    "awq-qwen3-moe": "w4a16",
    "compressed-qwen3-moe": "w4a16",
    "compressed-fused": "w4a16",
    "compressed-deepseek-v3": "w8a16_fp8",
    "compressed-gpt-oss": NVFP4,
    "modelopt-qwen3-moe": NVFP4,
}
"""Of their experts, which alone are quantised, on a target without fp8. Their logits have 16-bit activations."""
ONLY_16_BITS = "modelopt-mixed", "transformers-fp8"
"""Their writers have given no logits with quantised activations."""
WITH_FP8, WITHOUT_FP8 = ("sm_90a", "gfx942"), ("sm_80", "gfx90a")
UP = "model.layers.0.mlp.up_proj"

pytestmark = pytest.mark.filterwarnings("ignore:these linear layers are left")


def opened(folder, **options):
    filter = only_experts if folder in MIXTURES else lambda name, _: name != "lm_head"
    return from_pretrained(FOLDER / folder, filter=filter, **options)


def schemes(model):
    return [each.scheme for each in model.modules() if isinstance(each, tl_ext.PackedWeight)]


def parts(name):
    return json.loads((FOLDER / name / "config.json").read_text()), load_file(FOLDER / name / "model.safetensors")


def assert_their_logits(name):
    model, theirs = opened(name), load_file(FOLDER / f"{name}.safetensors")
    bits = 8 if any(scheme.startswith("w8a8") for scheme in schemes(model)) else 16
    with torch.no_grad():
        got = model(theirs["tokens"].to(model.device), use_cache=False).logits.cpu()
    rounded, exact = theirs[f"{bits}.rounded"], theirs[f"{bits}.exact"]
    assert (got.float() - exact).norm() <= 1.5 * (rounded.float() - exact).norm()


@pytest.mark.parametrize(
    ("name", "target"),
    sampled(
        [(name, target) for name in SCHEMES for target in (*WITH_FP8 * (name not in ONLY_16_BITS), *WITHOUT_FP8)],
        [
            *((name, "gfx942") for name in ("compressed-nvfp4", "modelopt-nvfp4", "compressed-mxfp4", "gptq-8")),
            *((name, "gfx942") for name in ("compressed-fp8", "modelopt-fp8", "autofp8", "compressed-int8")),
            *((name, "sm_80") for name in ("compressed-fp8", "transformers-fp8")),
        ],
    ),
)
def test_the_writers_own_logits(name, target):
    with tl_ext.emulation(target):
        assert_their_logits(name)


@pytest.mark.cuda
@pytest.mark.parametrize("name", one_in(4, [name for name in SCHEMES if name not in ONLY_16_BITS]))
def test_the_writers_own_logits_on_a_gpu(name):
    assert_their_logits(name)


@pytest.mark.parametrize(
    ("name", "target"),
    sampled(
        [(name, t) for name, scheme in MIXTURES.items() for t in (*WITH_FP8 * (scheme != "w8a16_fp8"), *WITHOUT_FP8)],
        [(name, "gfx942") for name in ("compressed-qwen3-moe", "compressed-gpt-oss", "gptq-mixtral")],
    ),
)
def test_the_writers_own_logits_of_a_mixture(name, target):
    with tl_ext.emulation(target):
        assert_their_logits(name)


@pytest.mark.cuda
@pytest.mark.parametrize("name", one_in(6, [name for name, scheme in MIXTURES.items() if scheme != "w8a16_fp8"]))
def test_the_writers_own_logits_of_a_mixture_on_a_gpu(name):
    assert_their_logits(name)


@pytest.mark.parametrize("name", MIXTURES)
def test_the_scheme_of_a_mixtures_experts(name):
    assert schemes(opened(name, target="sm_80", device="cpu")) == [MIXTURES[name]] * 2


@pytest.mark.parametrize("name", [*SCHEMES, *MIXTURES])
def test_the_bound_is_far_below_what_a_wrong_scale_does(name):
    """Dynamic scales would not saturate, and so give nearly the logits of plain activations."""
    theirs = load_file(FOLDER / f"{name}.safetensors")
    assert (theirs["16.rounded"] - theirs["16.exact"]).norm() < theirs["16.exact"].norm() / 80
    if "8.exact" in theirs:
        assert (theirs["8.rounded"] - theirs["8.exact"]).norm() < (theirs["16.exact"] - theirs["8.exact"]).norm() / 8


@pytest.mark.parametrize("name", SCHEMES)
def test_each_layers_scheme_and_saving_it_again(name, tmp_path):
    without_fp8 = ["w8a16_fp8" if scheme == FP8 else scheme for scheme in SCHEMES[name]]
    assert schemes(opened(name, target="gfx1100", device="cpu")) == without_fp8
    model = opened(name, target="sm_90a", device="cpu")
    assert schemes(model) == SCHEMES[name]
    model.save_pretrained(tmp_path)
    assert_same_state(opened(tmp_path, target="sm_90a", device="cpu"), model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["compressed-nvfp4", "compressed-mxfp4", "autofp8"])
def test_float16_for_a_model_of_bfloat16(name):
    theirs = load_file(FOLDER / f"{name}.safetensors")
    with tl_ext.emulation("gfx90a"), torch.no_grad():
        got = opened(name, dtype=torch.float16)(theirs["tokens"], use_cache=False).logits
    assert got.dtype == torch.float16
    assert_as_close(got, theirs["16.rounded"], theirs["16.exact"])


def assert_same_model(folder, name):
    assert_same_state(*(opened(each, target="sm_90a") for each in (folder, name)))


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "modelopt-fp8", "modelopt-mixed"])
def test_modelopts_settings_in_either_file(name, tmp_path):
    (config, state), side = parts(name), FOLDER / name / "hf_quant_config.json"
    unnamed = config["quantization_config"] | {"quant_method": None}
    for settings in config["quantization_config"], unnamed, json.loads(side.read_text()):
        assert_same_model(write(tmp_path, config | {"quantization_config": settings}, state), name)
    shutil.copy(side, tmp_path)
    assert_same_model(write(tmp_path, config | {"quantization_config": None}, state), name)


def test_an_fp8_folder_of_ours_opens_where_there_is_no_fp8(tmp_path):
    opened("autofp8", target="gfx942").save_pretrained(tmp_path)
    with tl_ext.emulation("gfx90a"):
        got, expected = opened(tmp_path), opened("autofp8")
    assert schemes(got) == schemes(expected) == ["w8a16_fp8"] * 7
    assert torch.equal(*(each.get_submodule(UP).weight.unpack(torch.float32) for each in (got, expected)))


def test_transformers_names_mean_what_autofp8s_do(tmp_path):
    config, state = parts("transformers-fp8")
    renamed = {key.replace("_inv", "").replace("activation_", "input_"): x for key, x in state.items()}
    assert_same_model(write(tmp_path, config, renamed), "transformers-fp8")


@pytest.mark.parametrize("name", ["compressed-fp8", "modelopt-fp8", "autofp8", "gptq-8"])
def test_the_kv_caches_tensors_change_nothing(name, tmp_path):
    config, state = parts(name)
    members = "kv_scale", "q_scale", "q_max", "k_zero_point", "v_global_scale", "prob_output_scale", "attn.k_scale"
    for member in *members, "k_proj.output_scale", "v_proj.v_scale", "v_proj.v_bias":
        state[f"model.layers.0.self_attn.{member}"] = torch.rand(1)
    assert_same_model(write(tmp_path, config, state), name)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("compressed-nvfp4", "weight_global_scale", None, "none of the config's groups .* no weight_global_scale"),
        ("compressed-nvfp4", "weight_global_scale", 0.0, "weight_global_scale is 0"),
        ("compressed-nvfp4", "weight_global_scale", [1.0, 2.0], r"weight_global_scale is \[2\]"),
        ("compressed-nvfp4", "weight_zero_point", 1.0, "its weight_zero_point is not 0"),
        ("compressed-nvfp4", "weight_g_idx", [0] * 64, "it has weight_g_idx"),
        ("compressed-mxfp4", "weight_global_scale", 2.0, "none of the config's groups .* a weight_global_scale"),
        ("compressed-mxfp4", "weight_scale", [[1.0] * 2] * 64, "weight_scale must be float8_e8m0fnu or uint8"),
        ("compressed-fp8", "input_scale", None, "none of the config's groups .* no input_scale"),
        ("compressed-fp8", "input_scale", -1.0, "input_scale is -1"),
        ("compressed-fp8", "output_scale", 1.0, "its tensors, .*output_scale"),
        ("compressed-int8", "input_zero_point", 3, "its input_zero_point is not 0"),
        ("compressed-int8", "input_scale", [1.0] * 64, r"input_scale is \[64\]"),
        ("compressed-mixed", "input_scale", 1.0, "none of the config's groups .* an input_scale"),
        ("modelopt-nvfp4", "weight_scale_2", None, "it has no weight_scale_2"),
        ("modelopt-nvfp4", "weight_scale_2", torch.inf, "weight_scale_2 is not finite"),
        ("modelopt-nvfp4", "pre_quant_scale", [1.0] * 64, "its tensors, .*pre_quant_scale"),
        ("modelopt-fp8", "weight_scale_2", 1.0, "it has a weight_scale_2"),
        ("modelopt-fp8", "input_scale", torch.nan, "input_scale is not finite"),
        ("autofp8", "input_scale", None, "the config gives it one of input_scale and activation_scale, and it has 0"),
        ("autofp8", "weight_scale_inv", 1.0, "the config gives it one of weight_scale and .* it has 2"),
        ("transformers-fp8", "weight_scale_inv", [[1.0] * 2] * 2, r"weight_scale_inv is \[2, 2\], .* one number"),
        ("transformers-fp8", "activation_scale", 0.0, "activation_scale is 0"),
    ],
)
def test_a_tensor_that_would_be_misread_is_refused_by_name(name, key, value, message, tmp_path):
    config, state = parts(name)
    state.pop(f"{UP}.{key}", None)
    state |= {} if value is None else {f"{UP}.{key}": torch.tensor(value)}
    with pytest.raises(ValueError, match=f"cannot load {UP}: {message}"):
        opened(write(tmp_path, config, state), target="sm_90a")
