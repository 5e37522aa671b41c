"""What a matmul kernel is asked to compute."""

from dataclasses import dataclass
from math import prod

from ..intrinsics.emit.emitter import weight_order
from ..intrinsics.isa import FLOAT32_REFUSAL, find_mma
from ..intrinsics.isa.dtypes import BF16, FP16, FP32, DType
from ..intrinsics.isa.targets import Target
from ..intrinsics.layout.banks import VECTOR_BYTES

MAX_EXTENT = 2**31 - 2**12
"""Rows and columns are counted in 32 bits, up to the end of the last tile. Offsets are not limited."""
MAX_ELEMENTS = 2**40


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    dtype: DType
    out: DType
    accum: DType
    a_transposed: bool
    b_transposed: bool
    k_pack: int
    b_preshuffle: bool
    b_g2l_load: bool
    target: Target

    def __post_init__(self) -> None:
        for name, extent in zip("MNK", (self.m, self.n, self.k), strict=True):
            if not 1 <= extent <= MAX_EXTENT:
                raise ValueError(f"{name} must be from 1 to {MAX_EXTENT}, not {extent}")
        if self.k_pack not in (1, 2):
            raise ValueError(f"k_pack must be 1 or 2, not {self.k_pack}")
        if self.b_g2l_load and not self.b_preshuffle:
            raise ValueError("b_g2l_load needs b_preshuffle=True, and a B from shuffle_weight")
        if self.dtype is FP32:
            raise ValueError(FLOAT32_REFUSAL)
        find_mma(self.target, "warp", self.dtype, self.accum)
        outputs = dict.fromkeys((self.accum, FP16, BF16, FP32))
        if self.out not in outputs:
            raise ValueError(f"out_dtype must be one of {', '.join(map(str, outputs))} here, not {self.out}")
        if self.largest > MAX_ELEMENTS:
            raise ValueError(f"a tensor may have {MAX_ELEMENTS} elements, and one here has {self.largest}")

    @property
    def a_shape(self) -> tuple[int, ...]:
        return (self.k, self.m) if self.a_transposed else (self.m, self.k)

    @property
    def b_shape(self) -> tuple[int, ...]:
        if self.b_preshuffle:
            return weight_order(self.target, self.dtype, self.k_pack, self.b_transposed).shape(self.n, self.k)
        return (self.n, self.k) if self.b_transposed else (self.k, self.n)

    @property
    def c_shape(self) -> tuple[int, ...]:
        return self.m, self.n

    @property
    def largest(self) -> int:
        """The elements of the largest tensor."""
        return max(map(prod, (self.a_shape, self.b_shape, self.c_shape)))

    @property
    def rows_are_aligned(self) -> bool:
        """Whether both operands' rows are whole 16-byte vectors."""
        return all(shape[-1] * self.dtype.itemsize % VECTOR_BYTES == 0 for shape in (self.a_shape, self.b_shape))
