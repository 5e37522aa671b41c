"""Casts that refuse to leave a dtype's range."""

import torch

Tensor = torch.Tensor
ROUNDING = 2.0**-8
"""The share of a number that rounding to bfloat16 may lose. No cast may lose more of the largest of some values."""


def narrowed(x: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """`x.to(dtype)`, unless finite values would become infinite, or x as a whole would underflow."""
    require_range(x, dtype, name)
    return x.to(dtype)


def require_range(x: Tensor, dtype: torch.dtype, name: str) -> None:
    if not (x.is_floating_point() and dtype.is_floating_point and x.numel() and has_values(x)):
        return
    old, new = torch.finfo(x.dtype), torch.finfo(dtype)
    if new.max >= old.max and new.smallest_normal <= old.smallest_normal:
        return
    x = x.detach() if x.itemsize > 1 else x.detach().float()
    if not (largest := largest_of(x)).isfinite():
        largest = largest_of(x := x.nan_to_num(0, 0, 0))
    if not largest.to(dtype).double().isfinite():
        fault = "overflows"
    elif largest < new.smallest_normal and largest_of(x.to(dtype).to(x.dtype) - x) > largest * ROUNDING:
        fault = "underflows"
    else:
        return
    wider = "bfloat16" if dtype == torch.float16 else str(x.dtype).removeprefix("torch.")
    raise ValueError(
        f"{name} {fault} {str(dtype).removeprefix('torch.')}: its largest magnitude is {largest:.3g}; "
        f"use {wider}, or rescale it"
    )


def largest_of(x: Tensor) -> Tensor:
    """Its largest magnitude, with no copy of it."""
    return torch.maximum(x.amax(), -x.amin())


def has_values(x: Tensor) -> bool:
    """A meta or a fake tensor has none."""
    return x.untyped_storage().device.type != "meta"


def require_finite(numbers: Tensor, what: str, dtype: str) -> None:
    if not numbers.is_meta and not numbers.isfinite().all():
        raise ValueError(f"the weight's scales are too large: {what} overflows {dtype}")
