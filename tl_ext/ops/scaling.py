"""What a quantised weight asks of an activation, and how one gets there."""

from dataclasses import dataclass
from math import prod

import torch

from ..intrinsics.isa import require_native
from ..intrinsics.isa.dtypes import DType, as_dtype
from ..intrinsics.layout.banks import VECTOR_BYTES
from ..intrinsics.layout.bits import ceil_div
from ..kernels.activations import Preparation
from ..schemes import SCHEMES, operand_on
from ..weights.header import Header, QuantisedHeader
from .build import Run, built
from .place import Place

Tensor = torch.Tensor
_HALVES = torch.float16, torch.bfloat16


def require_dtypes(header: Header, x: torch.dtype, out: torch.dtype) -> None:
    if header.format is None:
        if x != getattr(torch, header.dtype):
            raise TypeError(f"x must have the weight's dtype, {header.dtype}, not {x}")
        return
    scheme = header.format.scheme
    allowed = dict.fromkeys((*_HALVES, *(getattr(torch, dtype.storage) for dtype in SCHEMES[scheme])))
    if x not in allowed:
        raise TypeError(f"a {scheme} weight takes an x of {' or '.join(map(str, allowed))}, not {x}")
    if not out.is_floating_point:
        raise ValueError(f"a {scheme} weight gives floats, so out_dtype cannot be {out}")


def require_fit(header: Header, x: torch.dtype, remedy: str = "pass x.bfloat16()") -> None:
    """An int4 weight is multiplied in x's dtype."""
    if isinstance(header, QuantisedHeader) and header.excess and x == torch.float16:
        raise ValueError(
            f"a group of this bfloat16 int4 weight {header.excess} float16, in which a float16 x is multiplied; "
            f"{remedy}"
        )


def check_scale(header: Header, x: Tensor, scale: Tensor | None) -> None:
    """That x has one exactly if it is quantised."""
    if scale is None:
        if header.format and x.itemsize == 1:
            raise ValueError(f"a {x.dtype} x needs its x_scale; or pass a 16-bit x, which is quantised for you")
        return
    if header.format is None or x.itemsize != 1:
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


def operand_of(header: Header, place: Place, x: torch.dtype) -> DType:
    """The dtype that the tensor cores get."""
    if header.format is None or header.format.bits == 4:
        return as_dtype(x)
    operand = operand_on(place.target, header.format.scheme)
    require_native(place.target, as_dtype(x))
    return operand


def preparation_of(header: Header, place: Place, x: torch.dtype) -> Preparation | None:
    """The kernel that x must pass first."""
    if not isinstance(header, QuantisedHeader):
        return None
    if header.columns:
        return Preparation(place.target, as_dtype(x), as_dtype(x))
    operand = operand_of(header, place, x)
    return None if operand is as_dtype(x) else Preparation(place.target, as_dtype(x), operand, header.group)


@dataclass(frozen=True, eq=False)
class Scaling:
    """For one shape and dtype of x."""

    header: QuantisedHeader
    place: Place
    m: int
    groups: int
    prepare: Run | None
    operand: torch.dtype

    @classmethod
    def of(cls, header: QuantisedHeader, place: Place, m: int, x: torch.dtype) -> "Scaling":
        preparation, groups = preparation_of(header, place, x), ceil_div(header.k, header.group or header.k)
        operand = getattr(torch, operand_of(header, place, x).storage)
        return cls(header, place, m, groups, built(preparation, place) if preparation else None, operand)

    def __call__(self, x: Tensor, row: int, weight: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The product's A, and its scales as [M, groups]. x's rows are `row` elements apart."""
        header, place, m = self.header, self.place, self.m
        if self.prepare is None:
            return x, None if scale is None else scale.resolve_neg().reshape(-1, self.groups).expand(m, -1)
        length = header.depth + -header.depth % (VECTOR_BYTES // self.operand.itemsize)
        a = place.empty((m, length), (length, 1), self.operand)
        scale = None if header.columns else place.empty((m, self.groups), (1, m), torch.float32)
        side = place.address(weight, header.sections[2]) if scale is None else place.address(scale)
        self.prepare(place.address(x), place.address(a), side, m, header.k, length // 8, ceil_div(row, 8))
        return a, scale

    def arguments(self, weight: Tensor, scale: Tensor | None) -> tuple[object, ...]:
        """The product's last."""
        of_weight = self.place.address(weight, self.header.sections[1])
        return (of_weight,) if scale is None else (of_weight, self.place.address(scale), *scale.stride())
