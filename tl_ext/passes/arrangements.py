"""The swizzles worth trying on a shared buffer, from the solver that the emitters use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod

import numpy as np
import tilelang.language as T

from ..intrinsics.emit import tile_layout
from ..intrinsics.layout import (
    CORE_ROWS,
    HARDWARE_SPANS,
    VECTOR_BYTES,
    Access,
    Banks,
    Index,
    Swizzle,
    hardware_swizzle,
    powers,
    solve,
)
from .traffic import IDLE, WORD_BYTES, Instruction


@dataclass(frozen=True)
class Arrangement:
    """A buffer of this `shape`, whose elements in their plain order fill one or more of the swizzle's tiles."""

    shape: tuple[int, ...]
    itemsize: int
    swizzle: Swizzle

    @property
    def layout(self) -> T.Layout:
        if self.shape[-2:] == self.swizzle.shape:
            return tile_layout(self.shape, self.swizzle)

        def place(*indices: Index) -> list[Index]:
            flat = reduce(lambda flat, axis: flat * axis[1] + axis[0], zip(indices, self.shape, strict=True), 0)
            return list(self.swizzle.split(flat // self.swizzle.shape[1], flat % self.swizzle.shape[1]))

        return T.Layout(self.shape, place)

    def applied(self, instruction: Instruction) -> Instruction:
        """An instruction on the plain buffer, with the addresses that it gets."""
        (height, width), plain = self.swizzle.shape, np.array(instruction.warps, dtype=np.int64)
        tile, at = np.divmod(plain // self.itemsize, height * width)
        moved = (tile * height * width + self.swizzle.offset(*np.divmod(at, width))) * self.itemsize
        return replace(instruction, warps=tuple(map(tuple, np.where(plain == IDLE, IDLE, moved).tolist())))


def arrangements(
    shape: tuple[int, ...], itemsize: int, instructions: Sequence[Instruction], banks: Banks
) -> Iterator[Arrangement]:
    """Those by rows come first. One by lines of the banks serves lanes that stride along any axis."""
    tiles = [(shape[-2], shape[-1])] if len(shape) > 1 else []
    if any(instruction.name == "tma" for instruction in instructions):
        yield from (Arrangement(shape, itemsize, mode) for tile in tiles for mode in _tma_modes(tile, itemsize))
        return
    line = banks.line // itemsize
    for tile in tiles + [(prod(shape) // line, line)] * (prod(shape) % line == 0):
        yield Arrangement(shape, itemsize, _solved(tile, itemsize, instructions, banks))


def piece_bytes(instructions: Sequence[Instruction]) -> int:
    """What a swizzle must move whole."""
    return max(WORD_BYTES, *(instruction.size for instruction in instructions))


def _tma_modes(tile: tuple[int, int], itemsize: int) -> Iterator[Swizzle]:
    for span in HARDWARE_SPANS:
        if tile[0] % CORE_ROWS == 0 and tile[1] * itemsize % span == 0:
            yield hardware_swizzle(tile, itemsize, span // itemsize)


def _solved(tile: tuple[int, int], itemsize: int, instructions: Sequence[Instruction], banks: Banks) -> Swizzle:
    """The solver moves whole vectors. Narrower pieces are magnified to that size, and the banks with them."""
    scale = VECTOR_BYTES // piece_bytes(instructions)
    if scale > 1:
        writes = banks.write_count and banks.write_count * scale
        banks = replace(banks, count=banks.count * scale, wide_read=(), write_count=writes)
    accesses = (
        Access(_lane_bases(each, tile, itemsize), max(each.size, WORD_BYTES) * scale, each.writes)
        for each in instructions
        if each.warps
    )
    return solve(tile, itemsize * scale, banks, tuple(dict.fromkeys(accesses)))


def _lane_bases(instruction: Instruction, tile: tuple[int, int], itemsize: int) -> tuple[tuple[int, int], ...]:
    """Of its fullest warp. They are exact where the addresses are linear in the lane's bits, and a guess elsewhere."""
    warp = min(instruction.warps, key=lambda warp: warp.count(IDLE))
    places = [divmod(address // itemsize % prod(tile), tile[1]) for address in warp]
    first = next(lane for lane, address in enumerate(warp) if address != IDLE)
    others = (first if warp[first ^ bit] == IDLE else first ^ bit for bit in powers(len(warp)))
    return tuple((places[first][0] ^ places[lane][0], places[first][1] ^ places[lane][1]) for lane in others)
