"""Asks vLLM's config how one layer is quantised, since that knows the layer's name in the checkpoint."""

from copy import deepcopy
from typing import Any

from pydantic import BaseModel
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.utils.gptq_utils import match_dynamic_override
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from ...weights.configs.compressed import ACT_ORDERS
from ...weights.configs.members import Settings

_PLAIN = UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod


def is_quantised(method: object) -> bool:
    return method is not None and not isinstance(method, _PLAIN)


def kind_of(config: Any, settings: Settings | None, layer: Any, prefix: str) -> Settings:
    """The checkpoint's settings, narrowed to a layer that they quantise."""
    settings, is_experts = settings or {}, isinstance(layer, RoutedExperts)
    match name := config.get_name():
        case "auto_gptq":
            kind = settings | (match_dynamic_override(settings.get("dynamic") or {}, prefix) or {}) | {"dynamic": None}
            return kind | {"desc_act": has_act_order(settings)}  # g_idx is then loaded for every layer.
        case "auto_awq":
            return settings | {"dynamic": None}
        case "fp8":
            return settings | {"expert_dtype": config.store_dtype if is_experts else None}
        case "gpt_oss_mxfp4":
            return {"quant_method": "mxfp4"}
        case "modelopt" | "modelopt_fp4":
            return settings
        case "modelopt_mixed":
            return settings | {"quant_algo": config._resolve_quant_algo(prefix)}  # noqa: SLF001
        case "compressed-tensors":
            names = [f"{prefix}{each}.{layer.ckpt_down_proj_name}" for each in (".0", "")] if is_experts else [prefix]
            for scheme in filter(None, (config.get_scheme_dict(layer, name) for name in names)):
                return settings | {"config_groups": {"group": _group_of(scheme, settings)}}
    raise ValueError(f"tl-ext does not read these {name} weights")


def _group_of(scheme: Settings, settings: Settings) -> Settings:
    """As compressed-tensors writes it, with the act-order that vLLM was not told of."""
    group = {key: each.model_dump(mode="json") if isinstance(each, BaseModel) else each for key, each in scheme.items()}
    for section in filter(_is_act_order, _sections(settings)):
        if all(section.get(key) == group["weights"][key] for key in ("num_bits", "group_size")):
            group["weights"]["actorder"] = "group"
    return group


def has_act_order(settings: Settings) -> bool:
    return any(map(_is_act_order, _sections(settings)))


def as_vllm_takes(settings: Settings) -> Settings:
    """A copy without act-order and GPTQ's zero points, which it refuses. It still tells which layers are plain."""
    copy = deepcopy(settings)
    for section in _sections(copy):
        if _is_act_order(section):
            section |= {"desc_act": False} if "desc_act" in section else {"actorder": None}
        if section.get("sym") is False:
            section["sym"] = True
    return copy


def _is_act_order(section: Settings) -> bool:
    return bool(section.get("desc_act") or section.get("actorder") in ACT_ORDERS) and section.get("group_size") != -1


def _sections(settings: Settings) -> list[Settings]:
    """Those that may say so."""
    if str(settings.get("quant_method")).lower() == "gptq":
        return [settings, *filter(None, (settings.get("dynamic") or {}).values())]
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
