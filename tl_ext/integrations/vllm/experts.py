"""The method for vLLM's routed experts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from ...kernels.routing import MOST_EXPERTS
from ...nn.hf.importing import loading
from ...nn.hf.sharded import ShardedLayer, whole
from ...ops.moe import moe_by_bytes
from ...weights.configs.members import Settings
from ...weights.joining import cat, stack_of
from ...weights.packed import PackedWeight, pack
from . import parameters

_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "swigluoai": "swiglu_oai"}
"""The last has its gate's and up's rows in turns."""
_OAI = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
_CLASSES = "RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"
_GPT_OSS_NAMES = {"blocks": "weight", "scales": "weight_scale"}


class TlExtMoEMethod(FusedMoEMethodBase):
    """Making one raises ValueError, with the reason, for a layer that it cannot serve."""

    def __init__(self, layer: Any, kind: Settings | None) -> None:
        super().__init__(moe := layer.moe_config)
        is_gpt_oss = kind is not None and kind["quant_method"] == "mxfp4"
        self.activation = _activation_of(layer)
        _require_servable(layer)
        if self.activation == "swiglu_oai" and kind and not is_gpt_oss:
            raise ValueError(f"gpt-oss loads {kind['quant_method']} weights only into vLLM's own method")
        self.weight_dtype = "gpt_oss_mxfp4" if is_gpt_oss else ""
        """gpt-oss's loader asks."""
        down = ShardedLayer.of_down(kind, layer.params_dtype, moe.intermediate_size, moe.tp_rank, moe.tp_size)
        self.shards, self.inner = {"w13": ShardedLayer(kind, layer.params_dtype, moe.hidden_dim), "w2": down}, down.k
        self.shards["w13"].require_even([self.inner])
        self.shards["w2"].require_even([])
        self.headers: dict[str, str | None] = dict.fromkeys(self.shards)

    def maybe_roundup_sizes(self, hidden_size: int, inner: int, *_: object) -> tuple[int, int]:
        self.moe.tp_shard_with_padding = self.inner > inner and not self.weight_dtype
        return hidden_size, self.inner

    def create_weights(self, layer: Any, num_experts: int, *_: object, weight_loader: Any, **__: object) -> None:
        for (side, shard), n in zip(self.shards.items(), (2 * self.inner, self.moe.hidden_dim), strict=True):
            for name, member in shard.stored.items():
                if member is None:
                    layer.register_parameter(self._name(side, name), parameters.unneeded(name))
                    continue
                parts = (2,) if side == "w13" and "n" not in member.axes else ()
                data = parameters.blank(member, (num_experts, *parts, *shard.shape(name, n)))
                parameter: Any = Parameter(data, requires_grad=False)
                parameter.weight_loader = partial(_load_columns, layer) if list(member.axes) == ["k"] else weight_loader
                parameter.is_transposed = list(member.axes) == ["k", "n"]
                parameter.quant_method = _strategy(shard, name)
                parameters.register(layer, self._name(side, name), parameter, member)
            if self.moe.has_bias:
                bias: Any = Parameter(torch.zeros(num_experts, n, dtype=shard.dtype), requires_grad=False)
                bias.weight_loader = weight_loader
                layer.register_parameter(f"{side}_bias", bias)

    def process_weights_after_loading(self, layer: Any) -> None:
        weights: Any = torch.nn.Module()
        weights.activation = self.activation
        for side, shard in self.shards.items():
            with loading(layer.layer_name):
                weight = stack_of(layer.local_num_experts, self._experts(layer, side))
                loaded = (self._name(side, name) for name in shard.stored)
                self.headers[side] = parameters.hold(layer, f"{side}_packed", weight, loaded, self.headers[side])
            weights.add_module(side, weight)
        if self.moe.has_bias:
            layer.w13_bias = Parameter(self._by_halves(layer.w13_bias.data, 1), requires_grad=False)
        parameters.warm_up(weights, layer.params_dtype)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It takes a 16-bit x."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: object, **__: object) -> Tensor:
        if layer.expert_map is not None:  # A padding token's id is -1 already.
            topk_ids = functional.pad(layer.expert_map, (0, 1), value=-1)[topk_ids]
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        weights = layer.w13_packed, str(self.headers["w13"]), layer.w2_packed, str(self.headers["w2"])
        biases = (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else (None, None)
        return moe_by_bytes(x, *weights, topk_ids, topk_weights, self.activation, *biases)

    def _experts(self, layer: Any, side: str) -> Iterator[PackedWeight]:
        shard = self.shards[side]
        for expert in range(layer.local_num_experts):
            tensors = {name: getattr(layer, self._name(side, name)).data[expert] for name in shard.members}
            if side == "w2":
                yield shard.imported(layer.layer_name, tensors)
            elif shard.kind is None:
                yield pack(self._by_halves(whole(tensors["weight"]), 0), gated=True)
            else:
                halves = shard.split({name: self._by_halves(x, 0) for name, x in tensors.items()}, [self.inner] * 2)
                yield cat([shard.imported(layer.layer_name, each) for each in halves], gated=True)

    def _by_halves(self, x: Tensor, dim: int) -> Tensor:
        """With the gate's rows first."""
        return (
            x.unflatten(dim, (-1, 2)).transpose(dim, dim + 1).flatten(dim, dim + 1)
            if self.activation == "swiglu_oai"
            else x
        )

    def _name(self, side: str, member: str) -> str:
        return f"{side}_{_GPT_OSS_NAMES[member] if self.weight_dtype else member}"


def _activation_of(layer: Any) -> str:
    name = layer.activation.value
    usual = _OAI if name == "swigluoai" else {}
    if name not in _ACTIVATIONS:
        raise ValueError(f"their activation is {name}")
    if other := next((key for key in _OAI if getattr(layer, key) not in (None, usual.get(key))), None):
        raise ValueError(f"their activation has a {other}")
    return _ACTIVATIONS[name]


def _require_servable(layer: Any) -> None:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    parameters.require_halves(layer.params_dtype)
    is_usual = type(layer).__name__ in _CLASSES and moe.qat_activation_key is None
    obstacles = {
        "LoRA is on": moe.is_lora_enabled,
        "the load balancer moves them": parallel.enable_eplb,
        f"their tokens travel by {parallel.all2all_backend}": parallel.use_all2all_kernels
        and not parallel.use_ag_rs_all2all_kernels,
        "AITER routes them": moe.rocm_aiter_fmoe_enabled,
        "their model may change what they compute": not is_usual or moe.require_decomposed_backend,
        "several routing weights scale x": layer.apply_router_weight_on_input and moe.experts_per_token > 1,
        f"a rank must have from 1 to {MOST_EXPERTS}": not 1 <= moe.num_local_experts <= MOST_EXPERTS,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise ValueError(obstacle)


def _strategy(shard: ShardedLayer, name: str) -> str:
    """How vLLM shards a scale: not at all, by its rows alone, or as the weight."""
    if not shard.members[name].axes:
        return "tensor"
    return "block" if shard.is_cut(name) else "channel"


def _load_columns(
    layer: Any, param: Any, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int, **_: object
) -> bool:
    """An expert's whole g_idx, which vLLM's own loader does not know."""
    if (expert := layer.expert_map_manager.map_global_to_local(expert_id)) >= 0:
        (param.data[expert] if shard_id == "w2" else param.data[expert, int(shard_id == "w3")]).copy_(loaded_weight)
    return bool(expert >= 0)
