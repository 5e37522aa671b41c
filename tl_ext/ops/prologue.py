"""What a quantised weight asks of an activation, and how one gets there."""

from math import prod

import torch
from torch import Tensor

from ..formats import Header
from ..intrinsics.isa import as_dtype
from ..intrinsics.layout import VECTOR_BYTES, ceil_div
from ..kernels.activations import PrologueKernel
from ..runtime import DeviceContext, launcher

HALVES = torch.float16, torch.bfloat16


def require_dtypes(header: Header, x: torch.dtype, out: torch.dtype) -> None:
    format = header.format
    if not format.converts and x != getattr(torch, header.dtype):
        raise TypeError(f"x must have the weight's dtype, {header.dtype}, not {x}")
    if x not in (allowed := dict.fromkeys((*HALVES, *(getattr(torch, dtype.storage) for dtype in format.dtypes)))):
        raise TypeError(f"a {format.scheme} weight takes an x of {' or '.join(map(str, allowed))}, not {x}")
    if (format.scheme or format.gated) and not out.is_floating_point:
        raise ValueError(f"a {format.scheme or 'gated'} weight gives floats, so out_dtype cannot be {out}")


def require_fit(header: Header, x: torch.dtype, remedy: str = "pass x.bfloat16()") -> None:
    """A decoded weight is multiplied in x's dtype."""
    if header.excess and x == torch.float16:
        raise ValueError(
            f"a group of this {header.dtype} {header.stored} weight {header.excess} float16, in which a float16 x is "
            f"multiplied; {remedy}"
        )


def check_scale(header: Header, x: Tensor, scale: Tensor | None) -> None:
    """That x has one exactly if it is quantised."""
    if scale is None:
        if header.format.quantizes_x and x.itemsize == 1:
            raise ValueError(f"a {x.dtype} x needs its x_scale; or pass a 16-bit x, which is quantised for you")
        return
    if not header.format.quantizes_x or x.itemsize != 1:
        raise ValueError("x_scale is for an int8 or fp8 x and a w8a8 weight from tl_ext.quantize or an importer")
    if scale.dtype != torch.float32:
        raise TypeError(f"x_scale must be float32, not {scale.dtype}")
    if scale.device != x.device:
        raise ValueError(f"x is on {x.device}, and x_scale on {scale.device}")
    rows, m = tuple(x.shape[:-1]), prod(x.shape[:-1])
    if group := header.format.group:
        allowed = [(m, ceil_div(header.k, group)), (*rows, ceil_div(header.k, group))]
    else:
        allowed = [(), (1,), (m,), (m, 1), (1, 1), rows, (*rows, 1)]
    if not any(len(shape) == scale.dim() and shape == tuple(scale.shape) for shape in allowed):
        wanted = list(allowed[0]) if group else f"a scalar, [{m}] or [{m}, 1]"
        raise ValueError(f"x_scale must be {wanted} for {header.format.scheme}, not {list(scale.shape)}")


def is_by_expert(header: Header) -> bool:
    """Whether each expert wants x in a form of its own."""
    return bool(header.experts and (header.columns or header.static))


def prologue_kernel(
    header: Header, context: DeviceContext, x: torch.dtype, by_expert: bool = False
) -> PrologueKernel | None:
    """The one that x must pass first, to be quantised or to have its columns gathered."""
    dtype, operand = as_dtype(x), header.format.operand_on(context.target, as_dtype(x))
    group = header.format.group * header.format.quantizes_x
    kernel = PrologueKernel(context.target, dtype, operand, group, header.static, by_expert or is_by_expert(header))
    return kernel if header.columns or operand is not dtype else None


class Prologue:
    """For a quantised weight, and one shape and dtype of x."""

    def __init__(
        self,
        header: Header,
        context: DeviceContext,
        m: int,
        x: torch.dtype,
        by_expert: bool = False,
        waits: bool = True,
    ) -> None:
        self._context, self._m, kernel = context, m, prologue_kernel(header, context, x, by_expert)
        self._groups = ceil_div(header.k, header.format.group or header.k)
        self._gathers, section = bool(header.columns), "columns" if header.columns else "input_scale"
        self._in_weight = header.reach(section) if header.columns or header.static else None
        operand = getattr(torch, kernel.operand.storage) if kernel else x
        length = header.depth + -header.depth % (VECTOR_BYTES // operand.itemsize)
        self._a, self._scales = ((m, length), (length, 1), operand), ((m, self._groups), (1, m), torch.float32)
        self._k, self._vectors, self._stride = header.k, length // 8, header.stride // VECTOR_BYTES
        self._waits = int(waits)
        self.run = launcher(kernel, context) if kernel else None

    def __call__(
        self,
        x: Tensor,
        row: int,
        weight: Tensor,
        scale: Tensor | None = None,
        owners: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The GEMM's A, and its scales as [M, groups]. x's rows are `row` elements apart.

        By expert, each of A's rows has one of the `owners`, and may come from one of the `tokens`.
        """
        if self.run is None:
            return x, None if scale is None else scale.resolve_neg().reshape(-1, self._groups).expand(self._m, -1)
        empty, address = self._context.empty, self._context.address
        a = empty(*self._a)
        given = self._context.address_in(weight, self._in_weight) if self._in_weight else 0
        scales = 0 if self._gathers else address(scale := empty(*self._scales))
        more = () if owners is None else (address(owners), self._stride, *self._context.optional(tokens))
        sizes = self._m, self._k, self._vectors, (row + 7) // 8
        self.run(address(x), address(a), given, scales, *sizes, self._waits, *more)
        return a, scale
