"""A small Llama, and folders of it in each quantised format."""

import copy
import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
from checkpoints import saved_as
from safetensors.torch import save_file
from schemes import by_the_rule, int4_parts, spread, varied
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from tl_ext.formats.rounding import to_8bit
from tl_ext.nn import convert

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
SIZES = {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 6, "num_key_value_heads": 2}
TOKENS = [[3, 17, 90, 41, 8]]
HEADS = {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
UP = "model.layers.1.mlp.up_proj"
EXPERTS = "model.layers.0.mlp.experts"


def llama(dtype=BF16, **changes):
    config = LlamaConfig(**SIZES | {"num_hidden_layers": 2, "vocab_size": 96, "attention_bias": True} | changes)
    model = LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # Biases and norms would else all be alike.
            parameter.add_(torch.randn_like(parameter) / 8)
        elif "embed" in name:
            parameter.normal_()
    buffers = dict(model.named_buffers())  # The rotary frequencies stay in fp32.
    model.to(dtype)
    for name, buffer in model.named_buffers():
        buffer.data = buffers[name].float()
    return model


def tiny(family, **sizes):
    config = AutoConfig.for_model(family, **{"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 96} | sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def assert_same_state(got, wanted):
    torch.testing.assert_close(got.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "output_activations": None}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}} | {
        "ignore": ["lm_head"],
        "quantization_status": "compressed",
        "kv_cache_scheme": None,
        "sparsity_config": {},
    }


def eight_bits(kind, weights, inputs):
    common = {"num_bits": 8, "type": kind, "symmetric": True}
    return compressed(f"{kind}-quantized", common | {"dynamic": False} | weights, common | {"dynamic": True} | inputs)


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True, "dynamic": False}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
TOKEN = {"strategy": "token"}
CONFIGS = {
    "gptq-1": GPTQ | {"desc_act": True},
    "gptq-2": GPTQ | {"checkpoint_format": "gptq_v2", "desc_act": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True},
    "compressed": compressed("pack-quantized", INT4),
    "compressed zeros": compressed("pack-quantized", INT4 | {"group_size": 32, "symmetric": False}),
    "compressed int8": eight_bits("int", {"strategy": "channel"}, TOKEN),
    "compressed fp8": eight_bits("float", {"strategy": "tensor"}, TOKEN),
    "compressed block": eight_bits(
        "float", {"strategy": "block", "block_structure": [128, 128]}, {"strategy": "group", "group_size": 128}
    ),
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]},
}
SCHEMES = {"compressed int8": "w8a8_int8", "compressed fp8": "w8a8_fp8"}
SCHEMES |= dict.fromkeys(["compressed block", "fp8"], "w8a8_fp8_block")


def quantised_layer(form, n, k, dtype, order=None):
    """Its tensors, and their weight in float64. Act-order's columns are in a random `order` unless one is given."""
    if form in SCHEMES:
        block = {"compressed int8": (1, k), "compressed fp8": (n, k)}.get(form, (128, 128))
        values, scales = to_8bit(varied(n, k) / 8, block, torch.int8 if "int8" in form else E4M3)
        name = "weight_scale_inv" if form == "fp8" else "weight_scale"
        saved = scales.flatten() if form == "compressed fp8" else scales.contiguous()
        return {"weight": values, name: saved}, values.double() * spread(scales, *block)[:n, :k]
    size = {"awq": 64, "compressed zeros": 32}.get(form, 128)
    codes, scales, zeros = int4_parts(n, k, size, dtype)
    order = (torch.randperm if form == "gptq-1" else torch.arange)(k) if order is None else order
    groups, scales = order // size, scales / 8
    zeros = None if form == "compressed" else zeros
    tensors = saved_as(form.split()[0], codes, scales, zeros, groups if "gptq" in form else None)
    weight = (codes.double() - (8 if zeros is None else zeros[:, groups])) * scales[:, groups]
    return tensors, weight.to(dtype).double()


