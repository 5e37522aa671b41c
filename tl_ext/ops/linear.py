"""`linear`, and its operator."""

import warnings
from contextlib import nullcontext
from functools import lru_cache
from math import pi, prod, sqrt
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ..intrinsics.device import EMULATED
from ..intrinsics.layout.banks import VECTOR_BYTES
from ..kernels.finish import ACTIVATIONS
from ..kernels.problem import Shape
from ..weights.encoding import repacked, unpacked
from ..weights.header import Header, QuantisedHeader, parse
from ..weights.packed import PackedWeight
from . import tensors
from .launch import Launch
from .layer import layer_for, layer_of
from .matmul import matmul
from .place import Place, emulation, place_of
from .scaling import Scaling, check_scale, operand_of, require_dtypes, require_fit
from .tensors import is_eager

Tensor = torch.Tensor
_LARGEST_SCALE = torch.finfo(torch.float32).max


def linear(
    x: Tensor,
    w: PackedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    x_scale: Tensor | float | None = None,
    out_dtype: object = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ w.T + bias)` for an x of [..., K], rounded once. `activation` is "relu", "gelu" or "silu".

    For a w8a8 weight, a 16-bit x is quantised first, and one that already is comes with its `x_scale`.
    """
    if not isinstance(w, PackedWeight):
        raise TypeError(f"w must come from tl_ext.pack or quantize, not be a {type(w).__name__}; see tl_ext.matmul")
    if activation is not None:
        require_activation(activation)
    if isinstance(x_scale, int | float):
        tensors.require_tensor(x, "x")
        if isinstance(x_scale, bool) or not -_LARGEST_SCALE <= x_scale <= _LARGEST_SCALE:
            raise ValueError(f"x_scale must be a finite float32, not {x_scale}")
        x_scale = torch.full((), x_scale, dtype=torch.float32, device=x.device)
    if is_eager(x) and (bias is None or is_eager(bias)) and (x_scale is None or is_eager(x_scale)):
        dtype = None if out_dtype is None else tensors.output_dtype(x.dtype, out_dtype)
        call = _prepare(w._header, x.shape, x.stride(), x.dtype, x.device, activation, dtype, EMULATED.get())
        if call.repacks and w.device == x.device:
            w._repack(call.place.target)
        return _run(call, x, w._buffers["_data"], bias, x_scale, out)  # type: ignore[arg-type]
    tensors.require_tensor(x, "x")
    if bias is not None:
        tensors.require_tensor(bias, "the bias")
    if x_scale is not None:
        tensors.require_tensor(x_scale, "x_scale")
        if (x.requires_grad or x_scale.requires_grad) and torch.is_grad_enabled():
            raise ValueError("a quantised x and its x_scale have no gradient; detach them, or pass the 16-bit x")
    if is_eager(w._data) and w.device == x.device:
        w._repack(place_of(x.device, EMULATED.get()).target)
    dtype = tensors.output_dtype(x.dtype, out_dtype, w.dtype if w.scheme else None)
    return tensors.into(out, _operator(x, w._data, w._header, bias, activation, dtype, x_scale))


def require_activation(activation: object) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, not {activation!r}")


class _Call(NamedTuple):
    """All that follows from a call's shapes, strides and dtypes."""

    place: Place
    repacks: bool
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    activation: int
    launch: Launch | None
    """For x as it lies. None if that cannot be, or if there is nothing to multiply."""
    padded_launch: Launch | None
    header: Header
    row: int | None
    scaling: Scaling | None


def _check(header: Header, shape: torch.Size, dtype: torch.dtype, activation: str | None, out: torch.dtype) -> None:
    require_dtypes(header, dtype, out)
    if not shape or shape[-1] != header.k:
        raise ValueError(f"x must be [..., {header.k}] for a weight of [{header.n}, {header.k}], not {list(shape)}")
    require_activation(activation)
    if activation not in (None, "relu") and not out.is_floating_point:
        raise ValueError(f"{activation} gives floats, and the output is {out}; pass a floating out_dtype")


@lru_cache(maxsize=2**14)
def _prepare(
    text: str,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    activation: str | None,
    out: torch.dtype | None,
    emulated: str | None,
) -> _Call:
    header = parse(text)
    out = tensors.output_dtype(dtype, out, getattr(torch, header.dtype) if header.format else None)
    _check(header, shape, dtype, activation, out)
    require_fit(header, dtype)  # Not in `_check`, whose errors torch.compile would wrap in its own.
    place, sizes = place_of(device, emulated), Shape(prod(shape[:-1]), header.n, header.k)
    tensors.problem_for(place, operand_of(header, place, dtype), out)
    launch = padded_launch = row = scaling = None
    here = header.on(place.target)
    if all(sizes):
        sizes.require_within_limits()
        layer = layer_of(here, place, dtype, out)
        choice, row = layer.choose(sizes.m), tensors.row_stride(shape, strides, VECTOR_BYTES // dtype.itemsize)
        scaling = Scaling.of(here, place, sizes.m, dtype) if isinstance(here, QuantisedHeader) else None
        padded_launch = layer.launch(choice, sizes.m, here.depth)
        if row:
            launch = padded_launch if scaling and scaling.prepare else layer.launch(choice, sizes.m, row)
    number, result = [None, *ACTIVATIONS].index(activation), torch.empty((*shape[:-1], header.n), device="meta")
    output = tuple(result.shape), result.stride(), out
    return _Call(place, here != header, *output, number, launch, padded_launch, here, row, scaling)


def forget_choices() -> None:
    """After the tuning file has changed."""
    layer_for.cache_clear()
    _prepare.cache_clear()


def _run(
    call: _Call, x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None, out: Tensor | None
) -> Tensor:
    place, _, shape, strides, dtype, activation, launch, padded_launch, header, x_row, scaling = call
    if weight.device != place.device:
        raise ValueError(f"x is on {place.device} and the weight on {weight.device}; move it with w.to(x.device)")
    if scale is not None or header.version > 1:
        check_scale(header, x, scale)
    if out is not None:
        tensors.check_out(out, shape, dtype, place.device)
        tensors.refuse_overlap(out, x=x, bias=bias, w=weight, x_scale=scale)
    if bias is not None:
        bias = _readable(bias, call)
    if padded_launch is None:
        return tensors.into(out, _without_product(call, bias))
    if launch is None or not tensors.starts_well(x):
        x, launch, x_row = tensors.padded(x), padded_launch, None
    scales: tuple[object, ...] = ()
    if scaling is not None:
        x, scale = scaling(x, x_row or header.k, weight, scale)
        scales = scaling.arguments(weight, scale)
    if out is not None and (row := tensors.writable_row(out, launch.c_unit)):
        launch(x, weight, out, row, bias, activation, *scales)
        return out
    result = place.empty(shape, strides, dtype)
    launch(x, weight, result, shape[-1], bias, activation, *scales)
    return result if out is None else out.copy_(result)


def _readable(bias: Tensor, call: _Call) -> Tensor:
    """Contiguous, and of the output's dtype or else float32."""
    if bias.shape != call.shape[-1:] or bias.device != call.place.device:
        wanted = f"[{call.shape[-1]}] on {call.place.device}"
        raise ValueError(f"the bias must be {wanted}, not {list(bias.shape)} on {bias.device}")
    if bias.dtype is not call.dtype:
        allowed = (torch.float16, torch.bfloat16, torch.float32, torch.int32) if call.dtype.is_floating_point else ()
        if bias.dtype not in allowed:
            raise TypeError(f"the bias must be {' or '.join(map(str, allowed or [call.dtype]))}, not {bias.dtype}")
        bias = bias.float()
    return bias if bias.is_contiguous() and not bias.is_neg() else bias.resolve_neg().contiguous()


def _without_product(call: _Call, bias: Tensor | None) -> Tensor:
    """Where M, N or K is 0."""
    sums = torch.zeros(
        call.shape, dtype=torch.float32 if call.dtype.is_floating_point else call.dtype, device=call.place.device
    )
    if bias is not None:
        sums += bias
    return (getattr(functional, [*ACTIVATIONS][call.activation - 1])(sums) if call.activation else sums).to(call.dtype)


@torch.library.custom_op("tl_ext::linear", mutates_args=())
def _operator(
    x: Tensor,
    weight: Tensor,
    header: str,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype,
    x_scale: Tensor | None = None,
) -> Tensor:
    call, old = (
        _prepare(header, x.shape, x.stride(), x.dtype, x.device, activation, out_dtype, EMULATED.get()),
        parse(header),
    )
    if weight.shape != (old.nbytes,) or weight.dtype != torch.uint8 or not weight.is_contiguous():
        raise ValueError(f"the weight is not the {old.nbytes} bytes that its header describes")
    if call.repacks:
        warnings.warn(
            "compiled code repacks a weight from another target in every call; tl_ext.warmup does it once", stacklevel=1
        )
        weight = repacked(weight, old, old.on(call.place.target))
    return _run(call, x, weight if tensors.starts_well(weight) else weight.clone(), bias, x_scale, None)


@_operator.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    header: str,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype,
    x_scale: Tensor | None = None,
) -> Tensor:
    _check(parse(header), x.shape, x.dtype, activation, out_dtype)
    check_scale(parse(header), x, x_scale)
    if devices := {each.device for each in (weight, bias) if each is not None} - {x.device}:
        raise ValueError(
            f"x is on {x.device}, and the weight or the bias on {devices.pop()}; move it with w.to(x.device)"
        )
    return x.new_empty((*x.shape[:-1], parse(header).n), dtype=out_dtype)


@torch.library.custom_op("tl_ext::unpack", mutates_args=())
def _unpack(weight: Tensor, header: str, dtype: torch.dtype | None = None) -> Tensor:
    return unpacked(weight, parse(header), dtype)


@_unpack.register_fake
def _(weight: Tensor, header: str, dtype: torch.dtype | None = None) -> Tensor:
    fields = parse(header)
    return weight.new_empty((fields.n, fields.k), dtype=dtype or getattr(torch, fields.dtype))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.header, bias, ctx.activation, _, x_scale = inputs
    ctx.x_dtype, ctx.emulated = x.dtype, EMULATED.get()
    ctx.save_for_backward(x if ctx.activation else None, weight, bias, x_scale)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """It multiplies again for the activation's input, which the forward pass never stored."""
    x, weight, bias, x_scale = ctx.saved_tensors
    x_gradient = bias_gradient = None
    with emulation(ctx.emulated) if ctx.emulated else nullcontext():
        if ctx.activation:
            before = _operator(x, weight, ctx.header, bias, None, torch.float32, x_scale)
            gradient = _DERIVATIVES[ctx.activation](before) * gradient
        if ctx.needs_input_grad[0]:
            x_gradient = _times_weight(gradient, weight, ctx.header, tensors.gradient_dtype(ctx.x_dtype)).to(
                ctx.x_dtype
            )
    if bias is not None and ctx.needs_input_grad[3]:
        bias_gradient = gradient.float().sum_to_size(bias.shape).to(bias.dtype)
    return x_gradient, None, None, bias_gradient, None, None, None


def _times_weight(gradient: Tensor, weight: Tensor, header: str, dtype: torch.dtype) -> Tensor:
    """A w8a8 weight, or a gradient of another dtype, may not fit float16. Then rows are scaled into it, and back."""
    format = parse(header).format
    is_w8a8 = format is not None and format.bits == 8
    if dtype != torch.float16 or not (is_w8a8 or gradient.dtype != dtype) or not gradient.numel() * weight.numel():
        return matmul(gradient.to(dtype), _unpack(weight, header, dtype if is_w8a8 else None).to(dtype))
    plain, units = tensors.in_float16(_unpack(weight, header, torch.float32 if is_w8a8 else None))
    gradient, units = tensors.in_float16(gradient * units[:, 0])
    return matmul(gradient, plain, out_dtype=torch.float32) * units


_DERIVATIVES = {
    "relu": lambda z: z > 0,
    "gelu": lambda z: torch.special.ndtr(z) + z * torch.exp(-z * z / 2) / sqrt(2 * pi),
    "silu": lambda z: z.sigmoid() * (1 + z * (-z).sigmoid()),
}
_operator.register_autograd(_backward, setup_context=_remember)
