"""What a packed weight's bytes mean. Files, state dicts and pickles all hold it as JSON."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

from ..intrinsics.isa import Target, as_dtype
from ..intrinsics.layout import VECTOR_BYTES, Preshuffle

if TYPE_CHECKING:
    from .base import WeightFormat


@dataclass(frozen=True)
class Header:
    format: "WeightFormat"
    n: int
    k: int
    dtype: str
    """Of the weight before it was quantised."""
    stored: str = ""
    """Of its elements now. `on` sets it, and the layout."""
    layout: str = ""
    """The rows and columns of a block, and its kind."""
    columns: int = 0
    """How many are stored, if they are not in the order of K, and else 0."""
    excess: str = ""
    """What a bfloat16 weight does if it is multiplied in float16, such as "overflows". It follows from the bytes."""

    @property
    def version(self) -> int:
        return 2 if self.format.scheme else 1

    @property
    def fields(self) -> dict[str, Any]:
        """Those that are stored."""
        format, plain = self.format, {name: getattr(self, name) for name in ("n", "k", "dtype", "layout", "version")}
        more = {"scheme": format.scheme, "stored": self.stored, "group": format.group, "zeros": format.zeros}
        return plain | more | {"columns": self.columns} if format.scheme else plain

    @cached_property
    def text(self) -> str:
        return json.dumps(self.fields | ({"excess": self.excess} if self.excess else {}))

    @property
    def depth(self) -> int:
        """The K that is stored."""
        return self.columns or self.k

    @property
    def order(self) -> Preshuffle:
        return self.format.layouts(self.stored)[self.layout]

    @cached_property
    def sections(self) -> tuple[slice, slice, slice]:
        """The bytes of the values, the scales and the columns. Each starts at a whole vector."""
        word = 4 if self.format.decodes else as_dtype(self.stored).itemsize
        values = prod(self.order.shape(self.n, self.depth)) * word
        scales = values + prod(self.format.scales_shape(self.n, self.depth)) * self.format.scale.itemsize
        columns = scales + -scales % VECTOR_BYTES
        return slice(0, values), slice(values, scales), slice(columns, columns + 4 * self.columns)

    @property
    def nbytes(self) -> int:
        return int(self.sections[-1].stop)

    def on(self, target: Target) -> "Header":
        """As that target reads the weight. Refuses one that cannot multiply it."""
        format = self.format
        stored = f"int{format.bits}" if format.decodes else str(format.operand_on(target, as_dtype(self.dtype)))
        return replace(self, stored=stored, layout=format.layout_on(target, stored)[0])

    def cast(self, dtype: str) -> "Header":
        """For the same weight in another 16-bit dtype."""
        format = self.format.of(dtype, self.format.group, self.format.zeros)
        return replace(self, format=format, dtype=dtype, stored=self.stored if format.converts else dtype)

    def with_zeros(self, zeros: bool = True) -> "Header":
        return replace(self, format=replace(self.format, zeros=zeros))
