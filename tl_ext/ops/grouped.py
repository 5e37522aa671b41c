"""`grouped_linear`, and its operator."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..formats import Header
from ..gemm import activation_named
from ..intrinsics.device import EMULATED
from ..kernels.routing import OffsetsKernel, threads_for
from ..runtime import context_of, launcher
from ..weights.header import parse
from ..weights.packed import PackedWeight, pack
from . import mode, operands, tensors
from .experts import GroupedGemm, require_experts, require_rows
from .gradient import Product, in_remembered_emulation


def grouped_linear(
    x: Tensor,
    w: PackedWeight,
    offs: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: object = None,
) -> Tensor:
    """`linear` for each expert of an [E, N, K] weight, on its own run of an [M, K] x.

    `offs` is an int32 [E] with the row at which each run ends. Later rows give zeros. The bias is [E, N].
    """
    is_eager = operands.is_eager({"w": w}, {"x": x, "offs": offs}, {"the bias": bias})
    if activation is not None:
        activation_named(activation)
    dtype = tensors.output_dtype(x.dtype, out_dtype)
    return (_run if is_eager else _operator)(x, w._data, w._header, offs, bias, activation, dtype)


def _check(x: Tensor, w: Header, offs: Tensor, bias: Tensor | None, activation: str | None, out: torch.dtype) -> None:
    require_experts(w, "w")
    operands.require_activation(w, activation, out)
    if x.dim() != 2 or x.shape[1] != w.k:
        raise ValueError(f"x must be [M, {w.k}] for a weight of {list(w.shape)}, not {list(x.shape)}")
    if w.format.quantizes_x and x.itemsize == 1:
        raise TypeError(f"grouped_linear quantises x itself, and takes float16 or bfloat16, not {x.dtype}")
    if offs.dtype != torch.int32:
        raise TypeError(f"offs must be int32, not {offs.dtype}; cumsum takes dtype=torch.int32")
    if offs.shape != (w.experts,):
        raise ValueError(f"offs must be [{w.experts}], with the end of each expert's rows, not {list(offs.shape)}")
    operands.require_bias(bias, w, out)
    operands.require_beside(x, {"offs": offs, "the bias": bias})


def _refuse_disorder(offs: Tensor, m: int) -> None:
    """Under emulation, where the host can see them without waiting."""
    if offs.is_cpu and (ends := [0, *offs.tolist(), m]) != sorted(ends):
        raise ValueError(f"offs must never fall, and must lie from 0 to M = {m}; it is {offs.tolist()}")


gemm_for = lru_cache(maxsize=2**14)(GroupedGemm)


def _run(
    x: Tensor,
    weight: Tensor,
    header: str,
    offs: Tensor,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype,
) -> Tensor:
    given, context, m = parse(header), context_of(x.device, EMULATED.get()), len(x)
    _check(x, given, offs, bias, activation, out_dtype)
    operands.require_beside(x, {"the weight": weight})
    require_rows(m, "M")
    _refuse_disorder(offs, m)
    if not m:
        return x.new_empty((0, given.outputs), dtype=out_dtype)
    with context.made_current():
        op, dtypes = activation_named(activation), (x.dtype, out_dtype)
        gemm, address = gemm_for(context, given, dtypes, op, "contiguous", m, mode.is_invariant), context.address
        weight, bias = operands.weight_for(weight, given, gemm.header), operands.bias_for(bias, out_dtype)
        table, out, offs = gemm.new_table(), gemm.new_output(), tensors.contiguous(offs)
        owners = context.empty((m,), (1,), torch.int32) if gemm.by_expert else None
        launcher(OffsetsKernel(context.target, threads_for(given.experts, m)), context)(
            *(address(table), gemm.height, gemm.entries, *context.optional(owners), m, given.experts),
            *(address(offs), address(out), out[0].nbytes // 2),
        )
        return gemm(x, weight, bias, out, owners, Tiles=table)


_operator = torch.library.custom_op("tl_ext::grouped_linear", _run, mutates_args=())


@_operator.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    header: str,
    offs: Tensor,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype,
) -> Tensor:
    _check(x, parse(header), offs, bias, activation, out_dtype)
    return x.new_empty((x.shape[0], parse(header).outputs), dtype=out_dtype)


@torch.library.custom_op("tl_ext::grouped_matmul", mutates_args=())
def _grouped_matmul(a: Tensor, b: Tensor, offs: Tensor, out_dtype: torch.dtype) -> Tensor:
    """By a plain [E, K, N], for the backward pass."""
    packed = pack(b.mT)
    return _run(a, packed._data, packed._header, offs, None, None, out_dtype)


@_grouped_matmul.register_fake
def _(a: Tensor, b: Tensor, offs: Tensor, out_dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[2]), dtype=out_dtype)


class GroupedProduct(Product):
    def __init__(self, weight: Tensor, header: str, bias: Tensor | None, activation: str | None, offs: Tensor) -> None:
        super().__init__(weight, header, bias, activation)
        self.offs = offs

    def forward(self, x: Tensor, weight: Tensor, header: str, bias: Tensor | None) -> Tensor:
        return _operator(x, weight, header, self.offs, bias, None, torch.float32)  # type: ignore[no-any-return]

    def times_plain(self, a: Tensor, plain: Tensor, out: torch.dtype) -> Tensor:
        return _grouped_matmul(a, plain, self.offs, out)  # type: ignore[no-any-return]

    def for_each_row(self, of_weight: Tensor, rows: Tensor) -> Tensor:
        return of_weight[self._owners(rows).clamp(max=len(self.offs) - 1)]

    def for_each_weight(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(len(self.offs) + 1, rows.shape[1]).index_add(0, self._owners(rows), rows)[:-1]

    def _owners(self, rows: Tensor) -> Tensor:
        """E for the rows of none."""
        return torch.searchsorted(self.offs.contiguous(), torch.arange(rows.shape[0], device=rows.device), right=True)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.header, offs, bias, ctx.activation, _ = inputs
    ctx.x_dtype, ctx.emulated = x.dtype, EMULATED.get()
    ctx.save_for_backward(x if ctx.activation or parse(ctx.header).format.gated else None, weight, offs, bias)


@in_remembered_emulation
def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, offs, bias), needs = ctx.saved_tensors, ctx.needs_input_grad
    product = GroupedProduct(weight, ctx.header, bias, ctx.activation, offs)
    gradient = gradient if x is None else product.before_epilogue(gradient, product.sums(x))
    of_x = product.of_x(gradient, ctx.x_dtype).to(ctx.x_dtype) if needs[0] else None
    return of_x, None, None, None, product.of_bias(gradient, needs[4]), None, None


_operator.register_autograd(_backward, setup_context=_remember)
