"""What a matmul kernel is asked to compute."""

from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

from ..intrinsics.emit._tilelang import Expr
from ..intrinsics.isa import FLOAT32_REFUSAL, find_mma, weight_order
from ..intrinsics.isa.dtypes import BF16, FP16, FP32, DType
from ..intrinsics.isa.targets import Target
from ..schemes import Format, int4_order

MAX_EXTENT = 2**31 - 2**12
"""Rows and columns are counted in 32 bits, up to the end of the last tile. Offsets are not limited."""
MAX_ELEMENTS = 2**40

Way = Literal["streamed", "resident", "direct"]
"""How an operand reaches the tensor cores."""


class Shape(NamedTuple):
    """Ints or, inside a kernel that serves every shape, run-time values."""

    m: Expr
    n: Expr
    k: Expr
    batches: Expr = 1

    def require_within_limits(self) -> None:
        for name, extent in zip(("M", "N", "K", "the batch"), self, strict=True):
            if not 1 <= extent <= MAX_EXTENT:
                raise ValueError(f"{name} must be from 1 to {MAX_EXTENT}, not {extent}")
        if (largest := prod(sorted(self[:3])[1:]) * self.batches) > MAX_ELEMENTS:
            raise ValueError(f"a tensor may have {MAX_ELEMENTS} elements, and one here has {largest}")


@dataclass(frozen=True)
class Problem:
    """All but the shape."""

    target: Target
    dtype: DType
    out: DType
    accum: DType
    a_transposed: bool = False
    b_transposed: bool = True
    k_pack: int = 1
    b_preshuffle: bool = False
    staging: tuple[Way, Way] = "streamed", "streamed"
    resident_k: int = 0
    """K, if an operand is resident."""
    rows_are_aligned: bool = True
    """Whether both operands' rows are whole 16-byte vectors."""
    format: Format | None = None
    """Of a quantised B, which is preshuffled."""

    def __post_init__(self) -> None:
        if self.k_pack not in (1, 2):
            raise ValueError(f"k_pack must be 1 or 2, not {self.k_pack}")
        if self.staging[1] == "direct" and not self.b_preshuffle:
            raise ValueError("b_g2l_load needs b_preshuffle=True and a B from shuffle_weight, as does a direct B")
        if self.dtype is FP32:
            raise ValueError(FLOAT32_REFUSAL)
        find_mma(self.target, "warp", self.dtype, self.accum)
        outputs = dict.fromkeys((self.accum, FP16, BF16, FP32))
        if self.out not in outputs:
            raise ValueError(f"out_dtype must be one of {', '.join(map(str, outputs))} here, not {self.out}")

    @property
    def group(self) -> int:
        """The columns of K after which the scales change, or 0 if they never do."""
        return self.format.group if self.format else 0

    @property
    def is_int4(self) -> bool:
        return self.format is not None and self.format.bits == 4

    def operand_shapes(self, shape: Shape) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        """Of one A and one B."""
        m, n, k, _ = shape
        a = (k, m) if self.a_transposed else (m, k)
        if self.is_int4:
            return a, int4_order(self.target).shape(n, k)
        if self.b_preshuffle:
            return a, weight_order(self.target, self.dtype, self.k_pack, self.b_transposed).shape(n, k)
        return a, (n, k) if self.b_transposed else (k, n)
