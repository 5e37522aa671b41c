"""The choices that do not follow from a problem."""

from dataclasses import dataclass
from typing import Literal

from ..intrinsics.emit.emitter import positive_ints

_SCHEDULES = "persistent", "tiled"


@dataclass(frozen=True, kw_only=True)
class Config:
    """Overrides parts of `tl_matmul`'s configuration. A field left out is chosen for you."""

    schedule: Literal["persistent", "tiled"] | None = None
    """The persistent one has warps with roles of their own, on sm_90a and sm_100a. The tiled one runs anywhere."""
    tile: tuple[int, int, int] | None = None
    """A block's (M, N, K)."""
    warps: tuple[int, int] | None = None
    """The multiplying warps along M and N. The persistent schedule takes them in fours along M."""
    stages: int | None = None
    """The tiles of each streamed operand that shared memory holds, at least 2."""
    panel: int | None = None
    """Blocks walk down this many rows of tiles before they move across, so that they share operands in L2."""
    blocks: int | None = None
    """The most blocks to launch, when persistent or with a resident operand. Each resident panel has at least one."""
    tma: bool = True
    """False makes threads do all the copying, which is slow but easier to debug."""
    fast_accum: bool = False
    """Leaves fp8 sums in the tensor cores' accumulator, which keeps about 14 bits, instead of promoting them."""

    def __post_init__(self) -> None:
        if self.schedule not in (None, *_SCHEDULES):
            raise ValueError(f"schedule must be one of {', '.join(_SCHEDULES)}, not {self.schedule!r}")
        for name, count in (("tile", 3), ("warps", 2)):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, positive_ints(values, count, name))
        for name, least in (("stages", 2), ("panel", 1), ("blocks", 1)):
            value = getattr(self, name)
            if value is not None and type(value) is not int:
                raise TypeError(f"{name} must be an int, not {value!r}")
            if value is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")
        for name in ("tma", "fast_accum"):
            if type(getattr(self, name)) is not bool:
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
