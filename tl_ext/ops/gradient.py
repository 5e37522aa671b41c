"""The backward pass of a product with a packed weight."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import wraps
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..formats import Header
from ..formats.rounding import chunk_rows
from ..gemm import Activation, activation_named
from ..intrinsics.device import EMULATED
from ..runtime import emulation
from ..weights.encoding import decoded, encoded, matrices_in, unpacked
from ..weights.header import parse
from . import tensors
from .matmul import matmul

Backward = Callable[[Any, Tensor], tuple[Tensor | None, ...]]


@torch.library.custom_op("tl_ext::unpack", mutates_args=())
def _unpack(weight: Tensor, header: str, dtype: torch.dtype | None = None) -> Tensor:
    """A band of rows at a time, so that it needs little more memory than its result."""
    whole = parse(header)
    if not whole.experts and whole.n <= chunk_rows(whole.k):
        return unpacked(weight, whole, dtype)
    plain = weight.new_empty(whole.shape, dtype=dtype or getattr(torch, whole.dtype))
    for rows, data, band in _bands(weight, whole):
        plain.flatten(0, -2)[rows] = unpacked(data, band, dtype)
    return plain


@_unpack.register_fake
def _(weight: Tensor, header: str, dtype: torch.dtype | None = None) -> Tensor:
    fields = parse(header)
    return weight.new_empty(fields.shape, dtype=dtype or getattr(torch, fields.dtype))


@torch.library.custom_op("tl_ext::unpack_in_float16", mutates_args=())
def _unpack_in_float16(weight: Tensor, header: str) -> tuple[Tensor, Tensor]:
    """Each row over a power of two, and those powers."""
    whole, (plain, units) = parse(header), _room_in_float16(weight, header)
    dtype = torch.float32 if whole.format.has_fp32_scales else None
    for rows, data, band in _bands(weight, whole):
        plain.flatten(0, -2)[rows], units.view(-1, 1)[rows] = tensors.in_float16(unpacked(data, band, dtype))
    return plain, units


def _room_in_float16(weight: Tensor, header: str) -> tuple[Tensor, Tensor]:
    shape = parse(header).shape
    return weight.new_empty(shape, dtype=torch.float16), weight.new_empty(shape[:-1], dtype=torch.float32)


_unpack_in_float16.register_fake(_room_in_float16)


def _bands(weight: Tensor, whole: Header) -> Iterator[tuple[slice, Tensor, Header]]:
    """Runs of rows, counted through all the experts, each with its bytes and header as a weight of its own."""
    one, scales = replace(whole, experts=0), whole.format.scales_shape
    count = chunk_rows(one.k)
    if one.format.gated or not one.order.k_major or scales(count, one.depth)[1:] != scales(2 * count, one.depth)[1:]:
        count = max(1, one.n)  # N is not the outermost axis of all that it stores.
    for expert, matrix in enumerate(matrices_in(weight, whole)):
        for top in range(0, one.n, count):
            band, first = replace(one, n=min(count, one.n - top)), expert * one.n + top
            yield slice(first, first + band.n), matrix if band == one else _cut(matrix, one, top, band), band


def _cut(matrix: Tensor, whole: Header, top: int, band: Header) -> Tensor:
    data = matrix.new_empty(band.nbytes)
    for section, above, place in zip(whole.sections, replace(whole, n=top).sections, band.sections, strict=True):
        size = place.stop - place.start
        skipped = 0 if size == section.stop - section.start else above.stop - above.start  # Some hold for all rows.
        data[place] = matrix.narrow(0, section.start + skipped, size)
    return data


@torch.library.custom_op("tl_ext::halves", mutates_args=())
def _halves(weight: Tensor, header: str) -> list[Tensor]:
    """The gate and up, as weights of their own."""
    whole = parse(header)
    return [encoded(islice(decoded(weight, whole), half, None, 2), _half_of(whole)) for half in (0, 1)]


@_halves.register_fake
def _(weight: Tensor, header: str) -> list[Tensor]:
    return [weight.new_empty(_half_of(parse(header)).nbytes) for _ in range(2)]


def _half_of(gated: Header) -> Header:
    return replace(gated.part, experts=gated.experts)


def activated(sums: Tensor, activation: Activation | None, w: Header) -> Tensor:
    """What the epilogue makes of a weight's sums, in torch."""
    gate, *up = sums.tensor_split(w.format.halves, -1)
    gate = activation.reference(gate) if activation else gate
    return gate * _factor(up[0], activation)[0] if up else gate


