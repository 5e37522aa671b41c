"""What the calls on packed weights ask of their arguments, and how those reach a kernel."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from ..formats import Header
from ..gemm import activation_named
from ..intrinsics.device import EMULATED
from ..runtime import context_of
from ..weights.encoding import repacked
from ..weights.packed import PackedWeight
from . import tensors

_BIASES = [torch.float16, torch.bfloat16, torch.float32, torch.int32]


def require_packed(w: object, name: str) -> None:
    if not isinstance(w, PackedWeight):
        hint = "; see tl_ext.matmul" * (name == "w")
        raise TypeError(f"{name} must come from tl_ext.pack or quantize, not be a {type(w).__name__}{hint}")


def is_eager(
    weights: Mapping[str, PackedWeight], needed: Mapping[str, Tensor], optional: Mapping[str, Tensor | None]
) -> bool:
    """As `tensors.is_eager`, for a whole call. It checks the arguments' types, and repacks foreign weights."""
    given = {**needed, **{name: each for name, each in optional.items() if each is not None}}
    for name, each in given.items():
        tensors.require_tensor(each, name)
    for name, w in weights.items():
        require_packed(w, name)
        if tensors.is_eager(w._data) and w.device == given["x"].device:
            w._repack(context_of(w.device, EMULATED.get()).target)
    return tensors.is_eager(given["x"]) and all(map(tensors.is_plain, given.values()))


def require_beside(x: Tensor, others: Mapping[str, Tensor | None]) -> None:
    for name, each in others.items():
        if each is not None and each.device != x.device:
            raise ValueError(f"x is on {x.device} and {name} on {each.device}; move it with .to(x.device)")


def require_activation(w: Header, name: str | None, out: torch.dtype) -> None:
    if (op := activation_named(name)) and not op.takes_integers and not out.is_floating_point:
        raise ValueError(f"{name} gives floats, and the output is {out}; pass a floating out_dtype")
    if op and op.needs_gate and not w.format.gated:
        raise ValueError(f"{name} joins a gate and an up, so it needs a gated weight")


def require_bias(bias: Tensor | None, w: Header, out: torch.dtype, name: str = "the bias") -> None:
    if bias is not None and bias.shape != w.shape[:-1]:
        raise ValueError(f"{name} must be {list(w.shape[:-1])}, not {list(bias.shape)}")
    allowed = _BIASES if out.is_floating_point else [out]
    if bias is not None and bias.dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {bias.dtype}")


def bias_for(bias: Tensor | None, out: torch.dtype) -> Tensor | None:
    """Contiguous, and of the output's dtype or else float32."""
    return None if bias is None else tensors.contiguous(bias if bias.dtype is out else bias.float())


def weight_for(weight: Tensor, given: Header, wanted: Header) -> Tensor:
    """An operator's bytes, as the target reads them."""
    if weight.shape != (given.nbytes,) or weight.dtype != torch.uint8 or not weight.is_contiguous():
        raise ValueError(f"the weight is not the {given.nbytes} bytes that its header describes")
    if given != wanted:
        warnings.warn(
            "compiled code repacks a weight from another target in every call; tl_ext.warmup does it once", stacklevel=1
        )
        return repacked(weight, given, wanted)
    return weight if tensors.starts_well(weight) else weight.clone()
