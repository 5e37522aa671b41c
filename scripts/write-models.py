#!/usr/bin/env python3
"""Remakes tests/checkpoints/models: tiny Llamas and mixtures of experts that each package quantised. It needs no GPU.

    scripts/write-models.py [PACKAGE ...]

Beside each folder lie the package's own logits, with the KV cache not quantised. `exact` is computed in float32, and
`rounded` in the model's dtype. Those under `16.` have plain activations, and those under `8.` quantised ones.
AutoFP8 is not on PyPI: put a checkout of neuralmagic/AutoFP8 on PYTHONPATH. With under three cores, GPTQModel needs
GPTQMODEL_CPU_WORKERS=2.
"""

import copy
import importlib.metadata
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from mixtures import mixture

FOLDER = Path(__file__).parents[1] / "tests" / "checkpoints" / "models"
KEPT = "config.json", "model.safetensors", "hf_quant_config.json", "quantize_config.json"
CALIBRATION, TOKENS = torch.arange(8)[None], torch.arange(8, 24)[None]
BF16, FP16 = torch.bfloat16, torch.float16


def saved(model):
    """With a tokenizer, and opened again."""
    words = Tokenizer(models.WordLevel({str(number): number for number in range(24)}, "0"))
    model.save_pretrained(PLAIN)
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(PLAIN)
    return type(model).from_pretrained(PLAIN)


def llama(dtype=BF16, width=64):
    """The calibration's tokens have flat embeddings. So the others saturate a static scale, and no dynamic one."""
    sizes = {"hidden_size": 64, "intermediate_size": width, "num_attention_heads": 4, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=24, attention_bias=True))
    for x in model.requires_grad_(False).parameters():
        x.copy_(torch.randn_like(x) / 8 * (0.5 + torch.rand(len(x), 1)) if x.dim() > 1 else x + torch.randn_like(x) / 8)
    model.model.embed_tokens.weight[CALIBRATION] = model.model.embed_tokens.weight[CALIBRATION].sign() / 8
    return saved(model.to(dtype))


def decisive(family, dtype=BF16):
    """A mixture whose routing no rounding changes, on any machine: it is the same with noise in the embeddings."""

    def routing(model, noise):
        found, x = [], model.model.embed_tokens(TOKENS)
        with model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, inputs: found.append(inputs[1])):
            model(inputs_embeds=x * (1 + noise * torch.randn_like(x)), use_cache=False)
        return found[0].sort().values

    for seed in range(1000):
        torch.manual_seed(seed)
        model = mixture(family, dtype)
        if all(torch.equal(routing(model, 0), routing(model, 1 / 32)) for _ in range(32)):
            return saved(model)
    sys.exit(f"no seed gives a {family} whose routing is decisive")


@torch.no_grad()
def logits(bits, model_in, dtype=BF16):
    kinds = {"exact": torch.float32, "rounded": dtype}
    return {f"{bits}.{name}": model_in(kind)(TOKENS, use_cache=False).logits for name, kind in kinds.items()}


def with_weights(weights):
    """For a package that dequantises its layers, and runs them only on a GPU."""

    def model_in(dtype):
        state = load_file(Path(PLAIN, "model.safetensors")) | {f"{name}.weight": x for name, x in weights.items()}
        plain = AutoModelForCausalLM.from_pretrained(PLAIN)
        return type(plain).from_pretrained(None, config=plain.config, state_dict=state, dtype=dtype)

    return model_in


def llmcompressor():
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    def write(name, groups, *, cache=None, width=64, has_8_bits=False):
        groups = {
            f"group_{number}": preset_name_to_scheme(group, [target])
            if isinstance(group, str)
            else {"targets": [target], **group}
            for number, (target, group) in enumerate(groups.items())
        }
        recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head"], kv_cache_scheme=cache)
        data = torch.utils.data.DataLoader([{"input_ids": CALIBRATION[0]}])
        model = oneshot(model=llama(width=width), recipe=recipe, dataset=data, pipeline="basic")
        model.save_pretrained(FOLDER / name, save_compressed=True)

        def opened(dtype, quantises):
            model = LlamaForCausalLM.from_pretrained(FOLDER / name, dtype=dtype)
            model.hf_quantizer.compressor.decompress_model(model)
            for module in model.modules():
                module.quantization_enabled = quantises and isinstance(module, torch.nn.Linear)
                if isinstance(module, torch.nn.Linear):  # fp4 comes out in bfloat16.
                    module.weight.data = module.weight.data.to(dtype)
            return model

        quantised = logits(8, lambda dtype: opened(dtype, True)) if has_8_bits else {}
        return name, logits(16, lambda dtype: opened(dtype, False)) | quantised

    fp8, int8 = ({"num_bits": 8, "type": kind, "strategy": "tensor"} for kind in ("float", "int"))
    yield write("compressed-nvfp4", {"Linear": "NVFP4"}, cache=fp8)
    yield write("compressed-mxfp4", {"Linear": "MXFP4"})
    yield write("compressed-fp8", {"Linear": "FP8"}, cache=fp8, has_8_bits=True)
    static = {"weights": int8 | {"strategy": "channel"}, "input_activations": int8}
    yield write("compressed-int8", {"Linear": static}, has_8_bits=True)
    weights = {
        "k": int8 | {"num_bits": 4, "strategy": "group", "group_size": 32},
        "v": int8 | {"strategy": "channel"},
        "q": int8 | {"strategy": "group", "group_size": 32},
        "gate": fp8,
        "up": fp8 | {"strategy": "channel"},
        "down": fp8 | {"strategy": "block", "block_structure": [128, 128]},
    }
    groups = {rf"re:.*\.{name}_proj": {"weights": each} for name, each in weights.items()}
    yield write("compressed-mixed", {r"re:.*\.o_proj": "NVFP4A16"} | groups, width=144)
    yield from llmcompressor_mixtures()


