"""Which tensors the kernels can address as they lie, and what the calls require of them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import strided
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ..gemm import GemmDesc
from ..intrinsics.isa import FP32, INT8, INT32, DType, as_dtype
from ..intrinsics.layout import VECTOR_BYTES
from ..runtime import DeviceContext

Tensor = torch.Tensor
_PLAIN = Tensor, torch.nn.Parameter


def is_eager(x: Any) -> bool:
    """Whether a call may go round the dispatcher, which would double the host's time: nothing needs to see it."""
    return (
        not is_dynamo_compiling()
        and is_plain(x)
        and forward_ad._current_level < 0
        and not (_len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing())
    )


def is_plain(x: Any) -> bool:
    """What `is_eager` asks of the tensor itself, which is all that a call's other tensors add."""
    return (
        type(x) in _PLAIN
        and x.layout is strided
        and not (x.is_nested or x.is_meta or (x.requires_grad and torch.is_grad_enabled()))
    )


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor) or value.layout is not strided or value.is_nested:
        raise TypeError(f"{name} must be a dense torch tensor, not a sparse or nested one or anything else")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
        raise ValueError(f"{name} has a forward-mode tangent, and only backward gradients are supported")


def output_dtype(dtype: torch.dtype, wanted: object, original: torch.dtype | None = None) -> torch.dtype:
    """That of the inputs by default. For 8 bits, a quantised weight's `original` one, or else int32 or bfloat16."""
    if wanted is None and original is not None and dtype.itemsize == 1:
        return original
    if wanted is None:
        return torch.int32 if dtype == torch.int8 else torch.bfloat16 if dtype.itemsize == 1 else dtype
    found: torch.dtype = wanted if isinstance(wanted, torch.dtype) else getattr(torch, as_dtype(wanted).storage)
    return found


def describe(context: DeviceContext, dtype: DType, out: torch.dtype, n: int, **rest: Any) -> GemmDesc:
    accum, is_aligned = INT32 if dtype is INT8 else FP32, n * out.itemsize % VECTOR_BYTES == 0
    return GemmDesc(context.target, dtype, as_dtype(out), accum, c_is_aligned=is_aligned, **rest)


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which a backward product is made."""
    return dtype if dtype.itemsize == 2 else torch.bfloat16


def in_float16(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row over a power of two, which is exact, and those powers."""
    largest = x.detach().abs().amax(-1, keepdim=True).float()
    units = (largest.log2().floor() - 14).clamp(-126, 127).exp2()
    return (x / units).half(), units


def row_stride(shape: Sequence[int], strides: Sequence[int], unit: int) -> int | None:
    """If all the rows lie evenly and apart, and are contiguous runs of whole `unit`s."""
    if shape[-1] % unit or (shape[-1] > 1 and strides[-1] != 1):
        return None
    outer = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
    row = outer[-1][1] if outer else shape[-1]
    are_even = all(stride == size * inner for (_, stride), (size, inner) in pairwise(outer))
    return row if are_even and row % unit == 0 and row >= shape[-1] else None


def starts_well(x: Tensor) -> bool:
    return not (x.data_ptr() % VECTOR_BYTES or x.is_neg())


def contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and not x.is_neg() else x.resolve_neg().contiguous()


def padded(x: Tensor) -> Tensor:
    """A contiguous copy whose rows are whole vectors, ending in zeros."""
    length = x.shape[-1]
    copy = x.new_empty((*x.shape[:-1], length + -length % (VECTOR_BYTES // x.itemsize)))
    copy[..., :length] = x.detach()
    if length < copy.shape[-1]:
        copy[..., length:] = 0
    return copy


def check_out(out: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    require_tensor(out, "out")
    if out.dtype != dtype:
        raise TypeError(f"out must be {dtype}, not {out.dtype}; out_dtype chooses another")
    if out.shape != shape or out.device != device:
        raise ValueError(f"out must be {list(shape)} on {device}, not {list(out.shape)} on {out.device}")


def into(out: Tensor | None, result: Tensor) -> Tensor:
    """The end of a call through the dispatcher, whose operators make their own outputs."""
    if out is None:
        return result
    check_out(out, result.shape, result.dtype, result.device)
    if result.requires_grad:
        raise ValueError("a call with out has no gradient, and an input requires one; drop out, or use torch.no_grad()")
    return out.copy_(result)


def writable_row(out: Tensor, unit: int) -> int | None:
    """Its rows' stride, if a kernel can write to it as it lies. Then autograd is told that it changes."""
    if out.requires_grad or out.is_neg() or out.data_ptr() % (unit * out.itemsize):
        return None
    if row := out.shape[-1] if out.is_contiguous() else row_stride(out.shape, out.stride(), unit):
        torch.autograd.graph.increment_version(out)
    return row
