"""The emitter for wgmma, which four warps run together, asynchronously, on tiles in shared memory."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from math import gcd
from typing import Any, Self, final

import tilelang.language as T

from ..isa import find_mma
from ..layout.bits import BitLayout
from ._tilelang import (
    Buffer,
    Expr,
    branches,
    constant,
    fence,
    in_a_loop,
    is_at_most,
    is_first,
    is_local,
    macro_method,
    uniform,
)
from .chain import RegisterTile
from .descriptors import DescriptorEmitter, Matrix
from .emitter import PROMOTED_INSTRUCTIONS, Scale
from .operand import Operand
from .ping_pong import PingPong
from .promotion import SUM_REGISTERS, Batches, Promotion
from .registers import RegisterEmitter

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@final
class WarpgroupEmitter(DescriptorEmitter, RegisterEmitter):
    """Multiplies shared tiles, or registers by one. `warps` counts single warps: (8, 1) is two warpgroups along M."""

    unit = "warpgroup"

    def __init__(self, in_dtype: object, accum_dtype: object, **options: Any) -> None:
        super().__init__(in_dtype, accum_dtype, **options)
        partition, height = self.partition, self.instruction.shape[0]
        spare = SUM_REGISTERS - partition.registers if self.promotes else partition.registers
        widths = self._widths(partition.unit_shape[not self.swaps])
        fitting = [width for width in widths if width * height // partition.unit_threads <= spare]
        self.require(bool(fitting), "no registers are left for the partial sums that it promotes")
        self.width, self.rows = max(fitting), self.tile[0]
        """The rows of A that it multiplies."""
        self._across = partition.unit_shape[not self.swaps] // self.width
        self._warpgroups: dict[Buffer, Expr] = {}
        self._promotions: dict[Buffer, Promotion] = {}

    @property
    def batches(self) -> Batches:
        partition, (height, _, k), down = self.partition, self.instruction.shape, self.partition.repeats[self.swaps]
        registers, depth = self.width * height // partition.unit_threads, gcd(self.tile[2], PROMOTED_INSTRUCTIONS * k)
        starts = (i * partition.registers // down + j * registers for i in range(down) for j in range(self._across))
        return Batches(partition, registers, tuple(starts), self.tile[2] // depth, depth)

    @property
    def widths(self) -> list[int]:
        """The counts of A's rows that `at_width` can multiply, in ascending order."""
        if not (self.swaps and self.a.k_major and self.warps[0] == 1):
            return [self.tile[0]]
        return [self._across * width for width in self.instruction.widths if self._across * width <= self.tile[0]]

    def at_width(self, rows: Expr, among: Iterable[int] | None = None) -> Iterator[Self]:
        """A branch for each of the `widths`, with an emitter that multiplies only so many of A's first rows.

        The narrowest that covers `rows` runs. `among` lists fewer widths, and must be seen to cover `rows`.
        """
        widths = self.widths if among is None else sorted(set(among))
        if not widths or not set(widths) <= set(self.widths):
            raise ValueError(f"among must list some of the widths {self.widths}, not {widths}")
        if widths[-1] < self.tile[0] and not is_at_most(rows, widths[-1]):
            raise ValueError(f"rows may pass {widths[-1]}; add {self.tile[0]} to among, or bound rows with T.min")
        for width in branches(rows, widths):
            narrow = copy(self)
            if width < self.tile[0]:
                narrow.rows, narrow.width = width, width // self._across
            yield narrow
            if narrow.rows < self.tile[0] and any(each.is_running for each in self._promotions.values()):
                raise ValueError("fp8 sums are promoted at the width that made them; call wait(acc) in each branch")

    def alloc_acc(self, *, ping_pong: bool = False) -> Buffer:
        """With `ping_pong`, two warpgroups that promote take turns at the tensor cores, if `batches` says they can."""
        acc = super().alloc_acc()
        if ping_pong:
            _claim_barriers()
        number = T.get_thread_binding() // self.partition.unit_threads
        self._warpgroups[acc] = number = uniform("warpgroup", number)
        if self.promotes:
            self._promotions[acc] = Promotion(self.batches, acc, number, ping_pong)
        return acc

    def ping_pong(self, acc: Buffer, is_wanted: bool) -> PingPong:
        """For a mainloop that orders its warpgroups itself. It has been started."""
        if is_wanted:
            _claim_barriers()
        turns = PingPong(self._warpgroups[acc], self.threads // self.partition.unit_threads if is_wanted else 1)
        turns.start()
        return turns

    def mma(
        self,
        a_tile: object,
        b_tile: object,
        acc: Buffer,
        *,
        clear: Expr = False,
        step: Expr = None,
        scale: Scale | None = None,
        load_scales: Callable[[], None] = lambda: None,
    ) -> None:
        """The first operand may be the registers of a `step`. Then it multiplies that step alone.

        It may also be what `as_operand` gave: all of that, or one `step`.

        Promoted sums are multiplied by `scale(register, k)`. It calls `load_scales` once the last scales are used.
        """
        self._check_acc(acc)
        if scale is not None and not self.promotes:
            raise ValueError("scale applies as fp8 sums are promoted; it needs fp8 operands, and no fast_accum")
        given = zip(self.operands, (a_tile, b_tile), strict=True)
        first, second = [self._source(operand, source, acc, step) for operand, source in given][
            :: -1 if self.swaps else 1
        ]
        if step is None and not isinstance(first, RegisterTile | Matrix):
            step = 0
        if isinstance(first, Matrix) and step is not None and constant(step) != 0:
            raise ValueError("step is for an operand in registers; mma multiplies shared tiles whole")
        thread = self._warpgroups[acc] * self.partition.unit_threads if acc in self._warpgroups else None
        grid = _Instructions(self, first, second, T.get_thread_binding() if thread is None else thread, step)
        if self.promotes:
            self._promotion(acc).multiply(self.batches, grid.start_batch, clear, scale, load_scales)
        else:
            grid.start(acc, clear)

    def wait(self, acc: Buffer, pending: int = 0) -> None:
        """Waits until at most `pending` of this warpgroup's latest `mma` calls are unfinished."""
        self._check_acc(acc)
        if not self.promotes:
            T.evaluate(T.warpgroup_wait(pending))
            fence(acc, self.partition.registers)
        elif not pending:  # Each mma has waited for the one before it.
            self._promotion(acc).finish(self.batches)
        self._release_tiles(acc)

    def _source(self, operand: Operand, source: object, acc: Buffer, step: Expr) -> Matrix | Buffer:
        if isinstance(source, RegisterTile) and operand is self.a:
            self._check_tile(source, step)
            return source
        if not is_local(source):
            return self._matrix(operand, source, acc)
        self._check_operand(operand, source, step)
        return source

    def _atom(self, operand: Operand) -> BitLayout:
        """Each warp holds its 16 rows as it would for mma.sync."""
        if operand.axis != self.swaps:
            remedy = "leave out swap_operands" if self.swaps else "pass swap_operands=True"
            raise ValueError(f"wgmma takes only its first operand from registers; for {operand.name}, {remedy}")
        if self.promotes:
            raise ValueError("fp8 sums are promoted only from shared tiles; for registers, pass fast_accum=True")
        atom = find_mma(self.target, "warp", operand.dtype).a
        assert atom is not None
        return atom

    def _fragment_rows(self, operand: Operand) -> tuple[Expr, int]:
        return self.first_row(operand, 0), self.instruction.shape[0]

    def _promotion(self, acc: Buffer) -> Promotion:
        if acc not in self._promotions:
            raise ValueError("the accumulator must come from this emitter's alloc_acc()")
        return self._promotions[acc]

    def _alloc_descriptor(self) -> Buffer:
        return T.alloc_wgmma_desc()

    def _describe(self, matrix: Matrix) -> None:
        T.initialize_wgmma_descriptor(matrix.descriptor, matrix.start, _SWIZZLE_MODES[matrix.span], *matrix.strides)


def _claim_barriers() -> None:
    if in_a_loop() or not is_first("ping_pong"):
        raise ValueError("a kernel has one pair of ping-pong barriers; ask for them once, outside its loops")


@dataclass(frozen=True, eq=False)
class _Instructions:
    """Those of one call, as a grid: `i` counts down the first operand, `j` across the second, and `p` along K."""

    emitter: WarpgroupEmitter
    first: Matrix | RegisterTile | Buffer
    second: Matrix
    thread: Expr
    """Any of the warpgroup's."""
    step: Expr | None
    """Of registers. None is all of them."""

    @macro_method
    def start(self, acc: Buffer, clear: Expr) -> None:
        emitter, partition, row = self.emitter, self.emitter.partition, self.emitter.instruction
        is_whole = self.step is None or isinstance(self.first, Matrix)
        if not isinstance(self.first, Matrix):
            fence(self._registers, int(self._registers.shape[0]))
        fence(acc, partition.registers)
        T.warpgroup_arrive()
        for p in T.unroll((emitter.tile[2] if is_whole else emitter.step_depth) // row.shape[2]):
            for i in T.unroll(partition.repeats[emitter.swaps]):
                for j in T.unroll(emitter._across):
                    at = i * (partition.registers // partition.repeats[emitter.swaps]) + j * emitter.batches.registers
                    self._issue(i, j, p, acc, at, T.And(clear, p == 0))
        T.warpgroup_commit_batch()

    @macro_method
    def start_batch(self, part: int, piece: int, short: Buffer) -> None:
        count = self.emitter.batches.depth // self.emitter.instruction.shape[2]
        T.warpgroup_arrive()
        for p in T.unroll(count):
            self._issue(*divmod(piece, self.emitter._across), part * count + p, short, 0, p == 0)
        T.warpgroup_commit_batch()

    @property
    def _registers(self) -> Buffer:
        return self.first.registers if isinstance(self.first, RegisterTile) else self.first

    def _issue(self, i: Expr, j: Expr, p: Expr, into: Buffer, at: Expr, clear: Expr) -> Expr:
        emitter, first, second, row = self.emitter, self.first, self.second, self.emitter.instruction
        (m, _, k), origin = row.shape, emitter.partition.unit_origin(self.thread)
        head = row.accum.storage, f"m{m}n{emitter.width}k{k}"
        kinds = second.operand.k_major, row.dtype.spelling, row.dtype.spelling, row.accum.spelling
        along = p if self.step is None else self.step * emitter._pack + p
        offset = second.offset(origin[not emitter.swaps] + j * emitter.width, along * k)
        tail = second.descriptor.data, offset, into.data, at, T.Select(clear, 0, 1), 1, 1
        if isinstance(first, Matrix):
            source = first.descriptor.data, first.offset(origin[emitter.swaps] + i * m, p * k)
            return T.ptx_wgmma_ss(*head, first.operand.k_major, *kinds, *source, *tail)
        operand = emitter.operands[emitter.swaps]
        step, p = (along // emitter._pack, along % emitter._pack) if isinstance(first, RegisterTile) else (0, p)
        register = step * emitter.elements(operand) + emitter._register(operand, i, p)
        return T.ptx_wgmma_rs(*head, *kinds, self._registers.data, register, *tail)
