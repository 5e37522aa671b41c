"""PEFT's LoRA layer, over a packed one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from peft.tuners.lora.variants import DoraLinearVariant

from ...weights.packed import PackedWeight
from ..experts import Layout
from ..layers import weight_of
from ..module import Linear, packed_like
from .plain import unpacked

Tensor = torch.Tensor


class LoraLinear(lora.Linear):
    """The forward pass is PEFT's. Whatever reads or writes the weight is PEFT's too, and runs on a plain copy."""

    base_layer: Any

    def __init__(self, base_layer: Linear, adapter_name: str, config: Any, **options: Any) -> None:
        config.fan_in_fan_out = options["is_target_conv_1d_layer"] = Layout(*base_layer._layout).is_transposed
        super().__init__(base_layer, adapter_name, config=config, **options)

    @classmethod
    def adopt(cls, layer: Any) -> None:
        """One of PEFT's own, if its base has been packed since."""
        if isinstance(layer.base_layer, Linear):
            layer.__class__ = cls
            layer.replace_variants()

    def replace_variants(self) -> None:
        self.lora_variant |= {
            name: _Dora() for name, old in self.lora_variant.items() if type(old) is DoraLinearVariant
        }

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: Any, **options: Any) -> None:
        reads_weight = isinstance(config.init_lora_weights, str) or self.resolve_lora_variant(config=config)
        with self._unpacked() if reads_weight else nullcontext():
            super().update_layer(adapter_name, r, lora_alpha, config, **options)
        self.replace_variants()

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        self.require_mergeable(adapter_names)
        with self._unpacked() if self._unmerged(adapter_names) else nullcontext():
            super().merge(safe_merge, adapter_names)

    def unmerge(self) -> None:
        if self.merged:
            self._require_unquantised("take an adapter out of")
        with self._unpacked() if self.merged else nullcontext():
            super().unmerge()

    def require_mergeable(self, names: list[str] | None = None) -> None:
        if self._unmerged(names):
            self._require_unquantised("merge an adapter into")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """PEFT saves a plain head with its adapter. It takes a quantised head's place, as it would a plain one's."""
        head, old = state.get(prefix + "base_layer.weight"), self.base_layer.weight
        if prefix.endswith("lm_head.") and old.scheme and isinstance(head, Tensor) and head.shape == old.shape:
            self._replace_weight(packed_like(old, head.to(old.device, old.dtype), is_assigned=True))
        super()._load_from_state_dict(state, prefix, *rest)

    def _replace_weight(self, weight: PackedWeight) -> None:
        weight._parameters.update(self.base_layer.weight._parameters)
        self.base_layer.weight = weight

    def _unmerged(self, names: list[str] | None) -> bool:
        """Whether one of these adapters, or else of the active ones, is this layer's and still to be merged."""
        wanted = self.active_adapters if names is None else names
        return any(name in self.lora_A and name not in self.merged_adapters for name in wanted)

    def _require_unquantised(self, action: str) -> None:
        if isinstance(self.base_layer, Linear) and (scheme := self.base_layer.weight.scheme):
            raise ValueError(
                f"cannot {action} a {scheme} weight: quantising it again would round most of the change away. Keep "
                "the adapter unmerged, or merge it into the 16-bit model and convert that"
            )

    @contextmanager
    def _unpacked(self) -> Iterator[None]:
        """A weight that changes meanwhile is packed anew, so that another layer which shared it keeps the old one."""
        if not isinstance(packed := self.base_layer, Linear):  # DoRA unmerges while it merges.
            yield
            return
        self.base_layer = plain = unpacked(packed)
        try:
            yield
        finally:
            self.base_layer, old, values = packed, packed.weight, weight_of(plain)
            if not values.is_meta and not torch.equal(values, old.unpack()):
                self._require_unquantised("write an adapter's change to")
                with torch.inference_mode(False):
                    self._replace_weight(old._like(values))


class _Weights(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class _Dora(DoraLinearVariant):
    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        """The plain weight gives only the norms. After a dropout PEFT would multiply by it, and autograd keep it."""
        base, dropout, product = module.base_layer, module.lora_dropout[active_adapter], result
        if module.training and not isinstance(dropout, torch.nn.Identity):
            x = dropout(x)
            product = base(x.to(base.weight.dtype)).to(x.dtype)
        # By way of fp32, or torch.compile would keep it to spare the backward pass the same call.
        weight = torch.ops.tl_ext.unpack(base.weight._data, base.weight._header, torch.float32).to(base.weight.dtype)
        change: Tensor = module.lora_magnitude_vector[active_adapter](
            x,
            lora_A=module.lora_A[active_adapter],
            lora_B=module.lora_B[active_adapter],
            scaling=module.scaling[active_adapter],
            base_layer=_Weights(weight.T if module.fan_in_fan_out else weight, base.bias),
            base_result=product,
            adapter_name=active_adapter,
        )
        return result + change
