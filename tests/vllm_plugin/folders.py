"""Tiny checkpoints of each kind, with the float64 values of their weights."""

from typing import NamedTuple

import torch
from checkpoints import saved_as
from models import BF16, CONFIGS, E4M3, FP16, GPTQ, INT4, compressed, eight_bits, quantised_layer, write
from schemes import int4_parts, spread, varied
from transformers import AutoConfig, AutoModelForCausalLM

from tl_ext.formats.rounding import to_8bit

E, H, INNER = 4, 256, 384
"""Half of an expert ends inside a group, and inside a block."""
_HEADS = {"hidden_size": H, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 64}
_ROUTING = {"num_experts_per_tok": 2, "num_hidden_layers": 2}
SIZES = {
    "llama": {"intermediate_size": 512, "num_hidden_layers": 2, "attention_bias": True},
    "qwen3_moe": _ROUTING
    | {"intermediate_size": 512, "moe_intermediate_size": INNER, "num_experts": E, "mlp_only_layers": [0]},
    "gpt_oss": _ROUTING | {"intermediate_size": 160, "num_local_experts": E},
}
_FP4 = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False}
_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head", "*mlp.gate"]}
KINDS = CONFIGS | {
    "plain": None,
    "gptq symmetric": GPTQ | {"sym": True, "desc_act": False},
    "gptq rows": GPTQ | {"bits": 8, "group_size": -1, "desc_act": False},
    "compressed act-order": compressed("pack-quantized", INT4 | {"actorder": "group"}),
    "compressed static": eight_bits("float", {"strategy": "channel"}, {"strategy": "tensor", "dynamic": False}),
    "compressed nvfp4": compressed("nvfp4-pack-quantized", _FP4 | {"strategy": "tensor_group", "group_size": 16}),
    "compressed mxfp4": compressed("mxfp4-pack-quantized", _FP4 | {"strategy": "group", "group_size": 32}),
    "fp8 static": {"quant_method": "fp8", "activation_scheme": "static"},
    "modelopt fp8": _MODELOPT | {"quant_algo": "FP8"},
    "modelopt nvfp4": _MODELOPT | {"quant_algo": "NVFP4", "group_size": 16},
    "mxfp4": {"quant_method": "mxfp4"},
}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


class Folder(NamedTuple):
    path: str
    model: torch.nn.Module
    """transformers' own, with the values rounded to its dtype."""
    values: dict[str, torch.Tensor]
    """By each layer's name. Those of experts are [E, N, K], with the gate's rows first."""
    input_scales: dict[str, torch.Tensor]


