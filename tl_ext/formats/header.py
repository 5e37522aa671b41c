"""What a packed weight's bytes mean. Files, state dicts and pickles all hold it as JSON."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from ..intrinsics.isa import Target, as_dtype
from ..intrinsics.layout import VECTOR_BYTES, Preshuffle

if TYPE_CHECKING:
    from .base import WeightFormat


GATED_RUNS = 8, 2
"""On NVIDIA and on AMD: a distance between two of the weight's rows whose sums one thread holds."""
_EXPERT_ALIGNMENT = 256


class Sections(NamedTuple):
    """The bytes of one matrix, in their order. Each starts at a whole vector."""

    values: slice
    scales: slice
    columns: slice
    row_scales: slice
    input_scale: slice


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
    """What its values do if they are multiplied in float16, such as "overflows". It follows from the bytes."""
    static: bool = False
    """Whether it holds the scale by which x is quantised."""
    experts: int = 0
    """The length of a first axis before N and K, if it has one."""

    @property
    def version(self) -> int:
        if self.static or self.experts or self.format.gated:
            return 4
        return self.format.since if self.format.scheme else 1

    @property
    def fields(self) -> dict[str, Any]:
        """Those that are stored."""
        format, found = self.format, {name: getattr(self, name) for name in ("n", "k", "dtype", "layout", "version")}
        if self.version >= 2:
            found |= {"scheme": format.scheme, "stored": self.stored, "group": format.group, "zeros": format.zeros}
            found |= {"columns": self.columns}
        if self.version >= 4:
            found |= {"static": self.static, "gated": format.gated, "experts": self.experts}
        return found

    @cached_property
    def text(self) -> str:
        return json.dumps(self.fields | ({"excess": self.excess} if self.excess else {}))

    @property
    def depth(self) -> int:
        """The K that is stored."""
        return self.columns or self.k

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.experts, self.n, self.k)[not self.experts :]

    @property
    def outputs(self) -> int:
        """The columns of `linear`'s result."""
        return self.n // self.format.halves

    @property
    def rows(self) -> int:
        """The N that is stored."""
        return self.n + -self.n % (2 * self.format.gated or 1)

    @property
    def matrix(self) -> "Header":
        """Of one expert's rows, as they are stored."""
        return replace(self, n=self.rows, experts=0)

    @property
    def part(self) -> "Header":
        """Of one expert, or of its gate or its up, as a weight of its own."""
        return replace(self, format=replace(self.format, gated=0), n=self.outputs, experts=0)

    @cached_property
    def order(self) -> Preshuffle:
        return self.format.layout_on(self.format.layouts(self.stored)[self.layout], self.stored)[1]

    @cached_property
    def sections(self) -> Sections:
        format, found = self.format, [slice(0, 0)]
        word = 4 if format.decodes else as_dtype(self.stored).itemsize
        values = prod(self.order.shape(self.rows, self.depth)) * word
        scales = prod(format.scales_shape(self.rows, self.depth)) * format.scale.itemsize
        for size in values, scales, 4 * self.columns, 4 * self.rows * format.has_row_scales, 4 * self.static:
            start = found[-1].stop + -found[-1].stop % VECTOR_BYTES
            found.append(slice(start, start + size))
        return Sections(*found[1:])

    @property
    def stride(self) -> int:
        """The bytes from one expert to the next, or of all if there are none."""
        end: int = self.sections[-1].stop
        return end + -end % (_EXPERT_ALIGNMENT if self.experts else VECTOR_BYTES)

    def reach(self, section: str) -> slice:
        """From its start in the first expert to its end in the last."""
        first: slice = getattr(self.sections, section)
        return slice(first.start, first.stop + self.nbytes - self.stride)

    @property
    def nbytes(self) -> int:
        return self.stride * (self.experts or 1)

    def on(self, target: Target) -> "Header":
        """As that target reads the weight. Refuses one that cannot multiply it."""
        stored = self.format.stored_on(target, self.dtype)
        format = replace(self.format, gated=GATED_RUNS[target.is_amd]) if self.format.gated else self.format
        return replace(self, format=format, stored=stored, layout=format.layout_on(target, stored)[0])

    def cast(self, dtype: str) -> "Header":
        """For the same weight in another 16-bit dtype."""
        format = replace(self.format, scale=self.format.of(dtype, self.format.group).scale)
        return replace(self, format=format, dtype=dtype, stored=self.stored if format.converts else dtype)

    def with_zeros(self, zeros: bool = True) -> "Header":
        return replace(self, format=replace(self.format, zeros=zeros))

    def with_up(self) -> "Header":
        """From that of a gate, in its layout."""
        run = GATED_RUNS[self.format.layouts(self.stored)[self.layout].is_amd]
        return replace(self, format=replace(self.format, gated=run), n=2 * self.n)
