"""int4: words of codes become the instruction's first operand in registers, so the product comes out transposed."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import tilelang.language as T

from ...intrinsics import WarpEmitter, WarpgroupEmitter
from ...intrinsics.emit._tilelang import Buffer, Expr, fence, held, macro_method, named, set_pair, word
from ...intrinsics.emit.copies import load_vector
from ...intrinsics.emit.descriptors import Matrix
from ...intrinsics.emit.emitter import Emitter
from ...intrinsics.emit.operand import Operand
from ...intrinsics.emit.view import View
from ...intrinsics.isa.dtypes import INT32
from ...schemes import MAGIC, Format, int4_order
from .product import Product

_ROWS, _WORDS, _CODES = 16, 4, 8
"""A block's rows, a lane's words in it, and a word's codes."""
_BOTH_HALVES = 0x10001
_LINE = {"slopes": (127 + 106) << 23 | (127 + 110) << 7, "offsets": (0x8000 | (127 - 20) << 7) * _BOTH_HALVES}
"""In bf16, for two rows: 2^110 and 2^106, and twice -2^-20."""


class _Int4Emitter(Emitter):
    """Its B is the words. A step is one block deep."""

    _swaps = True

    def __init__(self, in_dtype: object, accum_dtype: object, **options: Any) -> None:
        options["b_preshuffle"] = int4_order(options["target"])
        super().__init__(in_dtype, accum_dtype, **options)
        self._b = replace(self._b, dtype=INT32)
        self._pack = int4_order(self._target).cols // self._row.shape[2]

    def _block(self, repeat: int) -> Expr:
        """The tile's row of blocks that one of the warp's repeats takes."""
        return self._partition.warp_origin(T.get_thread_binding(), self._partition.register(0, repeat))[1] // _ROWS

    def _load_words(self, words: Buffer, tile: View, step: Expr) -> None:
        for repeat in range(self._partition.repeats[1]):
            at = self._block(repeat), step, T.get_thread_binding() * _WORDS % tile.shape[-1]
            load_vector(words, repeat * _WORDS, tile, at, _WORDS)


class Int4WarpEmitter(_Int4Emitter, WarpEmitter):
    def __init__(self, in_dtype: object, accum_dtype: object, **options: Any) -> None:
        super().__init__(in_dtype, accum_dtype, **options)
        self._wide = self._target.is_amd

    def _elements(self, operand: Operand) -> int:
        return super()._elements(operand) // (_CODES if operand is self._b else 1)

    def _load(self, operand: Operand, registers: Buffer, tile: object, step: Expr) -> None:
        if operand is self._b:
            self._load_words(registers, operand.view(tile), step)
        else:
            super()._load(operand, registers, tile, step)


