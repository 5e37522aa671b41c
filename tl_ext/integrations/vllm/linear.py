"""The method for vLLM's linear layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.model_executor import parameter as vllm
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method

from ...formats.blocks import BLOCK
from ...nn.hf.importing import loading
from ...nn.hf.sharded import ShardedLayer
from ...ops.linear import linear_by_bytes
from ...weights.configs.members import Settings
from ...weights.joining import cat
from . import parameters


@register_weight_loader_v2_supported_method
class TlExtLinearMethod(LinearMethodBase):
    """Making one raises ValueError, with the reason, for a layer that it cannot serve."""

    def __init__(self, layer: Any, kind: Settings | None) -> None:
        parameters.require_halves(layer.params_dtype)
        if isinstance(layer, GateLinear):
            raise ValueError("they are routers")
        k = getattr(layer, "input_size_per_partition", layer.input_size)
        ranks, self.rows = layer.input_size // k, list(layer.output_partition_sizes)
        self.shard = ShardedLayer(kind, layer.params_dtype, k, layer.tp_rank if ranks > 1 else 0, ranks)
        self.shard.require_even(self.rows if sum(self.rows) < layer.output_size else self.rows[:-1])
        if "input_scale" in self.shard.members and layer.prefix.endswith("kv_b_proj"):
            raise ValueError("attention reads their weights by a product, which a static input_scale would spoil")
        self.header: str | None = None

    def create_weights(self, layer: Any, *_: object, weight_loader: Any, **__: object) -> None:
        for name, member in self.shard.stored.items():
            if member is None:
                layer.register_parameter(name, parameters.unneeded(name))
            else:
                parameters.register(layer, name, self._parameter(layer, name, weight_loader), member)

    def _parameter(self, layer: Any, name: str, loader: Any) -> Any:
        """Its class tells vLLM how to shard it. One with no rows is held for each part."""
        member, shape = self.shard.members[name], self.shard.shape(name, sum(self.rows))
        if "n" not in member.axes:
            data = parameters.blank(member, (len(self.rows), *shape))
            load = _load_columns if shape else partial(_load_scalar, loader)
            return vllm.PerTensorScaleParameter(data=data, weight_loader=load)
        options = {"data": parameters.blank(member, shape), "weight_loader": loader, "output_dim": member.dim("n")}
        if is_cut := self.shard.is_cut(name):
            options["input_dim"] = member.dim("k")
        if (step := member.axes["n"]) == BLOCK:
            layer.weight_block_size = [BLOCK, BLOCK]
            return vllm.BlockQuantScaleParameter(**options)
        if step == 1:
            return (vllm.ModelWeightParameter if is_cut else vllm.ChannelQuantScaleParameter)(**options)
        packing = {"packed_factor": step, "packed_dim": member.dim("n")}
        return (vllm.PackedvLLMParameter if is_cut else vllm.PackedColumnParameter)(**options, **packing)

    def process_weights_after_loading(self, layer: Any) -> None:
        tensors = {name: getattr(layer, name).data for name in self.shard.members}
        with loading(layer.prefix):
            are_alike = all("n" in member.axes for member in self.shard.members.values())
            given = [tensors] if are_alike else self.shard.split(tensors, self.rows)
            parts = [self.shard.imported(layer.prefix, each) for each in given]
            weight = cat(parts) if len(parts) > 1 else parts[0]
            self.header = parameters.hold(layer, "packed_weight", weight, self.shard.stored, self.header)
        # Model code asks a layer's weight for its dtype and device.
        layer.weight = Parameter(torch.empty(0, dtype=self.shard.dtype, device=weight.device), requires_grad=False)
        parameters.warm_up(weight, self.shard.dtype)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_by_bytes(x, layer.packed_weight, str(self.header), bias)


def _load_scalar(loader: Any, parameter: Any, scale: Tensor, *part: object, **options: object) -> None:
    """transformers stores one as [1, 1]."""
    loader(parameter, scale.squeeze(), *part, **options)


def _load_columns(parameter: Any, g_idx: Tensor, part: int | str | tuple[int, ...] | None = None) -> None:
    """Each part's whole g_idx. vLLM's own loader would let one overwrite another."""
    parts = range(len(parameter)) if part is None else part if isinstance(part, tuple) else [part]
    for each in parts:
        parameter.data["qkv".index(each) if isinstance(each, str) else each] = g_idx