def _factor(up: Tensor, activation: Activation | None) -> tuple[Tensor, Tensor | int]:
    return activation.reference_factor(up) if activation else (up, 1)


class Product:
    """As it stands, `linear`'s. One with experts overrides the last four methods."""

    def __init__(
        self, weight: Tensor, header: str, bias: Tensor | None, activation: str | None, x_scale: Tensor | None = None
    ) -> None:
        self.weight, self.header, self.bias, self.x_scale = weight, parse(header), bias, x_scale
        self.activation = activation_named(activation)

    def sums(self, x: Tensor) -> Tensor:
        """In fp32, before any activation. The forward pass never stored them."""
        if not self.header.format.gated:
            return self.forward(x, self.weight, self.header.text, self.bias)
        biases, half = (None, None) if self.bias is None else self.bias.tensor_split(2, -1), _half_of(self.header).text
        halves = zip(_halves(self.weight, self.header.text), biases, strict=True)
        return torch.cat([self.forward(x, weight, half, bias) for weight, bias in halves], -1)

    def activated(self, sums: Tensor) -> Tensor:
        return activated(sums, self.activation, self.header)

    def before_epilogue(self, gradient: Tensor, sums: Tensor) -> Tensor:
        """The gradient of the sums, from the output's."""
        activation, (gate, *up) = self.activation, sums.tensor_split(self.header.format.halves, -1)
        of_gate = activation.derivative(gate) * gradient if activation else gradient
        if not up:
            return of_gate
        (factor, slope), gate = _factor(up[0], activation), activation.reference(gate) if activation else gate
        return torch.cat([of_gate * factor, gate * slope * gradient], -1)

    def of_bias(self, gradient: Tensor, is_needed: bool) -> Tensor | None:
        """Here and below, from the gradient of the sums."""
        return self.for_each_weight(gradient.float()).to(self.bias) if is_needed else None

    def of_x(self, gradient: Tensor, x: torch.dtype) -> Tensor:
        """fp32 scales, or a gradient of another dtype, may not fit float16. Then rows are scaled into it, and back."""
        is_wide, dtype, text = self.header.format.has_fp32_scales, tensors.gradient_dtype(x), self.header.text
        is_empty = not gradient.numel() * self.weight.numel()
        if dtype != torch.float16 or not (is_wide or gradient.dtype != dtype) or is_empty:
            plain = _unpack(self.weight, text, dtype if is_wide else None)
            return self.times_plain(gradient.to(dtype), plain.to(dtype), dtype)
        plain, units = _unpack_in_float16(self.weight, text)
        gradient, units = tensors.in_float16(gradient * self.for_each_row(units, gradient))
        return self.times_plain(gradient, plain, torch.float32) * units

    def forward(self, x: Tensor, weight: Tensor, header: str, bias: Tensor | None) -> Tensor:
        return torch.ops.tl_ext.linear(x, weight, header, bias, None, torch.float32, self.x_scale)  # type: ignore[no-any-return]

    def times_plain(self, a: Tensor, plain: Tensor, out: torch.dtype) -> Tensor:
        return matmul(a, plain, out_dtype=out)

    def for_each_row(self, of_weight: Tensor, rows: Tensor) -> Tensor:
        """Something shaped as the bias, so that it broadcasts against the rows."""
        return of_weight

    def for_each_weight(self, rows: Tensor) -> Tensor:
        """Their sums, shaped as the bias."""
        return rows.sum_to_size(rows.shape[-1:])


def in_remembered_emulation(backward: Backward) -> Backward:
    @wraps(backward)
    def run(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with emulation(ctx.emulated) if ctx.emulated else nullcontext():
            return backward(ctx, gradient)

    return run


def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.header, bias, ctx.activation, _, x_scale = inputs
    ctx.x_dtype, ctx.emulated = x.dtype, EMULATED.get()
    ctx.save_for_backward(x if ctx.activation or parse(ctx.header).format.gated else None, weight, bias, x_scale)


@in_remembered_emulation
def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, bias, x_scale), needs = ctx.saved_tensors, ctx.needs_input_grad
    product = Product(weight, ctx.header, bias, ctx.activation, x_scale)
    gradient = gradient if x is None else product.before_epilogue(gradient, product.sums(x))
    of_x = product.of_x(gradient, ctx.x_dtype).to(ctx.x_dtype) if needs[0] else None
    return of_x, None, None, product.of_bias(gradient, bias is not None and needs[3]), None, None, None
