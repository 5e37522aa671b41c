"""`torch.nn.Linear`, on a packed weight."""

from collections.abc import Callable, Container
from typing import Any, Self

import torch

from ..gemm import activation_named
from ..ops.linear import linear
from ..ops.tensors import require_tensor
from ..weights.header import parse
from ..weights.packed import PackedWeight, pack
from .training import guarded

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_NOTICE = b"packed by tl-ext"
"""What a state dict has in the plain weight's place. A loader that does not know us fails on its shape, where it might
only warn of a missing key, and go on with a random weight."""


class PackedHolder(torch.nn.Module):
    """A module whose children are packed weights."""

    _layout: tuple[bool, ...] = ()
    """The `Layout` of the module that this replaced."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A weight that `is_widened` stays so when it moves."""
        widened = [each for each in self.children() if isinstance(each, PackedWeight) and is_widened(each)]
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for plain in (each._plain for each in widened if each._plain is not None):
            if fn(plain.detach().float()).dtype == torch.float32:
                plain.data = plain.data.float()
        return self


class PackedModule(PackedHolder):
    """A packed weight, with its bias and activation."""

    weight: PackedWeight

    def _hold(self, weight: PackedWeight, bias: torch.nn.Parameter | None, activation: str | None) -> None:
        activation_named(activation)
        self.weight, self.bias, self.activation = weight, bias, activation
        self.out_features, self.in_features = weight.shape[0] // (1 + weight.gated), weight.shape[1]

    def __setattr__(self, name: str, value: Any) -> None:
        """transformers would assign the head that was saved with an adapter, after casting it to the notice's dtype."""
        if name == "weight" and isinstance(value, torch.Tensor):
            raise TypeError(
                "cannot assign a tensor to a packed layer's weight; use load_state_dict, or keep the layer plain with "
                "the filter. Open an adapter that was saved with its lm_head by PeftModel.from_pretrained"
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}, activation={self.activation}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = notice()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        """It also takes a whole weight: a packed one, or the plain one of a `torch.nn.Linear`."""
        weight, like = state.get(prefix + "weight"), self.weight
        if isinstance(weight, torch.Tensor) and weight.dim() == 2:
            if metadata.get("assign_to_params_buffers") and weight.itemsize == like.dtype.itemsize == 2:
                like = like.to("meta").to(weight.dtype)
            weight = like._like(weight)
        if isinstance(weight, PackedWeight) or is_notice(weight):
            del state[prefix + "weight"]
        if isinstance(weight, PackedWeight):
            state.update(weight.state_dict(prefix=prefix + "weight."))
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Linear(PackedModule):
    """As `torch.nn.Linear`, with a packed, frozen weight and a fused activation. `dtype=None` is bfloat16."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        target: str | None = None,
    ) -> None:
        super().__init__()
        dtype = dtype or torch.bfloat16
        plain = torch.nn.Linear(
            in_features, out_features, bias, device, dtype if dtype.itemsize > 1 else torch.bfloat16
        )
        if bias and dtype == torch.int8:
            plain.bias = torch.nn.Parameter(plain.bias.detach().int(), requires_grad=False)
        weight = pack(plain.weight.detach().to(dtype), target=target)
        self._hold(weight._stand_for(plain.weight if dtype.itemsize > 1 else None), plain.bias, activation)

    @classmethod
    def from_linear(
        cls, plain: torch.nn.Linear, *, activation: str | None = None, target: str | None = None
    ) -> "Linear":
        """Packs a copy of its weight, and shares its bias. It refuses a layer that does more than its product."""
        if not isinstance(plain, torch.nn.Linear):
            raise TypeError(f"from_linear takes a torch.nn.Linear, not a {type(plain).__name__}")
        if reason := overrides(plain) or additions(plain):
            raise TypeError(f"cannot pack this layer: {reason}. Linear.from_packed takes a weight and a bias alone")
        weight = pack(plain.weight, target=target)._stand_for(plain.weight)
        return cls.from_packed(weight, plain.bias, activation=activation).train(plain.training)

    @classmethod
    def from_packed(
        cls, weight: PackedWeight, bias: torch.Tensor | None = None, *, activation: str | None = None
    ) -> "Linear":
        """Shares a packed weight, which may be quantised, and a bias."""
        if not isinstance(weight, PackedWeight):
            raise TypeError(f"from_packed takes a PackedWeight, not a {type(weight).__name__}")
        if len(weight.shape) != 2:
            raise ValueError(f"from_packed takes a weight of [N, K], not {list(weight.shape)}")
        module = cls.__new__(cls)
        torch.nn.Module.__init__(module)
        module._hold(weight, as_bias(bias, weight), activation)
        return module

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dtype = narrow_dtype(x, self.weight)
        y = linear(
            x.to(dtype) if dtype else autocast(x, self.weight), self.weight, self.bias, activation=self.activation
        )
        return guarded(y.float() if dtype else y, self.weight)


def packed_like(like: PackedWeight, plain: torch.Tensor, is_assigned: bool) -> PackedWeight:
    """In its layout. One of 16 bits that is assigned keeps them, whatever the other's scheme."""
    if not (is_assigned and plain.itemsize == 2):
        return like._like(plain)
    header = parse(like._header)
    return pack(plain, gated=like.gated, target=header.format.layouts(header.stored)[header.layout].name)


