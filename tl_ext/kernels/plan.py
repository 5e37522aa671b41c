"""A problem with every choice made."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Generic, Literal, TypeVar

from ..intrinsics.emit._tilelang import Expr
from ..intrinsics.emit.emitter import Emitter
from ..intrinsics.emit.epilogue import Epilogue
from ..intrinsics.emit.operand import Operand
from ..intrinsics.isa.dtypes import BF16, DType
from ..intrinsics.layout.bits import ceil_div
from .formats.blocks import BlockProduct
from .formats.int4 import FusedInt4Product, Int4Product
from .formats.product import Product
from .problem import Problem, Shape, Way

E = TypeVar("E", bound=Emitter, covariant=True)
Schedule = Literal["persistent", "tiled", "decode"]

_ALIGNMENT = 1024
"""Each shared buffer may start at the next multiple of it. The barriers come first."""
BESIDE_BARRIERS = 512
"""A ring of scales up to this size fits in the gap after them."""
_DECODE_WARPS, _DECODE_REGISTERS = 16, 48
"""The second is for addresses and for values on their way."""
_FEW_REGISTERS = 80
_QUARTERS = 4
"""Of an SM, each with registers of its own."""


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

    def grid(self, shape: Shape, tasks: int) -> int:
        """The blocks that take them. Each resident panel, or pair of them, has the same number to itself."""
        if not self.problem.resident_k:
            return min(tasks, self.blocks) if self.recipe.schedule == "persistent" else tasks
        counts = zip(self.tiles(shape), self.problem.staging, strict=False)
        panels: int = prod(count for count, way in counts if way == "resident")
        return min(tasks, max(1, self.blocks // panels) * panels)

    def way(self, operand: Operand) -> Way:
        return self.problem.staging[operand.axis]

    def operands(self, way: Way) -> list[Operand]:
        return [operand for operand in self.emitter._operands if self.way(operand) == way]

    def slots(self, operand: Operand) -> int:
        """The tiles in its ring."""
        return ceil_div(self.problem.resident_k, operand.depth) if self.way(operand) == "resident" else self.stages

    @property
    def stored(self) -> DType:
        """What the multiplying blocks write."""
        return self.problem.accum if self.recipe.is_split else self.problem.out

    @property
    def has_tma(self) -> bool:
        return "tma" in self.problem.target.features

    @cached_property
    def stage_bytes(self) -> int:
        return sum(operand.bytes for operand in self.operands("streamed"))

    @cached_property
    def panel_bytes(self) -> int:
        return sum(self.slots(operand) * operand.bytes for operand in self.operands("resident"))

    @property
    def product(self) -> type[Product]:
        problem, format = self.problem, self.problem.format
        if format is None or format.bits == 8:
            return BlockProduct if problem.group else Product
        is_fused = format.scale is problem.dtype is BF16 and not (format.has_zeros or problem.target.is_amd)
        return FusedInt4Product if is_fused else Int4Product

    @cached_property
    def scale_tiles(self) -> dict[str, tuple[int, ...]]:
        return self.product.scale_tiles(self.problem.format, self.recipe.tile)

    def scale_bytes(self, operand: str) -> int:
        assert self.problem.format is not None
        return prod(self.scale_tiles[operand]) * self.problem.format.scale.itemsize

    @property
    def stages_a(self) -> bool:
        """Whether decode brings A through shared memory. It must if K keeps its order, or A's loads would be short."""
        return self.problem.is_int4 and "ldmatrix" in self.problem.target.features

    @cached_property
    def residents(self) -> int:
        """The decode blocks that share an SM at least: 16 warps' worth, if registers and shared memory allow."""
        return min(max(1, round(_DECODE_WARPS / self.stages)), self._room[0])

    @cached_property
    def likely_residents(self) -> int:
        """ptxas takes what registers it may, unless the tile is so small that it has no use for them."""
        blocks, registers = self._room
        return blocks if registers <= _FEW_REGISTERS else self.residents

    @cached_property
    def _room(self) -> tuple[int, int]:
        """The decode blocks that could share an SM, and the registers that a thread needs."""
        (m, n, _), target, emitter = self.recipe.tile, self.problem.target, self.emitter
        held = emitter._b.bytes + emitter._a.bytes // (emitter.k_steps if self.stages_a else 1) + 4 * m * n
        registers = _DECODE_REGISTERS * target.warp_size + held // 4
        warps = target.registers // (_QUARTERS * registers) * _QUARTERS
        room = warps // self.stages, target.shared_bytes // self.shared_bytes
        return max(1, min(room)), registers // target.warp_size

    @property
    def shared_bytes(self) -> int:
        if self.recipe.schedule == "decode":
            shares = self.recipe.tile[0] * self.recipe.tile[1] * self.problem.accum.itemsize
            return self.stages * (shares + self.emitter._a.bytes * self.stages_a)
        if self.scale_tiles and self.recipe.schedule == "persistent":
            rings = self.emitter._a.bytes, self.emitter._b.bytes, *map(self.scale_bytes, self.scale_tiles)
            sizes = [self.stages * size for size in rings if self.stages * size > BESIDE_BARRIERS]
            return _ALIGNMENT + sum(size + -size % _ALIGNMENT for size in (*sizes, self.epilogue().shared_bytes))
        padding = 0 if self.problem.target.is_amd else 3 * _ALIGNMENT
        return self.panel_bytes + self.stages * self.stage_bytes + self.epilogue().shared_bytes + padding

    def epilogue(self) -> Epilogue:
        return self.emitter._epilogue(self.stored.itemsize)
