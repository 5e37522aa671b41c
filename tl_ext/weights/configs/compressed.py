"""The `quant_method` "compressed-tensors"."""

from dataclasses import dataclass, field

import torch

from ...formats.blocks import BLOCK
from .. import checkpoint as check
from ..importers.fp4 import MX_BLOCK, NV_BLOCK, mxfp4_layer, nvfp4_layer
from ..importers.integers import BITS, compressed_bits_and_shape, from_compressed_tensors
from ..importers.scaled import E4M3, from_8bit, require_values, scales_by_shape
from ..packed import PackedWeight
from .section import Importers, Section

Tensor = torch.Tensor
_PACKED, _UNPACKED = "pack-quantized", ("int-quantized", "float-quantized", "naive-quantized")
ACT_ORDERS = True, "group", "dynamic"
"""The values of `actorder` with which a layer has a g_idx."""
_FP4 = {NV_BLOCK: ("tensor_group", "nvfp4-pack-quantized"), MX_BLOCK: ("group", "mxfp4-pack-quantized")}
"""Each group size's strategy and format."""


def importers(config: Section) -> Importers:
    """A layer's tensors say which group of the config it is in, so the groups' patterns are never run."""
    formats = _PACKED, *_UNPACKED, *(format for _, format in _FP4.values())
    sections = Section(config.values.get("config_groups") or {}, f"{config.path}.config_groups")
    # The others quantise only attention or the KV cache.
    with_weights = [group for group in map(sections.__getitem__, sections.values) if group.has("weights")]
    config.one_of("format", *formats, "mixed-precision", *["dense"] * (not with_weights))
    config.one_of("quantization_status", "compressed", "frozen", default="compressed")
    config.without("transform_config", "moe_sparsity_config")
    if config.has("sparsity_config"):
        config["sparsity_config"].one_of("format", "dense")
    groups = _Groups()
    for group in with_weights:
        groups.add(group)
    return {"weight_packed": groups.import_packed, "weight_scale": groups.import_unpacked}


@dataclass
class _Groups:
    integers: set[tuple[int, int, bool, bool]] = field(default_factory=set)
    """The bits and group size of each packed one, and whether it has zero points and a g_idx."""
    fp4: set[int] = field(default_factory=set)
    """Their group sizes."""
    unpacked: set[tuple[str, str]] = field(default_factory=set)
    """The type of each 8-bit one, and whether its activations are "plain", "static" or "dynamic"."""

    def add(self, group: Section) -> None:
        weights = group["weights"]
        group.without("output_activations")
        weights.without("sub_block_structure", "scale_block_structure")
        bits, kind = weights.one_of("num_bits", *BITS), weights.one_of("type", "int", "float", default="int")
        if kind == "int" and (bits == 4 or not group.has("input_activations")):
            self.integers.add((bits, *_integers(group, weights)))
        elif bits == 4:
            self.fp4.add(_fp4(group, weights))
        else:
            self.unpacked.add((kind, _activations(group, weights, kind)))

    def import_packed(
        self,
        layer: str,
        target: str | None,
        /,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_shape: Tensor | None = None,
        weight_zero_point: Tensor | None = None,
        weight_g_idx: Tensor | None = None,
        weight_global_scale: Tensor | None = None,
        input_global_scale: Tensor | None = None,
    ) -> PackedWeight:
        if weight_packed.dtype == torch.uint8:
            _require_no_zero_points(weight_zero_point=weight_zero_point)
            _require_none("fp4", weight_g_idx=weight_g_idx)
            return self._import_fp4(weight_packed, weight_scale, weight_global_scale, target)
        _require_none("integer", weight_global_scale=weight_global_scale, input_global_scale=input_global_scale)
        if weight_shape is None:
            raise ValueError(f"its weight_packed is {weight_packed.dtype}, and it has no weight_shape")
        bits, _, k = compressed_bits_and_shape(weight_packed, weight_shape)
        count = weight_scale.shape[-1] if weight_scale.dim() else 1
        sizes = {
            size if count > 1 else -1
            for width, size, has_zeros, has_index in self.integers
            if (bits, count) == (width, check.group_count(k, size))
            and (weight_zero_point is not None or not has_zeros)
            and (weight_g_idx is not None or not has_index)
        }
        if len(sizes) != 1:
            raise ValueError(
                f"{len(sizes)} of the config's groups fit its {bits} bits, {count} scales a row, zero points and g_idx"
            )
        tensors = weight_packed, weight_scale, weight_shape, weight_zero_point, weight_g_idx
        return from_compressed_tensors(*tensors, group_size=sizes.pop(), target=target)

    def _import_fp4(self, codes: Tensor, scales: Tensor, divisor: Tensor | None, target: str | None) -> PackedWeight:
        if (MX_BLOCK if divisor is None else NV_BLOCK) not in self.fp4:
            has = "no" if divisor is None else "a"
            raise ValueError(f"none of the config's groups fits an fp4 layer with {has} weight_global_scale")
        tensors, name = {"weight_packed": codes, "weight_scale": scales}, "weight_global_scale"
        if divisor is None:
            return mxfp4_layer(tensors, target)
        return nvfp4_layer(tensors | {name: 1 / check.divisor(name, divisor)}, target)

    def import_unpacked(
        self,
        layer: str,
        target: str | None,
        /,
        weight: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        input_scale: Tensor | None = None,
        input_zero_point: Tensor | None = None,
    ) -> PackedWeight:
        """If it fits both a group with plain activations and one with dynamic ones, it gets the more exact."""
        require_values(weight, (torch.int8, *E4M3), weight_scale=weight_scale)
        _require_no_zero_points(weight_zero_point=weight_zero_point, input_zero_point=input_zero_point)
        kind, has = "int" if weight.dtype == torch.int8 else "float", "no" if input_scale is None else "an"
        ways = ("plain", "dynamic") if input_scale is None else ("static",)
        if (way := next((way for way in ways if (kind, way) in self.unpacked), None)) is None:
            raise ValueError(f"none of the config's groups fits a weight of {weight.dtype} with {has} input_scale")
        scales = scales_by_shape(weight, "weight_scale", weight_scale)
        static = None if input_scale is None else check.divisor("input_scale", input_scale)
        return from_8bit(weight, scales, torch.bfloat16, target, input_scale=static, weight_only=way == "plain")


