"""What 4-bit formats share: words of codes, which become the instruction's first operand in registers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, Self

import tilelang.language as T
import torch
from torch import Tensor
from torch.nn import functional

from ..intrinsics.emit import Buffer, Emitter, Expr, Operand, View, held, load_vector, macro_method, named, set_pair
from ..intrinsics.isa import BF16, FP16, INT32, DType, Target, Unit, as_dtype, find_mma
from ..intrinsics.layout import Nibbles, Preshuffle, contiguous_k, nibble_blocks, renumbered
from .base import MainloopStep, Parts, ScaleTile, Tile, WeightFormat, joined, split
from .header import Header
from .preshuffle import shuffled, unshuffled

ROWS, _WORDS, _CODES = 16, 4, 8
"""A block's rows, a lane's words in it, and a word's codes."""
BOTH_HALVES = 0x10001


@cache
def _order(target: Target) -> Nibbles:
    """The weight is the instruction's first operand. On NVIDIA K stays in order, as wgmma reads the activation."""
    atom = find_mma(target, "warp", FP16).a
    assert atom is not None
    fragment = atom.tile(32 // atom.size("reg"), along="col", by="reg")
    return nibble_blocks(renumbered(fragment, contiguous_k(fragment, 2)) if target.is_amd else fragment)


class NibbleFormat(WeightFormat):
    """Codes with a 16-bit scale for each group. A subclass gives `quantize`, `dequantize` and `decode_pair`."""

    bits, dtypes, decodes, groups = 4, (FP16, BF16), True, (128, 64, 32)

    @classmethod
    def of(cls, dtype: str, group: int = 0, zeros: bool = False) -> Self:
        return cls(group, zeros, as_dtype(dtype))

    def __str__(self) -> str:
        return f"{self.scheme} {self.scale} groups of {self.group}" + " with zeros" * self.zeros

    def decode_pair(self, codes: Expr, scale: Expr, zero: Expr | None) -> Expr:
        """In a kernel: a vector of two weights, from an int32 with their codes at bits 0 and 16, among `high_bits`."""
        raise NotImplementedError

    @property
    def high_bits(self) -> int:
        """What each code comes with, at no cost."""
        return 0

    def layout_on(self, target: Target, stored: str) -> tuple[str, Preshuffle]:
        order = _order(target)
        return f"{order.rows}x{order.cols} {'runs' if target.is_amd else 'fragments'}", order

    def scales_shape(self, n: Expr, k: Expr) -> tuple[Expr, ...]:
        return (n + ROWS - 1) // ROWS, (k + self.group - 1) // self.group, ROWS * (1 + self.zeros)

    def allows(self, header: Header) -> bool:
        are_known = header.stored == "int4" and self.group in self.groups and header.dtype in map(str, self.dtypes)
        return are_known and header.depth >= header.k and header.columns % self.group == 0

    def encode(self, parts: Parts, header: Header) -> Tensor:
        """Scales lie in blocks of 16 rows, in which rows 8 apart are together, since one lane holds both."""
        nibbles = shuffled(parts.values, Preshuffle(**vars(header.order))).flatten()
        fields = [x.to(getattr(torch, self.scale.storage)) for x in (parts.scales, parts.zeros) if x is not None]
        rows = functional.pad(torch.stack(fields, -1), (0, 0, 0, 0, 0, -header.n % ROWS))
        scales = rows.view(len(rows) // ROWS, 2, 8, *rows.shape[1:]).permute(0, 3, 2, 1, 4)
        return joined(header, nibbles[::2] | nibbles[1::2] << 4, scales, parts.columns)

    def decode(self, data: Tensor, header: Header) -> Parts:
        (values, scales, columns), order = split(data, header), Preshuffle(**vars(header.order))
        nibbles = torch.stack([values & 15, values >> 4], -1).view(order.shape(header.n, header.depth))
        rows = scales.view(*scales.shape[:2], 8, 2, 1 + self.zeros).permute(0, 3, 2, 1, 4).flatten(0, 2)[: header.n]
        codes = unshuffled(nibbles, header.n, header.depth, order)
        return Parts(codes, rows[..., 0], rows[..., 1] if self.zeros else None, columns)

    def emitter_options(self, target: Target, dtype: DType, unit: Unit, tile: Tile) -> dict[str, Any]:
        """A warp's step is a block deep. A warpgroup takes an even number of steps, if need be of half blocks."""
        depth = _order(target).cols
        if unit != "warp" and tile[2] // depth % 2:
            depth //= 2
        direct = {"b_g2l_load": False} if unit == "warp" else {}
        k_pack = depth // find_mma(target, unit, dtype).shape[2]
        return {"swap_operands": True, "b_preshuffle": False, "k_pack": k_pack, **direct}

    def operands(self, emitter: Emitter) -> tuple[Operand, Operand]:
        order = _order(emitter.target)
        emitter.require(emitter.tile[2] % order.cols == 0, f"K must be a multiple of {order.cols}, a block's width")
        return emitter.a, replace(emitter.b, dtype=INT32, order=order)

    def scale_tiles(self, tile: Tile) -> dict[str, ScaleTile]:
        return {"B": (self.scales_shape(*tile[1:]), ROWS)}

    def step(self, target: Target, dtype: DType) -> type[MainloopStep]:
        return NibbleStep


class NibbleStep(MainloopStep):
    """The tensor cores get each weight as `unpack` gives it."""

    pending = 0
    """With operands in registers across the loop, ptxas serialises the wgmmas of a kernel with many widths."""

    def __init__(self, emitter: Any, format: NibbleFormat, start: Expr, n: Expr) -> None:
        super().__init__(emitter, format, start, n)
        self.repeats, self.groups = emitter.partition.repeats[1], max(1, emitter.tile[2] // format.group)
        self.rows, self.fields = 1 if emitter.target.is_amd else 2, 1 + format.zeros
        """A lane's rows in a block, and the numbers for each."""
        count = self.groups * self.repeats * self.rows * self.fields
        self.scales = named("scales", T.alloc_local((count,), format.scale.storage))
        # An instruction holds one constant. With this one hidden in a register, the mask and the OR are one.
        self.high_bits = held("high_bits", T.min(n, 1) * (format.high_bits * BOTH_HALVES))

    def load_scales(self, tiles: Sequence[View]) -> None:
        thread, width = T.get_thread_binding(), self.rows * self.fields
        row = thread % ROWS if self.rows == 1 else thread % 32 // 4
        for group, repeat in product(range(self.groups), range(self.repeats)):
            at = self.emitter.first_row(self.emitter.b, repeat) // ROWS, group, (row % 8 * 2 + row // 8) * self.fields
            load_vector(self.scales, (group * self.repeats + repeat) * width, tiles[0], at, width)

    def mma(self, a: Buffer, b: Buffer, acc: Buffer, step: int) -> None:
        weights = named("weights", self.emitter.alloc_b())
        self._decode(b, weights, step * _WORDS, _WORDS)
        self.emitter.mma(a, weights, acc)

    def wgmma(self, a: View, b: View, scales: Sequence[View], acc: Buffer, release: Callable[[], None]) -> None:
        """Each step is decoded while the one before it is being multiplied."""
        emitter, (_, codes) = self.emitter, self.format.operands(self.emitter)
        x = emitter.descriptor(emitter.a, a)
        words = [named("words", T.alloc_local((emitter.elements(codes),), "int32")) for _ in range(b.shape[1])]
        weights, count = [named("weights", emitter.alloc_b()) for _ in range(2)], len(words) * _WORDS // emitter.k_steps
        self.load_scales(scales)
        for block, registers in enumerate(words):
            emitter.load(codes, registers, b, block)
        for step in range(emitter.k_steps):
            if step:
                T.evaluate(T.warpgroup_wait(1))
            self._decode(words[step * count // _WORDS], weights[step % 2], step * count, count)
            emitter.mma(x, weights[step % 2], acc, step=step)
        emitter.wait(acc)
        release()

    def pair(self, word: Expr, pair: Expr, at: Expr) -> Expr:
        """Two of a word's weights, whose scale is the thread's number `at`."""
        codes = (word >> 4 * pair) & 0xF * BOTH_HALVES | self.high_bits
        return self.format.decode_pair(codes, self.scales[at], self.scales[at + 1] if self.format.zeros else None)

    @macro_method
    def _decode(self, words: Buffer, weights: Buffer, first: int, count: int) -> None:
        """Of each repeat's words along the tile's K, `count` from `first` on. `words` holds their block."""
        for repeat in T.unroll(self.repeats):
            for i in T.unroll(count):
                group = (first + i) * (_order(self.emitter.target).cols // _WORDS) // self.format.group
                for pair in T.unroll(_CODES // 2):
                    at = ((group * self.repeats + repeat) * self.rows + pair % self.rows) * self.fields
                    values = self.pair(words[repeat * _WORDS + first % _WORDS + i], pair, at)
                    set_pair(weights, (repeat * count + i) * _CODES + 2 * pair, values)
