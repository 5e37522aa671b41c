import copy
import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from calls import assert_product, on_one_target
from cases import one_in, sampled
from models import (
    CONFIGS,
    HEADS,
    INT4,
    SCHEMES,
    TOKENS,
    UP,
    activation_for,
    as_twin,
    assert_as_close,
    checkpoint,
    compressed,
    eight_bits,
    llama,
    tiny,
    write,
)
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import tl_ext
from tl_ext.formats import base
from tl_ext.nn import from_pretrained

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.filterwarnings("ignore:these linear layers are left")


def check_each_call(model, weights, scheme):
    """Gives the names of the layers that have been called, and have matched float64."""
    called = []

    def hook(name):
        def check(layer, inputs, y):
            a, operand = activation_for(inputs[0], scheme)
            a = a if operand else inputs[0].flatten(0, -2)
            assert_product(y.flatten(0, -2), a, weights[name].T.to(a.device), layer.bias, operand=operand)
            called.append(name)

        return check

    for name in weights:
        assert model.get_submodule(name).weight.scheme == scheme
        model.get_submodule(name).register_forward_hook(hook(name))
    return called


@on_one_target
@pytest.mark.parametrize(("form",), sampled([(f,) for f in CONFIGS], [("gptq-1",)]))
def test_a_quantised_folder_gives_the_logits_of_its_dequantised_twin(place, form, tmp_path):
    config, state, plain, weights = checkpoint(form)
    model, scheme = from_pretrained(write(tmp_path, config, state, shards=3)), SCHEMES.get(form, "w4a16")
    called, tokens = check_each_call(model, weights, scheme), torch.tensor(TOKENS)
    with torch.no_grad():
        got = model(tokens).logits
    assert sorted(called) == sorted(weights) and model.lm_head.weight.scheme is None
    exact = as_twin(copy.deepcopy(plain).double(), weights, scheme)
    assert_as_close(got, as_twin(plain, weights, scheme)(tokens).logits, exact(tokens).logits)


@pytest.mark.parametrize("form", one_in(2, CONFIGS))
def test_each_format_is_imported_exactly_and_saved_again_without_repacking(form, tmp_path, monkeypatch):
    config, state, _, weights = checkpoint(form)
    model = from_pretrained(write(tmp_path / "theirs", config, state), target="sm_90a")
    for name, weight in weights.items():
        w = model.get_submodule(name).weight.cpu()
        assert w.scheme == SCHEMES.get(form, "w4a16")
        assert torch.equal(w.unpack(torch.float32), weight.float()) if form in SCHEMES else (w.unpack() == weight).all()
    model.save_pretrained(tmp_path / "ours", max_shard_size="200KB")
    assert json.loads((tmp_path / "ours/config.json").read_text())["quantization_config"] == {"quant_method": "tl_ext"}
    real = base.shuffled  # One row is packed to try the arguments.
    monkeypatch.setattr(base, "shuffled", lambda x, order: real(x, order) if len(x) == 1 else pytest.fail("repacked"))
    again = from_pretrained(tmp_path / "ours", target="sm_90a")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", [None, "awq", "fp8"])
def test_the_default_device_plays_no_part(form, tmp_path):
    folder, options = write(tmp_path, *checkpoint(form)[:2]), {"device": "cpu", "target": "sm_90a"}
    with torch.device("meta"):
        model = from_pretrained(folder, **options)
    torch.testing.assert_close(model.state_dict(), from_pretrained(folder, **options).state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def smol():
    try:
        return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).requires_grad_(False)
    except OSError as error:
        pytest.skip(f"needs {SMOL} from the hub: {error}")


def test_a_decoder_layer_of_a_real_model_matches_the_original(smol):
    """On the hidden states that a sentence gives it."""
    original, calls = smol.model.layers[7], []
    hook = original.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    smol(torch.tensor([[504, 3575, 282, 4649, 314, 7042]]), use_cache=False)
    hook.remove()
    (((x,), options),) = calls
    linears = {name: each for name, each in original.named_modules() if isinstance(each, torch.nn.Linear)}
    with tl_ext.emulation("sm_90a"), torch.no_grad():
        model = from_pretrained(SMOL)
        called = check_each_call(model.model.layers[7], {name: each.weight for name, each in linears.items()}, None)
        got = model.model.layers[7](x, **options)
    assert len(called) == 7 and model.lm_head.weight is model.model.embed_tokens.weight
    assert sum(isinstance(each, tl_ext.nn.Linear) for each in model.modules()) == 30 * 7
    assert model.generation_config.eos_token_id == smol.generation_config.eos_token_id
    # The first token's hidden state is far larger than the others', and would hide their errors.
    exact = copy.deepcopy(original).double()(x.double(), **options)
    for tokens in slice(1), slice(1, None):
        assert_as_close(got[:, tokens], original(x, **options)[:, tokens], exact[:, tokens])


