"""What a packed weight's bytes mean. Files, state dicts and pickles all hold it as JSON, sealed."""

import json
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any, Self

from ..intrinsics.isa import find_mma, mmas_on, weight_order
from ..intrinsics.isa.dtypes import BF16, FP8, FP16, FP32, INT8, DType, as_dtype
from ..intrinsics.isa.targets import TARGETS, Target
from ..intrinsics.layout.banks import VECTOR_BYTES
from ..intrinsics.layout.preshuffle import Preshuffle
from ..schemes import BLOCK, GROUPS, SCHEMES, Format, int4_order, operand_on

VERSION = 2
"""Of a quantised weight in memory. A plain one has 1."""
STORED_VERSION = 3
DTYPES = FP16, BF16, INT8, *FP8
INT4 = "int4"


def operand_dtype(dtype: object, what: str) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in map(str, DTYPES):
        raise TypeError(
            f"{what} must be float16, bfloat16, int8 or fp8, not {name}; convert it with .to(torch.bfloat16)"
        )
    return as_dtype(name)


def layout_on(target: Target, stored: str) -> str:
    """Refuses a dtype that the target cannot multiply."""
    if stored != INT4:
        find_mma(target, "warp", as_dtype(stored))
    return _named_order(target, stored)[0]


def _named_order(target: Target, stored: str) -> tuple[str, Preshuffle]:
    order = int4_order(target) if stored == INT4 else weight_order(target, stored, 1, True)
    kind = (" runs" if target.is_amd else " fragments") if stored == INT4 else " swizzled" * bool(order.swizzle)
    return f"{order.rows}x{order.cols}{kind}", order


@lru_cache
def _orders(stored: str) -> dict[str, Preshuffle]:
    able = (t for t in TARGETS.values() if stored in (INT4, *(str(row.dtype) for row in mmas_on(t, "warp"))))
    return dict(_named_order(target, stored) for target in able)


@dataclass(frozen=True)
class Header:
    """Of a weight that is not quantised."""

    n: int
    k: int
    dtype: str
    layout: str
    """The rows and columns of a block, and its kind."""
    version: int

    @property
    def fields(self) -> dict[str, Any]:
        """Those that are stored."""
        return asdict(self)

    @cached_property
    def text(self) -> str:
        return json.dumps({name: value for name, value in asdict(self).items() if (name, value) != ("excess", "")})

    @property
    def format(self) -> Format | None:
        return None

    @property
    def depth(self) -> int:
        """The K that is stored."""
        return self.k

    @property
    def order(self) -> Preshuffle:
        return _orders(self.dtype)[self.layout]

    @property
    def nbytes(self) -> int:
        return prod(self.order.shape(self.n, self.k)) * as_dtype(self.dtype).itemsize

    def on(self, target: Target) -> Self:
        return replace(self, layout=layout_on(target, self.dtype))

    def _exists(self) -> bool:
        return self.dtype in map(str, DTYPES) and self.layout in _orders(self.dtype)


@dataclass(frozen=True)
class QuantisedHeader(Header):
    """Its `dtype` is that of the weight before it was quantised, and for int4 that of its scales."""

    scheme: str
    stored: str
    group: int
    zeros: bool
    columns: int
    """How many are stored, if they are not in the order of K, and else 0."""
    excess: str = ""
    """What a bfloat16 int4 weight does in float16, such as "overflows". It follows from the bytes."""

    @property
    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "excess"}

    @cached_property
    def format(self) -> Format:
        return Format(self.scheme, self.group, self.zeros, as_dtype(self.dtype) if self.stored == INT4 else FP32)

    @property
    def depth(self) -> int:
        return self.columns or self.k

    @property
    def order(self) -> Preshuffle:
        return _orders(self.stored)[self.layout]

    @cached_property
    def sections(self) -> tuple[slice, slice, slice]:
        """The bytes of the values, the scales and the columns. Each starts at a whole vector."""
        values = prod(self.order.shape(self.n, self.depth)) * (4 if self.stored == INT4 else 1)
        scales = values + prod(self.format.scales_shape(self.n, self.depth)) * self.format.scale.itemsize
        columns = scales + -scales % VECTOR_BYTES
        return slice(0, values), slice(values, scales), slice(columns, columns + 4 * self.columns)

    @property
    def nbytes(self) -> int:
        return int(self.sections[-1].stop)

    def on(self, target: Target) -> Self:
        stored = INT4 if self.stored == INT4 else str(operand_on(target, self.scheme))
        return replace(self, stored=stored, layout=layout_on(target, stored))

    def _exists(self) -> bool:
        if self.scheme == "w4a16":
            fits = self.stored == INT4 and self.group in GROUPS and self.dtype in map(str, SCHEMES[self.scheme])
            fits = fits and self.depth >= self.k and self.columns % self.group == 0
        else:
            fits = self.stored in map(str, SCHEMES.get(self.scheme, ())) and self.dtype in map(str, (FP16, BF16, FP32))
            fits &= (self.group, self.zeros, self.columns) == (BLOCK * self.scheme.endswith("block"), False, 0)
        return fits and self.layout in _orders(self.stored)


def fields_of(text: str) -> dict[str, Any]:
    try:
        found: dict[str, Any] = json.loads(text)
        version = found["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"this is damaged, or not the header of a packed weight: {text[:100]!r}") from None
    if type(version) is int and version > STORED_VERSION:
        raise ValueError(
            f"the weight has format version {version}, and this tl-ext reads up to {STORED_VERSION}; upgrade it"
        )
    return found


@lru_cache(maxsize=1024)
def parse(text: str) -> Header:
    """Of a weight in memory, or of one that was stored before version 3."""
    found = fields_of(text)
    version = found["version"]
    kind, found = (Header, found) if version == 1 else (QuantisedHeader, {"excess": ""} | found)
    types = {name: type(value) for name, value in found.items()}
    if (
        types != {field.name: field.type for field in fields(kind)}
        or version not in (1, 2)
        or min(found["n"], found["k"]) < 0
    ):
        raise ValueError(f"the header of a packed weight is damaged: {text[:200]}")
    header = kind(**found)
    if not header._exists():
        raise ValueError(
            f"no packed weight has the dtype {header.dtype!r} in the layout {header.layout!r}: {text[:200]}"
        )
    return header
