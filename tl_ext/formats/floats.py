"""Codes that are small floats. Moved to a 16-bit float's places, each is a tiny multiple of its value."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_
from typing import ClassVar

import tilelang.language as T
import torch
from torch import Tensor

from ..intrinsics.emit import Buffer, Expr, held, set_pair
from ..intrinsics.isa import BF16, FP16
from .codes import BOTH_HALVES, CodeFormat, DecodingStep
from .header import Header

MANTISSA = {BF16: 7, FP16: 10}
_SIGN = 15


class FloatFormat(CodeFormat):
    """A word's bits are stored in the order that takes the fewest instructions to bring to a bfloat16's places."""

    since = 4
    mantissa: ClassVar[int]
    """The bits of a code's."""
    pieces: ClassVar[tuple[dict[int, int], ...]]
    """For each of a word's pairs: the bits of both halves that it takes from the word, by how far that rotates left."""

    def packed(self, values: Tensor, header: Header) -> Tensor:
        return _moved(super().packed(values, header), self._places())

    def unpacked(self, data: Tensor, header: Header) -> Tensor:
        return super().unpacked(_moved(data, ((new, old) for old, new in self._places())), header)

    def _places(self) -> Iterator[tuple[int, int]]:
        """Of each bit: in a word of whole codes, and in a stored one."""
        lowest = MANTISSA[BF16] - self.mantissa
        for pair, pieces in enumerate(self.pieces):
            for bit, place in enumerate([*range(lowest, lowest + self.bits - 1), _SIGN]):
                (rotation,) = (rotation for rotation, mask in pieces.items() if mask >> place & 1)
                yield from ((half + pair * self.bits + bit, (half + place - rotation) % 32) for half in (0, 16))


def _moved(data: Tensor, places: Iterable[tuple[int, int]]) -> Tensor:
    """Moves the bits of each 32-bit word. Those that go the same distance go together."""
    masks: dict[int, int] = defaultdict(int)
    for old, new in places:
        masks[new - old] |= -(2**31) if new == 31 else 2**new
    words = data.view(torch.int32)
    moved = torch.zeros_like(words)
    for distance, mask in masks.items():
        moved |= (words << distance if distance >= 0 else words >> -distance).bitwise_and_(mask)
    return moved.view(torch.uint8)


class FloatStep(DecodingStep):
    """A subclass gives `scaled`."""

    def scaled(self, pair: Expr, repeat: Expr, k: Expr, row: int) -> Expr:
        """The weights, from two codes of one of the lane's `rows`, which are still as tiny as x's dtype reads them."""
        raise NotImplementedError

    def decode_word(self, word: Expr, repeat: Expr, k: Expr, weights: Buffer, first: Expr) -> None:
        dtype, word = self.emitter.a.dtype, held("word", T.reinterpret(word, "uint32"))
        for pair, pieces in enumerate(self.format.pieces):
            bits = reduce(or_, (_rotated(word, rotation) & both(mask) for rotation, mask in pieces.items()))
            codes = T.reinterpret(bits if dtype is BF16 else _for_float16(bits, sum(pieces.values())), f"{dtype}x2")
            set_pair(weights, first + 2 * pair, self.scaled(codes, repeat, k, pair % self.rows))


def both(half: int) -> Expr:
    return T.uint32(half * BOTH_HALVES)


def _for_float16(bits: Expr, mask: int) -> Expr:
    """From a bfloat16's places. If the sizes do not land on their own bits, a multiplication leaves the signs too."""
    distance, size = MANTISSA[FP16] - MANTISSA[BF16], mask - 2**_SIGN
    if size & size << distance:
        return bits & both(2**_SIGN) | (bits & both(size)) << distance
    return bits * (1 + 2**distance) & both(2**_SIGN | size << distance)


def _rotated(word: Expr, by: int) -> Expr:
    return word << by | word >> 32 - by if by else word