@on_one_target
def test_a_plain_model_generates_and_outlives_its_files(place, tmp_path):
    config, state, plain, _ = checkpoint(None)
    model = from_pretrained(write(tmp_path, config, state))
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(torch.tensor(TOKENS), **options)
    rounded, exact = (each(result.sequences).logits[:, -3:-1] for each in (plain, copy.deepcopy(plain).double()))
    assert_as_close(torch.stack(result.logits, 1), rounded, exact)


@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_a_converted_model_outlives_its_files(tmp_path, scheme):
    model = tl_ext.nn.convert(llama(), scheme, target="sm_80")
    model.save_pretrained(tmp_path)
    again = from_pretrained(tmp_path, device="cpu", target="sm_80")
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.exhaustive
@on_one_target
def test_the_benchmarks_step_eager_and_compiled(place):
    benchmark, plain = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/llama.py")), llama()
    model = tl_ext.nn.convert(copy.deepcopy(plain))
    with torch.no_grad():
        theirs, ours = benchmark["errors"](plain, model, 2)
        assert 0 < ours <= 1.5 * theirs < 1 / 16
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert torch.equal(benchmark["step"](compiled, 2)(), benchmark["step"](model, 2)())


def test_a_plain_folder_takes_the_options_of_convert_and_a_dtype(tmp_path):
    config, state, *_ = checkpoint(None)
    folder = write(tmp_path, config | {"dtype": "float32"}, {key: tensor.float() for key, tensor in state.items()})
    options = {"group_size": 32, "symmetric": False, "target": "gfx942"}
    model = from_pretrained(folder, "w4a16", filter=lambda name, _: name != "lm_head", device="cpu", **options)
    assert type(model.lm_head) is torch.nn.Linear and model.dtype == torch.bfloat16 and not model.training
    expected = tl_ext.quantize(state[f"{UP}.weight"], "w4a16", **options)
    torch.testing.assert_close(model.get_submodule(UP).weight.state_dict(), expected.state_dict(), rtol=0, atol=0)
    from_pretrained(folder, target="sm_80").save_pretrained(tmp_path / "packed")
    halves = from_pretrained(tmp_path / "packed", dtype=torch.float16, target="sm_80")
    assert halves.dtype == halves.get_submodule(UP).weight.dtype == torch.float16


def test_a_model_whose_layers_are_transposed_and_renamed(tmp_path):
    plain = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50)).bfloat16()
    config = plain.config.to_dict() | {"architectures": ["GPT2LMHeadModel"]}
    model = from_pretrained(write(tmp_path / "plain", config, plain.transformer.state_dict()), target="sm_80")
    model.save_pretrained(tmp_path / "packed")
    for each in model, from_pretrained(tmp_path / "packed", target="sm_80"):
        for name in "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj":
            ours, theirs = (one.transformer.h[0].get_submodule(name) for one in (each, plain))
            assert torch.equal(ours.weight.unpack().cpu(), theirs.weight.T)


def test_the_family_and_the_settings_are_those_that_transformers_reads(tmp_path):
    plain = tiny("ministral", **HEADS, sliding_window=3, layer_types=["full_attention", "sliding_attention"])
    older = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "num_beams": 3}
    write(tmp_path, plain.config.to_dict() | older, plain.state_dict())
    ours, theirs = from_pretrained(tmp_path, target="sm_80"), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(ours) is type(theirs) is type(plain)
    assert ours.generation_config.num_beams == theirs.generation_config.num_beams == 3


def test_tied_layers_and_infinite_settings_are_saved_and_loaded(tmp_path):
    blocks = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"], "num_attention_heads": 4}
    mamba2 = tiny("mamba2", num_heads=8, head_dim=16, n_groups=1, state_size=16)
    for number, plain in enumerate([tiny("zamba2", **blocks, n_mamba_heads=4, mamba_d_state=16), mamba2]):
        model = tl_ext.nn.convert(plain, target="sm_80")
        model.save_pretrained(tmp_path / str(number))
        again = from_pretrained(tmp_path / str(number), device="cpu", target="sm_80")
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert len(list(again.modules())) == len(list(model.modules()))