def write(folder, config, state, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    names = [f"model-{number}.safetensors" for number in range(shards)] if shards > 1 else ["model.safetensors"]
    files = {key: names[number % shards] for number, key in enumerate(state)}  # A layer's tensors lie apart.
    for name in names:
        save_file({key: state[key].contiguous() for key in state if files[key] == name}, folder / name)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def checkpoint(form):
    """A config, a state, the plain model that they came from, and its quantised layers' weights."""
    dtype = FP16 if form in ("gptq-1", "gptq-2", "awq") else BF16
    model = llama(dtype)
    state, weights = dict(model.state_dict()), {}
    for name, module in model.model.named_modules(prefix="model"):
        if form and isinstance(module, torch.nn.Linear):
            tensors, weights[name] = quantised_layer(form, *state.pop(f"{name}.weight").shape, dtype)
            if form == "gptq-1" and module.bias is None:
                tensors["bias"] = torch.zeros(module.out_features, dtype=dtype)
            state |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
    config = model.config.to_dict() | {"architectures": ["LlamaForCausalLM"], "dtype": str(dtype)[6:]}
    return config | ({"quantization_config": CONFIGS[form]} if form else {}), state, model, weights


def activation_for(x, scheme):
    """In float64, as a layer of this scheme multiplies it."""
    x = x.flatten(0, -2)
    if scheme in (None, "w4a16"):
        return x.double(), None
    values, scales = by_the_rule(x, SimpleNamespace(scheme=scheme, input_scale=None))
    return values.double() * spread(scales, 1, 128 if "block" in scheme else x.shape[1])[:, : x.shape[1]], values.dtype


def as_twin(model, weights, scheme):
    """Each of these layers multiplies in float64, and rounds once."""

    def forward(layer, weight):
        def run(x):
            y = activation_for(x, scheme)[0] @ weight.T + (0 if layer.bias is None else layer.bias)
            return y.to(x.dtype).unflatten(0, x.shape[:-1])

        return run

    for name, weight in weights.items():
        model.get_submodule(name).forward = forward(model.get_submodule(name), weight)
    return model


def assert_as_close(got, rounded, exact):
    """Roundings compound through a model, so the measure is how far the same roundings take its twin."""
    assert got.shape == exact.shape
    bound = 1.5 * (rounded.double() - exact).norm()
    assert bound < exact.norm() / 16, "the twin is too far off to judge by"
    assert (got.double() - exact).norm() <= bound


def only_experts(name, _):
    return name.endswith("experts")


def unpacked_twin(plain, ours):
    """Its experts get the values of ours, and round their inputs as that scheme does."""
    experts, scheme = plain.get_submodule(EXPERTS), ours.down.scheme
    gate_up, down = (weight.unpack(torch.float32).double() for weight in (ours.gate_up, ours.down))
    if not experts.is_concatenated:
        gate_up = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)

    def product(x, weights, bias):
        """[T, k, K] by each pair's [N, K]."""
        a = activation_for(x, scheme if "a8" in scheme else None)[0].view(x.shape)
        return ((weights @ a[..., None])[..., 0] + bias).to(x.dtype)

    def forward(x, ids, shares):
        biases = (experts.gate_up_proj_bias[ids], experts.down_proj_bias[ids]) if experts.has_bias else (0, 0)
        inner = experts._apply_gate(product(x[:, None].expand(*ids.shape, -1), gate_up[ids], biases[0]))
        return (product(inner, down[ids], biases[1]) * shares[..., None]).sum(1).to(x.dtype)

    experts.forward = forward
    return plain


@torch.no_grad()
def assert_its_logits(model, twin):
    """Only its experts are ours. The exact twin's get the same inputs, as a rounding may change a route or a code."""
    tokens, given = torch.arange(8, 24, device=model.device)[None], []
    hook = twin.get_submodule(EXPERTS).register_forward_pre_hook(lambda _, inputs: given.extend(inputs))
    rounded = twin(tokens, use_cache=False).logits
    hook.remove()
    exact = copy.deepcopy(twin).double()
    exact.get_submodule(EXPERTS).register_forward_pre_hook(lambda *_: (given[0].double(), *given[1:]))
    assert_as_close(model(tokens, use_cache=False).logits, rounded, exact(tokens, use_cache=False).logits)


def peak_of_loading(folder):
    """The bytes by which loading its "large" model as int4 raises a process's peak, after its "small" one."""
    script = """if True:
        import pathlib, re, sys, tl_ext, torch
        torch.set_num_threads(1)
        for folder in sys.argv[1:]:
            pathlib.Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
            model = tl_ext.nn.from_pretrained(folder, "w4a16", target="sm_90a", device="cpu")
            print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
    """
    command = sys.executable, "-c", script, *(folder / name for name in ("small", "small", "large"))
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # Or glibc keeps some freed tensors, by chance.
    *_, before, after = map(int, subprocess.check_output(command, env=environment).split())
    return 1024 * (after - before)


def released_llama():
    """The same in every release of torch. Its MLP is int4, its attention packed, and its output layer tied."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = llama(**sizes, num_hidden_layers=1, vocab_size=16, tie_word_embeddings=True)
    for number, x in enumerate(model.parameters()):
        x.copy_(((torch.arange(x.numel()) * 37 + number) % 251 - 125).view_as(x) / 256)

    def scales_of_that_release(groups, low, high, dtype):
        exact = torch.maximum(high, -low) / 7.5
        return (exact.to(dtype).view(torch.int16) + (exact.to(dtype) < exact)).view(dtype)

    with patch("tl_ext.formats.recipes._int4_scales", scales_of_that_release):
        convert(model, "w4a16", filter=lambda name, _: "mlp" in name, target="sm_90a")
    return convert(model, target="sm_90a")
