"""What a packed weight's bytes mean. Files, state dicts and pickles all hold it as this JSON."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from math import prod

from ..intrinsics.emit.emitter import weight_order
from ..intrinsics.isa import find_mma, mmas_on
from ..intrinsics.isa.dtypes import BF16, FP8, FP16, INT8, DType, as_dtype
from ..intrinsics.isa.targets import TARGETS, Target
from ..intrinsics.layout.preshuffle import Preshuffle

VERSION = 1
DTYPES = FP16, BF16, INT8, *FP8


def operand_dtype(dtype: object, what: str) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in map(str, DTYPES):
        raise TypeError(
            f"{what} must be float16, bfloat16, int8 or fp8, not {name}; convert it with .to(torch.bfloat16)"
        )
    return as_dtype(name)


def layout_on(target: Target, dtype: DType) -> str:
    """Refuses a dtype that the target cannot multiply."""
    find_mma(target, "warp", dtype)
    return _name(weight_order(target, dtype, 1, True))


def _name(order: Preshuffle) -> str:
    return f"{order.rows}x{order.cols}" + " swizzled" * bool(order.swizzle)


@lru_cache
def _orders(dtype: DType) -> dict[str, Preshuffle]:
    able = (target for target in TARGETS.values() if any(row.dtype is dtype for row in mmas_on(target, "warp")))
    return {_name(order): order for order in (weight_order(target, dtype, 1, True) for target in able)}


@dataclass(frozen=True)
class Header:
    n: int
    k: int
    dtype: str
    layout: str
    """The rows and columns of a block, and whether it is swizzled."""
    version: int = VERSION

    @cached_property
    def text(self) -> str:
        return json.dumps(asdict(self))

    @property
    def order(self) -> Preshuffle:
        return _orders(as_dtype(self.dtype))[self.layout]

    @property
    def nbytes(self) -> int:
        return prod(self.order.shape(self.n, self.k)) * as_dtype(self.dtype).itemsize

    def on(self, target: Target) -> "Header":
        return replace(self, layout=layout_on(target, as_dtype(self.dtype)))


@lru_cache(maxsize=1024)
def parse(text: str) -> Header:
    try:
        fields = json.loads(text)
        version = fields["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"this is not the header of a packed weight: {text[:100]!r}") from None
    if type(version) is int and version > VERSION:
        raise ValueError(f"the weight has format version {version}, and this tl-ext reads up to {VERSION}; upgrade it")
    kinds = {name: type(value) for name, value in fields.items()}
    if kinds != Header.__annotations__ or version < 1 or min(fields["n"], fields["k"]) < 0:
        raise ValueError(f"the header of a packed weight is damaged: {text[:200]}")
    header = Header(**fields)
    if header.dtype not in map(str, DTYPES) or header.layout not in _orders(as_dtype(header.dtype)):
        raise ValueError(f"no packed weight has the dtype {header.dtype!r} in the layout {header.layout!r}")
    return header