def is_widened(weight: PackedWeight) -> bool:
    """Whether a loop has cast the model's parameters to float32, as PEFT's `prepare_model_for_kbit_training` does."""
    return weight._plain is not None and weight._plain.dtype == torch.float32 != weight.dtype


def narrow_dtype(x: torch.Tensor, weight: PackedWeight) -> torch.dtype | None:
    """In which such a model's float32 x is multiplied, unless autocast says. The result is then float32 again."""
    is_wide = x.dtype == torch.float32 and is_widened(weight) and not torch.is_autocast_enabled(x.device.type)
    return weight.dtype if is_wide else None


def autocast(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """As autocast asks. A quantised weight takes either 16-bit dtype."""
    if weight.scheme:
        if x.dtype.is_floating_point and x.itemsize > 1 and torch.is_autocast_enabled(x.device.type):
            return x.to(torch.get_autocast_dtype(x.device.type))
    elif x.dtype != weight.dtype and weight.dtype.itemsize == 2 and torch.is_autocast_enabled(x.device.type):
        return x.to(weight.dtype)
    return x


def as_bias(bias: torch.Tensor | None, weight: PackedWeight, name: str = "the bias") -> torch.nn.Parameter | None:
    """A parameter that shares it."""
    if bias is None:
        return None
    require_tensor(bias, name)
    if bias.shape != weight.shape[:-1]:
        raise ValueError(f"{name} must be {list(weight.shape[:-1])}, not {list(bias.shape)}")
    return bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias, bias.requires_grad)


def notice() -> torch.Tensor:
    return torch.tensor(list(_NOTICE), dtype=torch.uint8, device="cpu")


def is_notice(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.dtype, value.shape) == (torch.uint8, (len(_NOTICE),))


def overrides(layer: torch.nn.Linear) -> str | None:
    """What its class does, and torch's does not."""
    for method in "forward", "__call__", "_call_impl":
        if getattr(type(layer), method) is not getattr(torch.nn.Linear, method):
            return f"it is a {type(layer).__name__}, whose own {method} would be lost"
    return None


def additions(layer: torch.nn.Module, kept: Container[str] = ("weight", "bias")) -> str | None:
    """What was added to a layer, and its replacement would lack."""
    if "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has hooks, which would be lost"
    members = layer._parameters | layer._buffers | layer._modules
    if more := [name for name, member in members.items() if name not in kept and member is not None]:
        return f"it has {', '.join(more)}, which would be lost"
    return None
