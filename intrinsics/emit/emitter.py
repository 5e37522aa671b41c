"""What the emitters of all execution models share: the constructor, the accumulator and its way out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import tilelang.language as T

from ..device import resolve_target
from ..isa import find_mma, weight_order
from ..isa.dtypes import as_dtype
from ..isa.rows import Unit
from ..isa.targets import Target
from ..layout.bits import power_of_two_in
from ..layout.partition import Partition
from ..layout.preshuffle import Preshuffle
from ..layout.swizzle import Swizzle
from ._tilelang import (
    Buffer,
    Expr,
    active_warps,
    is_buffer,
    is_local,
    keep_threads_in_place,
    note_target,
    remembered,
    thread_extents,
    unpack,
)
from .epilogue import Epilogue, Op, Transform, alloc_fragment
from .operand import Operand, tile_layout
from .view import View

Scale = Callable[..., Expr]
"""What a partial sum is multiplied by, given its register and, for a warpgroup, its `k` in the tile."""

_NAMED_BARRIER = 15
"""TileLang takes its own from the low end."""
PROMOTED_INSTRUCTIONS = 4
"""How many instructions may add to a truncating accumulator: 128 elements of fp8."""


def positive_ints(values: object, count: int, name: str) -> tuple[int, ...]:
    if not isinstance(values, Sequence) or len(values) != count or any(type(value) is not int for value in values):
        raise TypeError(f"{name} must be {count} ints, not {values!r}")
    if min(values) < 1:
        raise ValueError(f"{name} must be positive, not {values}")
    return tuple(values)


@T.macro
def clear_if(clear: Expr, acc: Buffer) -> None:
    if clear:
        T.clear(acc)


class Emitter(ABC):
    """Multiplies a block's `tile` of (M, N, K), shared among a grid of (M, N) `warps`.

    A is [M, K], or [K, M] if `a_transposed`. B is [N, K] if `b_transposed`, else [K, N]; with
    `b_preshuffle` it is what `shuffle_weight` makes of that. A step covers at least `k_pack`
    instructions along K. `instruction` picks a table row by name, and B's dtype with it.
    `fast_accum` leaves fp8 sums in NVIDIA's short accumulator, where they are otherwise promoted
    to fp32 as they go. `swap_operands` makes B the instruction's first operand.
    """

    unit: ClassVar[Unit]

    def __init__(
        self,
        in_dtype: object,
        accum_dtype: object,
        *,
        tile: tuple[int, int, int],
        warps: tuple[int, int],
        target: str | Target | None = None,
        a_transposed: bool = False,
        b_transposed: bool = True,
        k_pack: int = 1,
        b_preshuffle: bool | Preshuffle = False,
        instruction: str | None = None,
        fast_accum: bool = False,
        swap_operands: bool = False,
    ) -> None:
        m, n, k = self.tile = positive_ints(tile, 3, "tile")
        self.warps = positive_ints(warps, 2, "warps")
        if type(k_pack) is not int or k_pack < 1 or k_pack != power_of_two_in(k_pack):
            raise ValueError(f"k_pack must be a power of two, not {k_pack!r}")
        self.target = resolve_target(target)
        row = self.instruction = find_mma(
            self.target, self.unit, as_dtype(in_dtype), as_dtype(accum_dtype), instruction
        )
        self.promotes = self.instruction.truncates and not fast_accum
        self._pack = k_pack
        self.require(row.dtype is row.b_dtype or not swap_operands, "its operands differ in dtype, and cannot swap")
        # Where a lane's sums would run along M, swapping makes them run along N, as stores want them.
        self.swaps = bool(swap_operands or (row.c.bases["reg"][0] == (1, 0) and row.dtype is row.b_dtype))
        order = b_preshuffle if isinstance(b_preshuffle, Preshuffle) else None
        if b_preshuffle and not order:
            order = weight_order(self.target, self.instruction.b_dtype, k_pack, b_transposed)
        self.a = Operand("A", self.instruction.dtype, m, k, not a_transposed)
        self.b = Operand("B", self.instruction.b_dtype, n, k, order.k_major if order else b_transposed, order)
        self.partition = self._partitioned()
        self.require(k % self.step_depth == 0, f"K must be a multiple of {self.step_depth} with k_pack={k_pack}")
        if order:
            self.require(n % order.rows == 0, f"N must be a multiple of {order.rows}, a preshuffled block's height")
            self.require(k % order.cols == 0, f"K must be a multiple of {order.cols}, a preshuffled block's width")

    @property
    def threads(self) -> int:
        """The threads that must make each call: the block's first."""
        return self.partition.threads

    @property
    def k_steps(self) -> int:
        return self.tile[2] // self.step_depth

    @property
    def a_shape(self) -> tuple[int, ...]:
        """The shape of a tile of A."""
        return self.a.shape

    @property
    def b_shape(self) -> tuple[int, ...]:
        """The shape of a tile of B. A preshuffled one counts blocks along N and K, then has the axes of a block."""
        return self.b.shape

    def swizzle_a(self, buffer: Buffer) -> T.Layout:
        """The layout, for `T.annotate_layout`, of a shared buffer that holds one or more tiles of A."""
        return self.swizzle(self.a, buffer)

    def swizzle_b(self, buffer: Buffer) -> T.Layout:
        """As `swizzle_a`, for B."""
        return self.swizzle(self.b, buffer)

    def alloc_acc(self) -> Buffer:
        """An (M, N) fragment, which `T.clear`, `T.copy` and `T.Parallel` take too."""
        acc = alloc_fragment(self.partition, self.instruction.accum.storage)
        keep_threads_in_place()
        remembered("accumulators")[acc] = self
        return acc

    def sync(self) -> None:
        """A barrier of the emitter's threads."""
        is_whole_block = thread_extents()[0] == self.threads
        if self.target.is_amd and not is_whole_block:
            raise ValueError(f"AMD has no barrier for a part of a block; launch threads={self.threads}, the emitter's")
        T.evaluate(T.sync_threads() if is_whole_block else T.sync_threads(_NAMED_BARRIER, self.threads))

    def stmatrix(
        self, acc: Buffer, out: object, *, epilogue: Transform | None = None, rows: Expr | None = None
    ) -> None:
        """Converts the accumulator to the dtype of `out`, a global or shared tile, and stores what lies inside it.

        `epilogue(value)` or `epilogue(value, row, col)` returns what to store instead of each value;
        `row` and `col` index the last two axes of `out`'s buffer. With `rows`, it stores only so many.
        """
        self._check_acc(acc)
        view = View.of(out, self.partition.shape, "the output tile")
        writer = self.epilogue(view.itemsize)
        self.store(writer, acc, view, epilogue, rows=rows)
        writer.drain()

    def epilogue(self, itemsize: int, height: int = 16, gated: int = 0) -> Epilogue:
        """The way to outputs of this element size, which a persistent kernel keeps from tile to tile.

        Warpgroups that lie side by side store up to `height` rows at a time, a power of two from 8.
        If runs of `gated` columns of a gate and of up take turns, the output is half as wide.
        """
        return Epilogue(self.partition, self.target, itemsize, height, gated)

    def store(
        self,
        epilogue: Epilogue,
        acc: Buffer,
        out: object,
        transform: Transform | None = None,
        op: Op | None = None,
        rows: Expr | None = None,
    ) -> None:
        """As `stmatrix`, but the stores may still be running until `epilogue.drain()`."""
        self._check_acc(acc)
        epilogue.store(acc, epilogue.view(out), transform, op=op, rows=rows)

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.a, self.b

    @property
    def step_depth(self) -> int:
        """The elements of K in a step."""
        return self.instruction.shape[2] * self._pack

    @abstractmethod
    def swizzle_pattern(self, operand: Operand, shape: tuple[int, int]) -> Swizzle:
        """For a buffer whose last two axes are `shape`."""

    def swizzle(self, operand: Operand, buffer: Buffer) -> T.Layout:
        """As `swizzle_a`, for either of the `operands`."""
        region = unpack(buffer)
        if region is None or not region.buffer.scope().startswith("shared"):
            raise TypeError(f"a swizzle is for a shared buffer, not for {buffer!r}")
        shape = tuple(map(int, region.buffer.shape))
        operand.view(region.buffer[(0,) * len(shape)])
        return tile_layout(
            shape, None if operand.is_swizzled else self.swizzle_pattern(operand, (shape[-2], shape[-1]))
        )

    def _partitioned(self) -> Partition:
        atom, target = self.instruction.c.transpose() if self.swaps else self.instruction.c, self.target
        together = atom.size("warp")
        down, across = (1, together) if self.swaps else (together, 1)
        self.require(
            self.warps[0] % down == self.warps[1] % across == 0,
            f"warps counts single warps, and {together} of them along {'MN'[self.swaps]} make a warpgroup: "
            f"try ({down * self.warps[0]}, {across * self.warps[1]})",
        )
        units = self.warps[0] // down, self.warps[1] // across
        covered = [count * size for count, size in zip(units, atom.shape, strict=True)]
        for axis, size, multiple in zip("MN", self.tile, covered, strict=False):
            self.require(size % multiple == 0, f"{axis} must be a multiple of {multiple}")
        partition = Partition(atom, units, (self.tile[0] // covered[0], self.tile[1] // covered[1]))
        self.require(partition.threads <= target.max_threads, f"a block has at most {target.max_threads} threads")
        self._require_room(partition)
        return partition

    def _require_room(self, partition: Partition) -> None:
        """For the accumulator."""
        needed = partition.registers * self.instruction.accum.itemsize // 4
        available = min(self.target.thread_registers, self.target.registers // partition.threads)
        self.require(needed < available, f"a thread has {available} registers and its accumulator needs {needed}")

    def require(self, condition: bool, why: str) -> None:
        """Refuses the tile, as the constructor does."""
        if not condition:
            raise ValueError(
                f"{self.instruction.name} cannot cover the tile {self.tile} with warps {self.warps}: {why}"
            )

    def _check_acc(self, acc: Buffer, any_threads: bool = False) -> None:
        shape = (self.partition.registers,) if is_local(acc) and self.unit == "warp" else self.partition.shape
        self._check_registers(acc, "the accumulator", "alloc_acc", shape, self.instruction.accum.storage)
        self._check_threads(any_threads)

    def _check_threads(self, any_threads: bool = False) -> None:
        note_target(self.target.name)
        size = self.target.warp_size
        if not any_threads and (warps := active_warps(size)) != list(range(self.threads // size)):
            here = f"threads {warps[0] * size} to {(warps[-1] + 1) * size - 1}" if warps else "no whole warp"
            raise ValueError(
                f"the emitter works on a block's first {self.threads} threads, and {here} would make this call; "
                "launch threads=emitter.threads, or call it under `if T.get_thread_binding() < emitter.threads`"
            )

    @staticmethod
    def _check_registers(registers: Buffer, what: str, maker: str, shape: tuple[int, ...], dtype: str) -> None:
        if not is_buffer(registers) or not registers.scope().startswith("local"):
            raise TypeError(f"{what} must come from {maker}(), not be {registers!r}")
        if tuple(map(int, registers.shape)) != shape or str(registers.dtype) != dtype:
            raise ValueError(
                f"{what} must come from this emitter's {maker}(): "
                f"{dtype} {list(shape)}, not {registers.dtype} {registers.shape}"
            )
