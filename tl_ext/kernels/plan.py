"""A problem with every choice made."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Literal, TypeVar

from ..intrinsics.emit._tilelang import Expr
from ..intrinsics.emit.emitter import Emitter
from ..intrinsics.emit.epilogue import Epilogue
from ..intrinsics.isa.dtypes import DType
from ..intrinsics.layout.bits import ceil_div
from .problem import Problem, Shape

E = TypeVar("E", bound=Emitter, covariant=True)
Schedule = Literal["persistent", "tiled", "decode"]

_BARRIERS_AND_PADDING = 3 * 1024
"""Each of the three buffers may start at the next multiple of 1024 bytes."""


@dataclass(frozen=True, order=True)
class Recipe:
    """The choices that make a kernel. Tuning files hold them."""

    schedule: Schedule
    tile: tuple[int, int, int]
    warps: tuple[int, int]
    stages: int
    """The tiles of K that a block has in hand: in shared memory or, in decode, one for each warp."""
    is_split: bool = False
    """Whether several blocks share a tile's K, and a second kernel adds up their sums."""

    def __str__(self) -> str:
        tile, warps = ("x".join(map(str, sizes)) for sizes in (self.tile, self.warps))
        return f"{self.schedule} {tile}, {warps} warps, {self.stages} stages" + ", split" * self.is_split


@dataclass(frozen=True, eq=False)
class Plan(Generic[E]):
    problem: Problem
    recipe: Recipe
    emitter: E
    panel: int
    blocks: int

    @property
    def stages(self) -> int:
        return self.recipe.stages

    def tiles(self, shape: Shape) -> tuple[Expr, Expr, Expr]:
        """How many there are along M, N and K."""
        m, n, k = self.recipe.tile
        return ceil_div(shape.m, m), ceil_div(shape.n, n), ceil_div(shape.k, k)

    @property
    def stored(self) -> DType:
        """What the multiplying blocks write."""
        return self.problem.accum if self.recipe.is_split else self.problem.out

    @property
    def has_tma(self) -> bool:
        return "tma" in self.problem.target.features

    @cached_property
    def stage_bytes(self) -> int:
        return self.emitter._a.bytes + (0 if self.problem.b_g2l_load else self.emitter._b.bytes)

    @property
    def shared_bytes(self) -> int:
        if self.recipe.schedule == "decode":
            return self.stages * self.recipe.tile[0] * self.recipe.tile[1] * self.problem.accum.itemsize
        padding = 0 if self.problem.target.is_amd else _BARRIERS_AND_PADDING
        return self.stages * self.stage_bytes + self.epilogue().shared_bytes + padding

    def epilogue(self) -> Epilogue:
        return Epilogue(self.emitter._partition, self.problem.target, self.stored.itemsize)