def _integers(group: Section, weights: Section) -> tuple[int, bool, bool]:
    group.one_of("format", None, _PACKED)
    group.without("input_activations")
    size = weights.group_size() if weights.one_of("strategy", "group", "channel", "tensor") == "group" else -1
    is_act_order = weights.one_of("actorder", None, False, "weight", "static", *ACT_ORDERS)
    return size, not weights.one_of("symmetric", True, False, default=True), is_act_order in ACT_ORDERS


def _fp4(group: Section, weights: Section) -> int:
    """Its activations keep 16 bits, whatever the group says."""
    size: int = weights.one_of("group_size", *_FP4)
    strategy, format = _FP4[size]
    weights.one_of("strategy", strategy)
    group.one_of("format", None, format)
    weights.one_of("symmetric", True, default=True)
    weights.one_of("actorder", None, False, "weight", "static")
    return size


def _activations(group: Section, weights: Section, kind: str) -> str:
    group.one_of("format", None, *_UNPACKED)
    weights.one_of("symmetric", True, default=True)
    if is_blocked := weights.one_of("strategy", "channel", "tensor", *["block"] * (kind == "float")) == "block":
        weights.one_of("block_structure", [BLOCK, BLOCK])
    if not group.has("input_activations"):
        return "plain"
    inputs = group["input_activations"]
    inputs.one_of("num_bits", 8)
    inputs.one_of("type", kind, default="int")
    inputs.one_of("symmetric", True, default=True)
    if not inputs.one_of("dynamic", True, False, default=False):
        inputs.one_of("strategy", "tensor", default="tensor")
        return "static"
    inputs.one_of("strategy", "group" if is_blocked else "token")
    if is_blocked:
        inputs.one_of("group_size", BLOCK)
    return "dynamic"


def _require_none(kind: str, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            raise ValueError(f"it has {name}, which tl-ext does not read beside {kind} codes")


def _require_no_zero_points(**tensors: Tensor | None) -> None:
    """Older releases stored a symmetric layer's too."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.float().any():
            raise ValueError(f"its {name} is not 0, and the config says that it is symmetric")