@pytest.mark.parametrize(
    ("family", "sizes", "line"),
    [
        ("mamba", {}, r"dt_proj \(2\): Mamba's layers read"),
        ("llama4_text", HEADS | {"intermediate_size_mlp": 64}, r"experts \(2\): the experts are fused"),
    ],
)
def test_layers_that_a_model_multiplies_itself_are_listed(family, sizes, line):
    with pytest.warns(UserWarning, match=line):
        tl_ext.nn.convert(tiny(family, **sizes), target="sm_80")


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": INT4},
        compressed("dense", None, INT4),
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_scheme": "NVFP4"},
    ],
)
def test_a_model_whose_only_quantised_part_is_its_kv_cache(settings, tmp_path):
    config, state, *_ = checkpoint(None)
    plain = from_pretrained(write(tmp_path, config, state), target="sm_80")
    state["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    model = from_pretrained(write(tmp_path, config | {"quantization_config": settings}, state), target="sm_80")
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["compressed fp8", "compressed block", "fp8"])
def test_fp8_with_dynamic_activations_on_a_target_without_it(form, tmp_path):
    config, state, _, weights = checkpoint(form)
    w = from_pretrained(write(tmp_path, config, state), target="sm_80").get_submodule(UP).weight.cpu()
    assert w.scheme == "w8a16_fp8" and torch.equal(w.unpack(torch.float32), weights[UP].float())


def test_symmetric_awq_and_scales_in_float32(tmp_path):
    config, state, _, weights = checkpoint("awq")
    config["quantization_config"] = CONFIGS["awq"] | {"zero_point": False}
    state = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in state.items()}
    model = from_pretrained(write(tmp_path, config, state), target="sm_80")
    assert (model.get_submodule(UP).weight.unpack().cpu() == weights[UP]).all()


