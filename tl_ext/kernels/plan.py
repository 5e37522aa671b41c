"""A problem with every choice made."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from ..intrinsics.emit._tilelang import Expr
from ..intrinsics.emit.emitter import Emitter
from ..intrinsics.emit.epilogue import Epilogue
from .problem import Problem
from .raster import Raster

E = TypeVar("E", bound=Emitter, covariant=True)

_BARRIERS_AND_PADDING = 3 * 1024
"""Each of the three buffers may start at the next multiple of 1024 bytes."""


@dataclass(frozen=True)
class Plan(Generic[E]):
    problem: Problem
    emitter: E
    stages: int
    panel: int
    blocks: int

    @property
    def k_tiles(self) -> int:
        return -(-self.problem.k // self.emitter.tile[2])

    @property
    def raster(self) -> Raster:
        m, n, _ = self.emitter.tile
        return Raster(-(-self.problem.m // m), -(-self.problem.n // n), self.panel, self.problem.target.chiplets)

    @property
    def grid(self) -> int:
        """Of the persistent schedule."""
        return min(self.blocks, self.raster.count)

    def turns(self, block: Expr) -> Expr:
        """How many tiles a persistent block takes."""
        return (self.raster.count - block + self.grid - 1) // self.grid

    def position(self, block: Expr, turn: Expr) -> tuple[Expr, Expr]:
        return self.raster.position(turn * self.grid + block)

    @property
    def has_tma(self) -> bool:
        return "tma" in self.problem.target.features

    @property
    def stage_bytes(self) -> int:
        return self.emitter._a.bytes + (0 if self.problem.b_g2l_load else self.emitter._b.bytes)

    @property
    def shared_bytes(self) -> int:
        padding = 0 if self.problem.target.is_amd else _BARRIERS_AND_PADDING
        return self.stages * self.stage_bytes + self.epilogue().shared_bytes + padding

    def epilogue(self) -> Epilogue:
        return Epilogue(self.emitter._partition, self.problem.target, self.problem.out.itemsize)

    @property
    def pass_configs(self) -> dict[str, object]:
        """The schedules place every barrier themselves, so TileLang must add none, and overlay no shared buffers."""
        return {
            "tl.disable_warp_specialized": True,
            "tl.disable_thread_storage_sync": True,
            "tl.disable_shared_memory_reuse": True,
            "tl.disable_safe_memory_legalize": True,
        }
