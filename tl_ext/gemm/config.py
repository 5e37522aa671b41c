"""How a GEMM is done: in full, and in the part that a user may give."""

from dataclasses import dataclass, replace
from typing import Literal

from ..intrinsics.emit import Expr, positive_ints
from ..intrinsics.layout import ceil_div
from .desc import Shape

Schedule = Literal["persistent", "tiled", "decode"]
_SCHEDULES = "persistent", "tiled"


@dataclass(frozen=True, order=True)
class GemmConfig:
    """Its fields mean what `Config`'s do."""

    schedule: Schedule
    tile: tuple[int, int, int]
    warps: tuple[int, int]
    stages: int
    """The tiles of K that a block has in hand: in shared memory or, in decode, one for each warp."""
    splits: int = 1
    """The blocks that share a tile's K: a cluster, in Hopper's persistent kernels. Others add a second kernel."""
    width: int = 0
    """The most rows of M that a work tile takes there. 0 is all of the tile's."""
    multicast: bool = False
    """Whether pairs of blocks load their common tiles of B together, on Hopper."""
    panel: int = 8
    blocks: int = 0
    """0 is one for each SM."""
    fast_accum: bool = False

    def __str__(self) -> str:
        tile, warps = ("x".join(map(str, sizes)) for sizes in (self.tile, self.warps))
        more = f", {self.width} wide" * bool(self.width) + f", split in {self.splits}" * (self.splits > 1)
        more += ", multicast" * self.multicast
        return f"{self.schedule} {tile}, {warps} warps, {self.stages} stages{more}"

    @property
    def swaps(self) -> bool:
        """Whether the weight is wgmma's first operand, with warpgroups side by side."""
        return self.schedule == "persistent" and self.warps[0] == 1 and self.warps[1] % 4 == 0

    @property
    def cluster(self) -> int:
        """Its blocks, if the kernel has clusters."""
        return 2 if self.multicast else self.splits

    def fitted(self, shape: Shape) -> "GemmConfig":
        """Without what the shape does not allow: an empty split, or multicast where a tile would have no partner."""
        rows, _, k_tiles = self.tile_counts(shape)
        return replace(self, splits=min(self.splits, k_tiles), multicast=self.multicast and rows % 2 == 0)

    def arguments(self, shape: Shape) -> dict[str, int]:
        """Its part of the `GemmArgs`."""
        if self != self.fitted(shape):
            raise ValueError(f"{self} does not fit {shape}")
        return {
            "splits": self.splits,
            "row_tiles": self.tile_counts(shape)[0],
            "width": self.width or self.tile[0],
            "cluster": self.cluster,
        }

    def tile_counts(self, shape: Shape) -> tuple[Expr, Expr, Expr]:
        """Along M, N and K."""
        m, n, k = self.tile
        return ceil_div(shape.m, self.width or m), ceil_div(shape.n, n), ceil_div(shape.k, k)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Overrides parts of `tl_matmul`'s configuration. A field left out is chosen for you."""

    schedule: Literal["persistent", "tiled"] | None = None
    """The persistent one has warps with roles of their own, on sm_90a and sm_100a. The tiled one runs anywhere."""
    tile: tuple[int, int, int] | None = None
    """A block's (M, N, K)."""
    warps: tuple[int, int] | None = None
    """The multiplying warps along M and N. The persistent schedule takes fours along M or, on sm_90a, along N."""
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
