"""The tensors that a config gives a layer, for those who must know before the checkpoint is read."""

from collections.abc import Iterator, Mapping
from math import nan
from typing import Any, NamedTuple

import torch

from ...formats.blocks import BLOCK
from ...intrinsics.layout import ceil_div
from ..importers.fp4 import MX_BLOCK, NV_BLOCK
from ..importers.integers import BITS
from .compressed import ACT_ORDERS
from .dynamic import LayerSettings
from .gptq import version_of
from .section import Section

Settings = dict[str, Any]
"""A `quantization_config` that `importer_for` accepts."""
_WORD, _E4M3 = torch.int32, torch.float8_e4m3fn


class Member(NamedTuple):
    dtype: torch.dtype
    axes: Mapping[str, int]
    """In its own order, "n" and "k": how many of the weight's rows or columns one element covers. 0 is all."""
    blank: float = nan
    """What it holds until it is loaded."""

    def shape(self, n: int, k: int) -> tuple[int, ...]:
        return tuple(ceil_div({"n": n, "k": k}[axis], step) if step else 1 for axis, step in self.axes.items())

    def dim(self, axis: str) -> int:
        return list(self.axes).index(axis)


Members = dict[str, Member | None]
"""The values come first. None is a tensor that may be stored, and is not needed."""
_SCALAR = Member(torch.float32, {})


def kinds_in(settings: Settings) -> Iterator[Settings]:
    """A config for each way in which this one quantises layers."""
    config = Section(settings)
    match str(settings.get("quant_method")).lower():
        case "gptq" | "awq":
            layers = LayerSettings(config, BITS, lambda _: None)
            for each in filter(None, (layers.default, *layers.overrides.values())):
                yield settings | each | {"dynamic": None}
        case "compressed-tensors":
            for name in (groups := config["config_groups"]).values if config.has("config_groups") else ():
                if groups[name].has("weights"):
                    yield settings | {"config_groups": {name: groups[name].values}}
        case "modelopt" if str(settings.get("quant_algo")).lower() == "mixed_precision":
            sections = config["quantized_layers"]
            yield from (settings | dict(sections[name].values) for name in sections.values)
        case method if method != "modelopt" or config.has("quant_algo"):
            yield settings


def members_of(kind: Settings | None, dtype: torch.dtype) -> Members:
    """For one of `kinds_in`, or None for a plain layer. `dtype` is that of plain values, and of integers' scales."""
    if kind is None:
        return {"weight": Member(dtype, {"n": 1, "k": 1})}
    match kind["quant_method"].lower():
        case "gptq":
            return _gptq(kind, dtype)
        case "awq":
            group = max(0, kind["group_size"])
            words = {name: Member(_WORD, {"k": k, "n": 8}, 0) for name, k in (("qweight", 1), ("qzeros", group))}
            return {**words, "scales": Member(dtype, {"k": group, "n": 1})}
        case "fp8" if kind.get("weight_block_size"):
            return _8bit(_E4M3, {"n": BLOCK, "k": BLOCK}, False, "weight_scale_inv")
        case "fp8":
            return _8bit(_E4M3, {}, str(kind.get("activation_scheme")).lower() == "static")
        case "modelopt" if "nvfp4" in kind["quant_algo"].lower():
            return {**_fp4("weight", NV_BLOCK), "weight_scale_2": _SCALAR, "input_scale": None}
        case "modelopt":
            return _8bit(_E4M3, {}, True) if kind["quant_algo"].lower() == "fp8" else _8bit(_E4M3, {"n": 1}, False)
        case "mxfp4":
            return dict(zip(("blocks", "scales"), _fp4("blocks", MX_BLOCK).values(), strict=True))
    (group,) = kind["config_groups"].values()
    return _compressed(group["weights"], group.get("input_activations"), dtype)


def _gptq(kind: Settings, dtype: torch.dtype) -> Members:
    bits, group = kind["bits"], max(0, kind["group_size"])
    middle = (2 ** (bits - 1) - (version_of(Section(kind)) == 1)) * (0xFFFFFFFF // (2**bits - 1))
    return {
        "qweight": Member(_WORD, {"k": 32 // bits, "n": 1}, 0),
        "qzeros": Member(_WORD, {"k": group, "n": 32 // bits}, _signed(middle) if kind.get("sym") else 0),
        "scales": Member(dtype, {"k": group, "n": 1}),
        "g_idx": Member(_WORD, {"k": 1}, -1) if group and kind.get("desc_act") else None,
    }


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)


def _compressed(weights: Settings, inputs: Settings | None, dtype: torch.dtype) -> Members:
    bits, strategy, is_float = weights["num_bits"], weights["strategy"], weights.get("type") == "float"
    if is_float and bits == 4:
        scales: Members = {"weight_global_scale": _SCALAR, "input_global_scale": None}
        return _fp4("weight_packed", weights["group_size"]) | (scales if weights["group_size"] == NV_BLOCK else {})
    group = weights["group_size"] if strategy == "group" else 0
    axes = {"tensor": {}, "block": {"n": BLOCK, "k": BLOCK}}.get(strategy, {"n": 1, "k": max(0, group)})
    if is_float or inputs:
        return _8bit(_E4M3 if is_float else torch.int8, axes, bool(inputs and not inputs.get("dynamic")))
    found: Members = {"weight_packed": Member(_WORD, {"n": 1, "k": 32 // bits}, 0), "weight_scale": Member(dtype, axes)}
    if weights.get("symmetric") is False:
        found["weight_zero_point"] = Member(_WORD, axes | {"n": 32 // bits}, 0) if axes else Member(torch.int8, {}, 0)
    if weights.get("actorder") in ACT_ORDERS:
        found["weight_g_idx"] = Member(_WORD, {"k": 1}, -1)
    return found | {"weight_shape": None}


def _8bit(dtype: torch.dtype, axes: dict[str, int], is_static: bool, scales: str = "weight_scale") -> Members:
    found: Members = {"weight": Member(dtype, {"n": 1, "k": 1}, 0), scales: Member(torch.float32, axes)}
    return found | ({"input_scale": _SCALAR} if is_static else {})


def _fp4(codes: str, block: int) -> Members:
    axes = {"n": 1, "k": block}
    scales = Member(_E4M3, axes) if block == NV_BLOCK else Member(torch.uint8, axes, 127)
    return {codes: Member(torch.uint8, {"n": 1, "k": 2}, 0), "weight_scale": scales}