def llmcompressor_mixtures():
    """It gives each expert linear layers of its own, and its logits come from those."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe, repack_moe
    from llmcompressor.modifiers.quantization import QuantizationModifier

    def write(name, family, preset, *, is_fused=False, **changes):
        decisive(family)
        with load_quantizable_moe():
            model = AutoModelForCausalLM.from_pretrained(PLAIN)
        group = preset_name_to_scheme(preset, [r"re:.*\.experts\.\d+\..*_proj"])
        group.weights = group.weights.model_copy(update=changes)
        data = torch.utils.data.DataLoader([{"input_ids": CALIBRATION[0]}])
        recipe = QuantizationModifier(config_groups={"group_0": group})
        oneshot(model=model, recipe=recipe, dataset=data, pipeline="basic")
        (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
        (repack_moe(copy.deepcopy(model)) if is_fused else model).save_pretrained(FOLDER / name)
        compressor.decompress_model(model)
        for module in model.modules():
            module.quantization_enabled = False
        return name, logits(16, lambda dtype: copy.deepcopy(model).to(dtype) if dtype != BF16 else model)

    yield write("compressed-qwen3-moe", "qwen3_moe", "W4A16", group_size=32)
    yield write("compressed-fused", "qwen3_moe", "W4A16_ASYM", is_fused=True, group_size=32)
    yield write("compressed-deepseek-v3", "deepseek_v3", "FP8_BLOCK")
    yield write("compressed-gpt-oss", "gpt_oss", "NVFP4A16")


def nvidia_modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def dequantised(state, layer):
        weight, scale = state[f"{layer}.weight"], state[f"{layer}.weight_scale"]
        if weight.dtype != torch.uint8:
            return FP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scale.view(-1, 1))
        whole = NVFP4QTensor((len(weight), 2 * weight.shape[1]), torch.float32, weight)
        return whole.dequantize(scale=scale, double_scale=state[f"{layer}.weight_scale_2"], block_sizes={-1: 16})

    def write(name, rules, *, has_8_bits=False, plain=llama):
        model = mtq.quantize(plain(), {"quant_cfg": rules, "algorithm": "max"}, lambda model: model(CALIBRATION))

        def simulated(dtype):
            mtq.disable_quantizer(twin := copy.deepcopy(model).to(dtype), "*_bmm_quantizer")
            return twin

        quantised = logits(8, simulated) if has_8_bits else {}
        export_hf_checkpoint(model, export_dir=FOLDER / name)
        state = load_file(FOLDER / name / "model.safetensors")
        layers = [key.removesuffix(".weight_scale") for key in state if key.endswith(".weight_scale")]
        return name, logits(16, with_weights({layer: dequantised(state, layer) for layer in layers})) | quantised

    def within(part, config):
        rules = (rule for rule in config["quant_cfg"] if "cfg" in rule)
        return [rule | {"quantizer_name": f"*{part}{rule['quantizer_name']}"} for rule in rules]

    yield write("modelopt-nvfp4", mtq.NVFP4_DEFAULT_CFG["quant_cfg"] + mtq.FP8_AFFINE_KV_CFG["quant_cfg"])
    yield write("modelopt-fp8", mtq.FP8_DEFAULT_CFG["quant_cfg"] + mtq.FP8_KV_CFG["quant_cfg"], has_8_bits=True)
    parts = {"attn": mtq.FP8_DEFAULT_CFG, "mlp": mtq.W4A16_NVFP4_CFG, "down": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG}
    rules = [rule for part, config in parts.items() for rule in within(part, config)]
    yield write("modelopt-mixed", [{"quantizer_name": "*", "enable": False}, *rules])
    rules = [{"quantizer_name": "*", "enable": False}, *within("experts", mtq.NVFP4_DEFAULT_CFG)]
    yield write("modelopt-qwen3-moe", rules, plain=lambda: decisive("qwen3_moe"))


def auto_fp8():
    from auto_fp8 import AutoFP8ForCausalLM, BaseQuantizeConfig
    from auto_fp8.quantize import FP8StaticLinear, fp8_gemm

    writer = AutoFP8ForCausalLM(llama(), BaseQuantizeConfig(kv_cache_quant_targets=("k_proj", "v_proj")))
    writer.quantize(CALIBRATION)
    writer.save_quantized(FOLDER / "autofp8")

    def model_in(dtype):
        model = copy.deepcopy(writer.model)
        for name, x in model.named_parameters():
            x.data = x.data.to(dtype) if x.dtype == BF16 and "scale" not in name else x.data
        return model

    def plain(layer, x):
        return fp8_gemm(x, 1, layer.weight, layer.weight_scale, layer.bias, x.dtype)

    quantised = logits(8, model_in)
    with mock.patch.object(FP8StaticLinear, "forward", plain):
        yield "autofp8", logits(16, model_in) | quantised


def transformers():
    """It calibrates nothing, and quantises activations only on a GPU."""
    from transformers import FineGrainedFP8Config
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    llama()
    config, folder = FineGrainedFP8Config("static", weight_block_size=None), FOLDER / "transformers-fp8"
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model = LlamaForCausalLM.from_pretrained(PLAIN, quantization_config=config)
    for name, x in model.named_parameters():
        if name.endswith("activation_scale"):
            x.data = torch.rand(()) / 64 + 1 / 64
    model.save_pretrained(folder)
    yield folder.name, logits(16, lambda dtype: LlamaForCausalLM.from_pretrained(folder, dtype=dtype))


def gptqmodel():
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    llama(FP16)
    options = {"group_size": 32, "sym": False, "desc_act": True, "device": "cpu", "offload_to_disk": False}
    config = QuantizeConfig(bits=8, dynamic={r".*\.gate_proj": {"bits": 4}}, **options)
    model = GPTQModel.load(PLAIN, config, dtype=FP16)
    samples = torch.randint(24, (16, 1, 32))
    model.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in samples], backend=BACKEND.TORCH)
    model.save(str(FOLDER / "gptq-8"))
    layers = GPTQModel.load(str(FOLDER / "gptq-8"), backend=BACKEND.TORCH, device="cpu", dtype=FP16).model
    weights = {name: each.dequantize_weight().T for name, each in layers.named_modules() if hasattr(each, "qweight")}
    yield "gptq-8", logits(16, with_weights(weights), FP16)
    yield from gptqmodel_mixtures()


def gptqmodel_mixtures():
    """Its logits come from its own model, with each layer dequantised."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    def write(name, family, backend, **options):
        decisive(family, FP16)
        options |= {"group_size": 32, "sym": False, "device": "cpu", "offload_to_disk": False}
        model = GPTQModel.load(PLAIN, QuantizeConfig(bits=4, dynamic={"-:.*attn": {}}, **options), dtype=FP16)
        samples = torch.randint(24, (16, 1, 32))
        model.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in samples], backend=backend)
        model.save(str(FOLDER / name))

        def model_in(dtype):
            model = GPTQModel.load(str(FOLDER / name), backend=backend, device="cpu", dtype=FP16).model
            for path, layer in list(model.named_modules()):
                if hasattr(layer, "qweight"):
                    plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
                    plain.weight.data = layer(torch.eye(layer.in_features, dtype=FP16)).T
                    model.set_submodule(path, plain)
            return model.to(dtype)

        return name, logits(16, model_in, FP16)

    yield write("gptq-mixtral", "mixtral", BACKEND.TORCH, desc_act=True)
    yield write("awq-qwen3-moe", "qwen3_moe", BACKEND.TORCH_AWQ, method="awq", format="gemm")


WRITERS = {
    writer.__name__.replace("_", "-"): writer
    for writer in (llmcompressor, nvidia_modelopt, auto_fp8, transformers, gptqmodel)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(WRITERS):
        sys.exit(f"cannot write with {', '.join(sorted(unknown))}; choose among {', '.join(WRITERS)}")
    for package in sys.argv[1:] or WRITERS:
        torch.manual_seed(0)
        maker = package if package == "auto-fp8" else f"{package} {importlib.metadata.version(package)}"
        with TemporaryDirectory() as PLAIN:
            for name, results in WRITERS[package]():
                save_file({"tokens": TOKENS, **results}, FOLDER / f"{name}.safetensors", {"maker": maker})
                for path in (FOLDER / name).iterdir():
                    if path.name not in KEPT:
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
                print(f"{name}: {maker}")