STATIC = {"strategy": "tensor", "dynamic": False}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.mark.parametrize(
    ("quantisation", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({}, "quant_method is None"),
        ("gptq", "must be a JSON object"),
        (CONFIGS["gptq-1"] | {"bits": 3}, "bits is 3"),
        (CONFIGS["awq"] | {"bits": 8}, "bits is 8"),
        (CONFIGS["gptq-1"] | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (CONFIGS["gptq-1"] | {"format": "bitblas"}, "'bitblas'"),
        (CONFIGS["gptq-2"] | {"format": "gptq"}, "format is 'gptq'"),
        (CONFIGS["gptq-1"] | {"is_marlin_format": True}, "is_marlin_format"),
        (CONFIGS["gptq-1"] | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "dynamic"),
        (CONFIGS["gptq-1"] | {"group_size": None}, "group_size"),
        (CONFIGS["awq"] | {"version": "gemv"}, "version is 'gemv'"),
        (CONFIGS["awq"] | {"backend": "llm-awq"}, "llm-awq"),
        (CONFIGS["gptq-2"] | {"activation": {"mode": "w4afp8"}}, "activation is"),
        (CONFIGS["fp8"] | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (CONFIGS["fp8"] | {"weight_block_size": [64, 64]}, "weight_block_size is [64, 64]"),
        (CONFIGS["fp8"] | {"activation_scheme": "block"}, "activation_scheme is 'block'"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'nvfp4_awq'"),
        (MODELOPT | {"group_size": 32}, "group_size is 32"),
        (MODELOPT | {"pre_quant_scale": True}, "pre_quant_scale is True"),
        (
            MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "a.quant_algo",
        ),
        (CONFIGS["compressed"] | {"format": "mxfp8-quantized"}, "mxfp8"),
        (CONFIGS["compressed"] | {"format": "dense"}, "format is 'dense'"),
        (CONFIGS["compressed"] | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (CONFIGS["compressed"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed("pack-quantized", INT4 | {"num_bits": 6}), "num_bits is 6"),
        (compressed("nvfp4-pack-quantized", FP4 | {"group_size": 128}), "group_0.weights.group_size is 128"),
        (compressed("nvfp4-pack-quantized", FP4 | {"strategy": "group"}), "strategy is 'group'"),
        (compressed("nvfp4-pack-quantized", FP4 | {"symmetric": False}), "symmetric is False"),
        (compressed("nvfp4-pack-quantized", FP4 | {"actorder": "group"}), "actorder is 'group'"),
        (compressed("pack-quantized", INT4, {"num_bits": 8}), "input_activations"),
        (eight_bits("int", {"strategy": "channel"}, STATIC | {"strategy": "channel"}), "strategy is 'channel'"),
        (eight_bits("int", {"strategy": "channel"}, STATIC | {"symmetric": False}), "symmetric is False"),
        (eight_bits("int", {"strategy": "channel"}, {"strategy": "token", "symmetric": False}), "symmetric is False"),
        (eight_bits("float", {"strategy": "group"}, {"strategy": "token"}), "weights.strategy is 'group'"),
    ],
)
def test_an_unsupported_config_is_refused_by_name_before_any_weight_is_read(quantisation, named, tmp_path):
    config = {"architectures": ["LlamaForCausalLM"]}
    for where in {"quantization_config": quantisation}, {"text_config": {"quantization_config": quantisation}}:
        (tmp_path / "config.json").write_text(json.dumps(config | where))
        with pytest.raises(ValueError, match=re.escape(named)):
            from_pretrained(tmp_path, target="sm_90a")


def drop(key):
    return lambda config, state: state.pop(key)


def put(key, make):
    return lambda config, state: state.update({key: make(state)})


def configure(**changes):
    return lambda config, state: config.update(changes)


def mislabel(label, word):
    def damage(config, state):
        config["quantization_config"] = CONFIGS["gptq-2"] | {"sym": True, "checkpoint_format": label}
        state[f"{UP}.qzeros"].fill_(word)

    return damage


def leave_only_a_header(config, state):
    state[f"{UP}.weight.header"] = tl_ext.pack(state.pop(f"{UP}.weight"), target="sm_80").state_dict()["header"]


def quantise_the_embedding(config, state):
    shape = state.pop("model.embed_tokens.weight").shape
    state["model.embed_tokens.weight"] = torch.ones(shape).to(torch.float8_e4m3fn)
    state["model.embed_tokens.weight_scale_inv"] = torch.ones(1, 2)


@pytest.mark.parametrize(
    ("form", "damage", "message"),
    [
        (None, drop("model.norm.weight"), "the checkpoint lacks: model.norm.weight"),
        (None, configure(intermediate_size=256), "another shape: model.layers.0.mlp.down_proj.weight.* and 1 more"),
        (None, configure(architectures=["TheirOwnModel"]), "TheirOwnModel.*names no model"),
        (None, configure(architectures=["AutoModel"]), "names no model"),
        (None, configure(hidden_size="wide"), "cannot make a LlamaForCausalLM"),
        (None, configure(model_type="theirs", auto_map={"AutoConfig": "their.Config"}), "model type `theirs`"),
        (None, configure(model_type="vit"), "asks for a ViT model"),
        (None, leave_only_a_header, f"the checkpoint lacks: {UP}.weight"),
        ("gptq-1", mislabel("gptq", 0x88888888 - 2**32), f"{UP}: its qzeros are those of version 2"),
        ("gptq-2", mislabel("gptq_v2", 0x77777777), f"{UP}: its qzeros are those of version 1"),
        ("awq", configure(quantization_config=None), "has a qweight, which the config"),
        ("awq", configure(intermediate_size=256), "another shape"),
        ("awq", configure(quantization_config=CONFIGS["gptq-2"]), "cannot load model.layers.*scales is"),
        ("awq", put("model.layers.0.mlp.act_fn.scales", lambda _: torch.ones(1)), "another shape: .*act_fn.scales"),
        ("gptq-2", put("model.layers.0.mlp.act_fn.scales", lambda _: torch.ones(320)), "no place for: .*act_fn.scales"),
        ("awq", put(f"{UP}.weight", lambda _: torch.ones(320, 192)), f"{UP}: its tensors.*weight"),
        ("awq", put("model.layers.0.mlp.act.scales", lambda _: torch.ones(4)), "no place for: .*act.scales"),
        ("awq", put(f"{UP}.bias", lambda _: torch.ones(320)), f"no place for: {UP}.bias"),
        ("awq", drop(f"{UP}.qzeros"), f"{UP}: its tensors.*qzeros"),
        ("awq", put(f"{UP}.scales", lambda state: state[f"{UP}.scales"] / 0), f"{UP}: scales is not finite"),
        ("gptq-1", drop(f"{UP}.g_idx"), f"{UP}: it has no g_idx"),
        ("compressed zeros", drop(f"{UP}.weight_zero_point"), f"{UP}: 0 of the config's groups fit"),
        ("compressed int8", put(f"{UP}.input_scale", lambda _: torch.ones(1)), f"{UP}: none .* an input_scale"),
        ("fp8", put(f"{UP}.input_scale", lambda _: torch.ones(1)), f"{UP}: it has an input_scale .* is dynamic"),
        ("fp8", drop(f"{UP}.weight_scale_inv"), f"{UP}.weight: it is torch.float8_e4m3fn, and has no scale"),
        ("fp8", quantise_the_embedding, "model.embed_tokens: .*no linear layer's"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(form, damage, message, tmp_path):
    config, state, *_ = checkpoint(form)
    damage(config, state)
    with pytest.raises(ValueError, match=message):
        from_pretrained(write(tmp_path, config, state), target="sm_90a")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "cannot find a config.json"),
        ("config.json", b"{", "config.json .* is no JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("model-1.safetensors", None, "has no model-1.safetensors"),
        ("model-1.safetensors", b"\x10" + bytes(30), "truncated, damaged"),
        ("model.safetensors.index.json", None, "only from safetensors"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "a file beside it"),
    ],
)
def test_missing_and_damaged_files_are_named(file, content, message, tmp_path):
    path = write(tmp_path, *checkpoint(None)[:2], shards=2) / file
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, target="sm_90a")


def test_a_folder_that_does_not_exist(tmp_path):
    with pytest.raises(ValueError, match="is no folder"):
        from_pretrained(tmp_path / "absent", target="sm_90a")
