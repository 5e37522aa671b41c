"""The ways in which a weight can be quantised."""

from dataclasses import dataclass
from functools import cache

from .intrinsics.isa import find_mma, mmas_on
from .intrinsics.isa.dtypes import BF16, E4M3, E4M3FNUZ, FP16, FP32, INT8, DType
from .intrinsics.isa.targets import Target
from .intrinsics.layout.preshuffle import Nibbles, contiguous_k, nibble_blocks, renumbered

SCHEMES = {
    "w4a16": (FP16, BF16),
    "w8a8_int8": (INT8,),
    "w8a8_fp8": (E4M3, E4M3FNUZ),
    "w8a8_fp8_block": (E4M3, E4M3FNUZ),
}
"""Each with the dtypes in which tensor cores may multiply it."""

GROUPS = 128, 64, 32
"""Of a packed int4 weight. It holds any other as a run of these."""
BLOCK = 128
LARGEST = {INT8: 127, E4M3: 448, E4M3FNUZ: 224}
"""What a group's largest magnitude is scaled to. Both fp8 formats then get the same bits."""
SMALLEST_MAGNITUDE = 2.0**-100
"""A group of zeros is scaled as if this were its largest."""
MAGIC = {FP16: (0x6400, 1024), BF16: (0x4300, 128)}
"""The bits and the value of the number whose last place is 1. With an int4 code in its low bits, it is their sum."""
LARGE_SCALE = 2**18
"""An int4 weight with a scale this large stores its zero points even if all are 8. See `FusedInt4Product`."""
SMALL_SCALE = 2.0**-103
"""So does one with a smaller scale than this, in a group that is not all zeros."""


@dataclass(frozen=True)
class Format:
    """What a kernel knows of a quantised weight."""

    scheme: str
    group: int = 0
    """The columns that share a scale, or 0 for a whole row."""
    has_zeros: bool = False
    """Whether each scale has a zero point beside it."""
    scale: DType = FP32

    def __str__(self) -> str:
        details = f" {self.scale} groups of {self.group}" + " with zeros" * self.has_zeros
        return self.scheme + details * (self.bits == 4)

    @property
    def bits(self) -> int:
        return 4 if self.scheme == "w4a16" else 8

    def scales_shape(self, n: int, k: int) -> tuple[int, ...]:
        """Those of int4 lie in blocks of 16 rows."""
        if not self.group:
            return (n,)
        groups = (k + self.group - 1) // self.group
        return (
            ((n + 15) // 16, groups, 16 * (1 + self.has_zeros))
            if self.bits == 4
            else ((n + BLOCK - 1) // BLOCK, groups)
        )


def require_scheme(scheme: object) -> None:
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}")


def operand_on(target: Target, scheme: str) -> DType:
    """The first dtype in which the target multiplies a scheme."""
    native = {row.dtype for row in mmas_on(target, "warp")}
    able = {name: dtype for name, dtypes in SCHEMES.items() for dtype in reversed(dtypes) if dtype in native}
    if scheme not in able:
        raise ValueError(f"{target} has no instruction for {scheme}; it has {', '.join(able)}")
    return able[scheme]


@cache
def int4_order(target: Target) -> Nibbles:
    """The weight is the instruction's first operand. On NVIDIA K stays in order, as wgmma reads the activation."""
    atom = find_mma(target, "warp", FP16).a
    assert atom is not None
    fragment = atom.tile(32 // atom.size("reg"), along="col", by="reg")
    return nibble_blocks(renumbered(fragment, contiguous_k(fragment, 2)) if target.is_amd else fragment)
