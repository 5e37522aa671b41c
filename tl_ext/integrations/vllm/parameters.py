"""A layer's parameters: those that vLLM's loader fills, and the packed bytes that take their place."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import Parameter

from ...intrinsics.device import EMULATED
from ...ops.prologue import HALVES
from ...ops.warmup import warmup
from ...weights.configs.members import Member
from ...weights.header import parse
from ...weights.packed import PackedWeight


def require_halves(dtype: torch.dtype) -> None:
    if dtype not in HALVES:
        raise ValueError(f"their dtype is {dtype}")


def blank(member: Member, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.full(shape, member.blank, dtype=member.dtype)


def register(layer: Any, name: str, parameter: Any, member: Member) -> None:
    """The random numbers of `--load-format dummy` would give negative scales."""
    if member.dtype.is_floating_point and name.endswith(("scale", "scales", "scale_inv", "scale_2")):
        parameter.dummy_weight_value = 1e-3 if member.dtype.itemsize > 1 else 1
    layer.register_parameter(name, parameter)


def unneeded(name: str) -> Parameter:
    """It takes a tensor of the checkpoint, and keeps nothing. vLLM warns if their dtypes differ."""
    dtype = torch.int64 if name == "weight_shape" else torch.int32 if name == "g_idx" else torch.float32
    parameter: Any = Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    parameter.weight_loader = lambda *_, **__: True
    return parameter  # type: ignore[no-any-return]


def hold(layer: Any, name: str, weight: PackedWeight, loaded: Iterable[str], old_header: str | None) -> str:
    """Frees what was loaded, and gives the header. As a parameter, the bytes follow vLLM's reloading and sleep."""
    header = replace(parse(weight._header), excess="").text  # The weight fits the one dtype that it will meet.
    if old_header not in (None, header):
        raise ValueError("the new weights need another kernel than the old, which graphs hold; restart the server")
    for each in loaded:
        delattr(layer, each)
    layer.register_parameter(name, Parameter(weight._data, requires_grad=False))
    return header


def warm_up(weights: object, dtype: torch.dtype) -> None:
    """Nothing can be built or loaded once vLLM captures its graphs. An emulation has none."""
    if not EMULATED.get():
        warmup(weights, x_dtype=dtype)