class Int4WarpgroupEmitter(_Int4Emitter, WarpgroupEmitter):
    def __init__(self, in_dtype: object, accum_dtype: object, **options: Any) -> None:
        super().__init__(in_dtype, accum_dtype, **options)
        self._require(self._width == self._partition.unit_shape[0], "one instruction must span a warpgroup's M")

    @macro_method
    def _multiply_registers(self, a: Matrix, b: Buffer, first: int, count: int, acc: Buffer, clear: Expr) -> None:
        """Starts `count` instructions along K from `first` on. `b` holds each repeat's in turn."""
        row, partition, width = self._row, self._partition, self._width
        (m, _, k), dtype = row.shape, row.dtype.spelling
        fence(b, int(b.shape[0]))
        fence(acc, partition.registers)
        T.warpgroup_arrive()
        for p in T.unroll(count):
            for j in T.unroll(partition.repeats[1]):
                T.ptx_wgmma_rs(
                    *(row.accum.storage, f"m{m}n{width}k{k}", True, dtype, dtype, row.accum.spelling),
                    *(b.data, (j * count + p) * (m * k // partition.unit_threads)),
                    *(a.descriptor.data, a.offset(partition.unit_origin(T.get_thread_binding())[0], (first + p) * k)),
                    *(acc.data, partition.register(0, j), T.Select(T.And(clear, p == 0), 0, 1), 1, 1),
                )
        T.warpgroup_commit_batch()


class Int4Product(Product):
    """The tensor cores get each weight as `unpack` gives it: (code - zero) * scale, rounded once."""

    def __init__(self, emitter: Any, format: Format, start: Expr, n: Expr) -> None:
        super().__init__(emitter, format, start, n)
        self.repeats, self.groups = emitter._partition.repeats[1], max(1, emitter.tile[2] // format.group)
        self.rows, self.fields = 1 if emitter._target.is_amd else 2, 1 + format.has_zeros
        """A lane's rows in a block, and the numbers for each."""
        count = self.groups * self.repeats * self.rows * self.fields
        self.scales = named("scales", T.alloc_local((count,), format.scale.storage))
        # An instruction holds one constant. With this one hidden in a register, the mask and the OR are one.
        self.magic = held("magic", T.min(n, 1) * (MAGIC[format.scale][0] * _BOTH_HALVES))

    @staticmethod
    def scale_tiles(format: Format, tile: tuple[int, int, int]) -> dict[str, tuple[int, ...]]:
        return {"B": format.scales_shape(*tile[1:])}

    @staticmethod
    def rows_per_scale(operand: str) -> int:
        return _ROWS

    def load_scales(self, tiles: Sequence[View]) -> None:
        thread, width = T.get_thread_binding(), self.rows * self.fields
        row = thread % _ROWS if self.rows == 1 else thread % 32 // 4
        for group, repeat in product(range(self.groups), range(self.repeats)):
            at = self.emitter._block(repeat), group, (row % 8 * 2 + row // 8) * self.fields
            load_vector(self.scales, (group * self.repeats + repeat) * width, tiles[0], at, width)

    def step(self, a: Buffer, b: Buffer, acc: Buffer, step: int) -> None:
        weights = named("weights", T.alloc_local((self.repeats * _WORDS * _CODES,), a.dtype))
        self._decode(b, weights, step, 0, _WORDS)
        self.emitter._multiply(a, weights, acc)

    def mma(self, a: View, b: View, scales: Sequence[View], acc: Buffer, clear: Expr) -> None:
        """In an even number of batches, each decoded while the one before it is being multiplied."""
        emitter, steps = self.emitter, self.emitter.k_steps
        count, x = _WORDS if steps % 2 == 0 else _WORDS // 2, emitter._matrix(emitter._a, a)
        words = [named("words", T.alloc_local((self.repeats * _WORDS,), "int32")) for _ in range(steps)]
        weights = [named("weights", T.alloc_local((self.repeats * count * _CODES,), a.dtype)) for _ in range(2)]
        self.load_scales(scales)
        for step in range(steps):
            emitter._load_words(words[step], b, step)
        for turn, first in enumerate(range(0, steps * _WORDS, count)):
            if turn:
                T.evaluate(T.warpgroup_wait(1))
            self._decode(words[first // _WORDS], weights[turn % 2], first // _WORDS, first % _WORDS, count)
            emitter._multiply_registers(x, weights[turn % 2], first, count, acc, clear if turn == 0 else False)

    @macro_method
    def _decode(self, words: Buffer, weights: Buffer, step: int, first: int, count: int) -> None:
        """Of each repeat's words in a step, `count` from `first` on."""
        for repeat in T.unroll(self.repeats):
            for i in T.unroll(count):
                group = (step * _WORDS + first + i) * (self.emitter._step // _WORDS) // self.format.group
                for pair in T.unroll(_CODES // 2):
                    at = ((group * self.repeats + repeat) * self.rows + pair % self.rows) * self.fields
                    values = self._pair(words[repeat * _WORDS + first + i], pair, at)
                    set_pair(weights, (repeat * count + i) * _CODES + 2 * pair, values)

    def _pair(self, word: Expr, pair: Expr, at: Expr) -> Expr:
        """Two of a word's weights, whose scale is the thread's number `at`."""
        dtype, (_, magic) = self.format.scale.storage, MAGIC[self.format.scale]
        zero = self.scales[at + 1] if self.format.has_zeros else T.cast(magic + 8, dtype)
        codes = T.reinterpret((word >> 4 * pair) & 0xF * _BOTH_HALVES | self.magic, f"{dtype}x2")
        return (codes - T.Broadcast(zero, 2)) * T.Broadcast(self.scales[at], 2)


class FusedInt4Product(Int4Product):
    """For symmetric bf16 on NVIDIA, where 16-bit arithmetic and the tensor cores take turns: one multiply-add a pair.

    As a bf16, the byte b is b * 2^-133. So with a scale under 2^18, code * (scale * 2^110) - 8 * scale * 2^-23 is
    exact until its one rounding. A word's odd pairs stay in their bytes' high nibbles, and are of the second row.
    """

    gain = 2**23

    def __init__(self, emitter: Any, format: Format, start: Expr, n: Expr) -> None:
        super().__init__(emitter, format, start, n)
        self.slopes, self.offsets = (named(name, T.alloc_local(self.scales.shape, "bfloat16")) for name in _LINE)

    def load_scales(self, tiles: Sequence[View]) -> None:
        super().load_scales(tiles)
        for at, (registers, factors) in product(
            range(0, 2 * self.groups * self.repeats, 2), zip((self.slopes, self.offsets), _LINE.values(), strict=True)
        ):
            both, constants = (T.reinterpret(bits, "bfloat16x2") for bits in (word(self.scales, at), T.uint32(factors)))
            set_pair(registers, at, both * constants)

    def _pair(self, word: Expr, pair: Expr, at: Expr) -> Expr:
        codes = T.reinterpret((word >> pair // 2 * 8) & (0xF * _BOTH_HALVES << pair % 2 * 4), "bfloat16x2")
        return T.fma2(codes, T.Broadcast(self.slopes[at], 2), T.Broadcast(self.offsets[at], 2))
