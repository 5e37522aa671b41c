"""The backward pass of `linear`."""

from contextlib import nullcontext
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..gemm import activation_named
from ..intrinsics.device import EMULATED
from ..runtime import emulation
from ..weights.encoding import decoded, encoded, unpacked
from ..weights.header import parse
from . import tensors
from .matmul import matmul


@torch.library.custom_op("tl_ext::unpack", mutates_args=())
def _unpack(weight: Tensor, header: str, dtype: torch.dtype | None = None) -> Tensor:
    return unpacked(weight, parse(header), dtype)


@_unpack.register_fake
def _(weight: Tensor, header: str, dtype: torch.dtype | None = None) -> Tensor:
    fields = parse(header)
    return weight.new_empty((fields.n, fields.k), dtype=dtype or getattr(torch, fields.dtype))


@torch.library.custom_op("tl_ext::halves", mutates_args=())
def _halves(weight: Tensor, header: str) -> list[Tensor]:
    """The gate and up, as weights of their own."""
    return [encoded([half], parse(header).part) for half in decoded(weight, parse(header))]


@_halves.register_fake
def _(weight: Tensor, header: str) -> list[Tensor]:
    return [weight.new_empty(parse(header).part.nbytes) for _ in range(2)]


def _sums_of(x: Tensor, weight: Tensor, header: str, bias: Tensor | None, x_scale: Tensor | None) -> Tensor:
    """In fp32, before any activation."""
    if not parse(header).format.gated:
        return torch.ops.tl_ext.linear(x, weight, header, bias, None, torch.float32, x_scale)  # type: ignore[no-any-return]
    halves = zip(_halves(weight, header), (None, None) if bias is None else bias.tensor_split(2), strict=True)
    return torch.cat([_sums_of(x, half, parse(header).part.text, own, x_scale) for half, own in halves], -1)


def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.header, bias, ctx.activation, _, x_scale = inputs
    ctx.x_dtype, ctx.emulated = x.dtype, EMULATED.get()
    ctx.save_for_backward(x if ctx.activation or parse(ctx.header).format.gated else None, weight, bias, x_scale)


def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """It multiplies again for the activation's input, which the forward pass never stored."""
    x, weight, bias, x_scale = ctx.saved_tensors
    x_gradient = bias_gradient = None
    with emulation(ctx.emulated) if ctx.emulated else nullcontext():
        if x is not None:
            sums = _sums_of(x, weight, ctx.header, bias, x_scale)
            gradient = _before_epilogue(gradient, sums, ctx.activation, ctx.header)
        if ctx.needs_input_grad[0]:
            x_gradient = _times_weight(gradient, weight, ctx.header, ctx.x_dtype).to(ctx.x_dtype)
    if bias is not None and ctx.needs_input_grad[3]:
        bias_gradient = gradient.float().sum_to_size(bias.shape).to(bias.dtype)
    return x_gradient, None, None, bias_gradient, None, None, None


def _before_epilogue(gradient: Tensor, sums: Tensor, name: str | None, header: str) -> Tensor:
    """The gradient of the sums."""
    activation, (gate, *up) = activation_named(name), sums.tensor_split(parse(header).format.halves, -1)
    of_gate = prod(up, start=activation.derivative(gate) * gradient if activation else gradient)
    return torch.cat([of_gate, (activation.reference(gate) if activation else gate) * gradient], -1) if up else of_gate


def _times_weight(gradient: Tensor, weight: Tensor, header: str, x: torch.dtype) -> Tensor:
    """fp32 scales, or a gradient of another dtype, may not fit float16. Then rows are scaled into it, and back."""
    is_wide, dtype = parse(header).format.has_fp32_scales, tensors.gradient_dtype(x)
    if dtype != torch.float16 or not (is_wide or gradient.dtype != dtype) or not gradient.numel() * weight.numel():
        return matmul(gradient.to(dtype), _unpack(weight, header, dtype if is_wide else None).to(dtype))
    plain, units = tensors.in_float16(_unpack(weight, header, torch.float32 if is_wide else None))
    gradient, units = tensors.in_float16(gradient * units[:, 0])
    return matmul(gradient, plain, out_dtype=torch.float32) * units