def _fp4(n, k, block):
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    values = torch.cat([_E2M1, -_E2M1])[codes.long()]
    if block == 32:
        scales = torch.randint(119, 123, (n, k // 32), dtype=torch.uint8)
        factors = (scales.double() - 127).exp2()
    else:
        factors = (scales := (2 ** (3 * torch.rand(n, k // 16))).to(E4M3)).double()
    return codes[:, ::2] | codes[:, 1::2] << 4, scales, values * spread(factors, 1, block)


def _layer(kind, n, k, dtype, order):
    """Its tensors and its values. The columns of act-order are in this `order`."""
    if kind in CONFIGS:
        tensors, values = quantised_layer(kind, n, k, dtype, order if kind == "gptq-1" else None)
        return tensors, values
    if kind == "plain":
        return {"weight": (weight := (varied(n, k) / 8).to(dtype))}, weight.double()
    if "fp4" in kind:
        codes, scales, values = _fp4(n, k, 32 if "mx" in kind else 16)
        unit, one = 2.0 ** -torch.randint(8, 11, ()), torch.ones(1)
        if kind == "modelopt nvfp4":
            return {
                "weight": codes,
                "weight_scale": scales,
                "weight_scale_2": unit,
                "input_scale": one[0],
            }, values * unit
        more = {"weight_global_scale": one / unit} if "nv" in kind else {}
        return {"weight_packed": codes, "weight_scale": scales} | more, values * (unit if more else 1)
    if "static" in kind or "fp8" in kind:
        values, scales = to_8bit(varied(n, k) / 8, block := (1 if "compressed" in kind else n, k), E4M3)
        static = (1 + order[0].float() / k) / 64
        tensors = {
            "weight": values,
            "weight_scale": scales.squeeze() if block[0] > 1 else scales,
            "input_scale": static,
        }
        return tensors, values.double() * spread(scales, *block)
    bits, size = (8, k) if kind == "gptq rows" else (4, 128)
    codes, scales, zeros = int4_parts(n, k, size, dtype)
    groups, scales = (order if "act-order" in kind else torch.arange(k)) // size, scales / 8
    if bits == 8:
        codes, zeros, scales = torch.randint_like(codes, 256), zeros + 120, scales / 16
    zeros = zeros if bits == 8 else None
    tensors = saved_as("gptq-1" if "gptq" in kind else "compressed", codes, scales, zeros, groups, bits)
    return tensors, ((codes.double() - (8 if zeros is None else zeros[:, groups])) * scales[:, groups]).to(
        dtype
    ).double()


def _model(family, dtype):
    config = AutoConfig.for_model(family, **_HEADS | SIZES[family], bos_token_id=None, eos_token_id=None)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    for name, x in model.eval().requires_grad_(False).named_parameters():
        x.copy_(torch.randn_like(x) / 8 + ("norm" in name)).mul_(8 if "embed" in name else 1)
    config.architectures, config.dtype = [type(model).__name__], dtype
    return model


def written(path, kind, family="qwen3_moe", seed=0):
    """Only routers, the embedding and the head stay plain. So does gpt-oss's attention."""
    torch.manual_seed(seed)
    model = _model(family, dtype := FP16 if kind.startswith(("gptq", "awq")) else BF16)
    state, values, input_scales = dict(model.state_dict()), {}, {}

    def quantised(name, n, k, order, form=kind):
        tensors, found = _layer(form, n, k, dtype, order)
        state.update({f"{name}.{member}": x.clone() for member, x in tensors.items()})
        if "input_scale" in tensors and "fp4" not in kind:
            input_scales[name] = tensors["input_scale"]
        return found

    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            del state[f"{name}.weight"]
            order = torch.randperm(module.in_features, generator=torch.Generator().manual_seed(len(name[:18])))
            values[name] = quantised(name, *module.weight.shape, order, "plain" if family == "gpt_oss" else kind)
            module.weight.copy_(values[name])
        elif name.endswith("experts") and family == "gpt_oss":
            values |= _gpt_oss_experts(name, module, state, kind)
        elif name.endswith("experts"):
            del state[f"{name}.gate_up_proj"], state[f"{name}.down_proj"]
            orders = [[torch.randperm(k) for _ in range(E)] for k in (H, INNER)]
            gate, up, down = (
                torch.stack([quantised(f"{name}.{e}.{part}_proj", n, k, orders[k != H][e]) for e in range(E)])
                for part, n, k in (("gate", INNER, H), ("up", INNER, H), ("down", H, INNER))
            )
            values[f"{name}.gate_up_proj"], values[f"{name}.down_proj"] = torch.cat([gate, up], 1), down
            module.gate_up_proj.copy_(values[f"{name}.gate_up_proj"]), module.down_proj.copy_(down)
    config = model.config.to_dict() | {"dtype": str(dtype)[6:]}
    if settings := KINDS[kind]:
        routers = [f"model.layers.{number}.mlp.gate" for number in range(2)]
        plain = {"compressed-tensors": "ignore", "fp8": "ignored_layers"}.get(settings["quant_method"])
        config["quantization_config"] = settings | ({plain: ["lm_head", *routers]} if plain else {})
        if family == "qwen3_moe" and kind.startswith("gptq"):  # vLLM finds its dense MLP's parts too late without this.
            config["quantization_config"]["modules_in_block_to_quantize"] = ["_proj"]
    return Folder(str(write(path, config, state)), model, values, input_scales)


def _gpt_oss_experts(name, module, state, kind):
    """It holds [E, K, N], with the gate's and up's rows in turns."""
    values = {}
    for part in "gate_up_proj", "down_proj":
        count, k, n = (weight := getattr(module, part)).shape
        if kind == "mxfp4":
            codes, scales, found = _fp4(count * n, k, 32)
            del state[f"{name}.{part}"]
            state[f"{name}.{part}_blocks"] = codes.view(count, n, -1, 16)
            state[f"{name}.{part}_scales"] = scales.view(count, n, -1)
            weight.copy_(found.view(count, n, k).mT)
        found = weight.mT.double()
        values[f"{name}.{part}"] = torch.cat([found[:, ::2], found[:, 1::2]], 1) if part == "gate_up_proj" else found
    return values
