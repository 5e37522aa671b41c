"""How an operand's tile is stored."""

from dataclasses import dataclass
from functools import cache
from math import prod

import tilelang.language as T

from ..isa.dtypes import DType, as_dtype
from ..layout.preshuffle import Preshuffle
from ..layout.swizzle import Swizzle
from ._tilelang import Expr
from .view import View


@dataclass(frozen=True)
class Operand:
    """A tile of `extent` rows (of M or N) by `depth` columns (of K), stored that way, transposed, or in an `order`."""

    name: str
    dtype: DType
    extent: int
    depth: int
    k_major: bool
    order: Preshuffle | None = None

    @property
    def axis(self) -> int:
        """That of the product, M or N, along which it extends."""
        return "AB".index(self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.order:
            return self.order.shape(self.extent, self.depth)
        return self.index(self.extent, self.depth)

    @property
    def is_swizzled(self) -> bool:
        """Whether the order itself is, so that a shared tile is a plain copy."""
        return self.order is not None and self.order.swizzle is not None

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def index(self, mn: Expr, k: Expr) -> tuple[Expr, ...]:
        if self.order:
            return self.order.index(mn, k)
        return (mn, k) if self.k_major else (k, mn)

    def corner(self, mn: Expr, k: Expr) -> tuple[Expr, ...]:
        """Where tile number (mn, k) starts in the whole tensor."""
        numbers = (mn, k) if self.k_major else (k, mn)
        return *(number * size for number, size in zip(numbers, self.shape, strict=False)), *[0] * (len(self.shape) - 2)

    def view(self, source: object) -> View:
        view = View.of(source, self.shape, f"the tile of {self.name}")
        if as_dtype(view.dtype).storage != self.dtype.storage:
            raise TypeError(f"the tile of {self.name} must be {self.dtype.storage}, not {view.dtype}")
        if self.order and tuple(view.buffer.shape[2 - len(self.shape) :]) != self.shape[2:]:
            raise ValueError(f"a preshuffled {self.name} has blocks of {self.shape[2:]}, unlike {view.buffer.shape}")
        return view


@cache
def tile_layout(shape: tuple[int, ...], swizzle: Swizzle | None) -> T.Layout:
    """For `T.annotate_layout`; leading axes stay in place. Equal layouts are one object, so they can be repeated."""
    if swizzle is None:
        return T.Layout(shape, lambda *indices: list(indices))
    return T.Layout(shape, lambda *indices: [*indices[:-2], *swizzle.split(*indices[-2:])])
