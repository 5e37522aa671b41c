"""Copies by the tensor memory accelerator."""

from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.language as T

from ..layout.banks import VECTOR_BYTES
from ._tilelang import Expr, call
from .view import View

MAX_BOX = 256
"""The largest extent of a box on any axis."""

# Rows are whole 16-byte vectors, so every tensor can be described as one of 32-bit words, whatever its dtype.
_WORD = 4
_UINT32, _NO_INTERLEAVE, _L2_PROMOTION, _ZERO_FILL, _NO_REDUCTION = 2, 0, 2, 0, 0
_EVICT_NORMAL, _EVICT_FIRST = 0, 1
_SWIZZLE_MODES = {None: 0, 16: 0, 32: 1, 64: 2, 128: 3}
_MAX_RANK = 5
_RAGGED_ROWS, _RAGGED_AXES = 2**30, 2


def addressable(tensor: View, is_ragged: bool) -> bool:
    """Whether TMA can reach this tile of a global tensor."""
    return (
        tensor.vector * tensor.itemsize == VECTOR_BYTES and len(tensor.origin) + _RAGGED_AXES * is_ragged <= _MAX_RANK
    )


@dataclass(frozen=True, eq=False)
class Box:
    """Moves pieces of `shape` between a global tile and shared memory, where rows are swizzled over `span` bytes.

    Loads give zeros past the tensor's edges, and stores drop what lies there. One thread issues each.
    """

    tensor: View
    shape: tuple[int, ...]
    span: int | None
    is_ragged: bool = False
    """Whether the tile's `rows` end is an edge too. The tensor map then has a long axis of rows, at whose end the tile
    is put. A second axis with the same stride says where that end lies, and a third takes the length off again: its
    index times its stride is that much short of 2^64. Triton's ragged descriptors work the same way."""

    def load(self, at: Sequence[Expr], shared: Expr, barrier: Expr, ranks: int = 1) -> None:
        """Starts loading the piece at `at`, whose bytes the barrier counts as they land.

        With several `ranks`, it is multicast to the same place and barrier in the cluster's first so many blocks.
        """
        name, *mask = ("tma_load_multicast", 2**ranks - 1) if ranks > 1 else ("tma_load",)
        eviction = _EVICT_FIRST if self.tensor.is_read_once else _EVICT_NORMAL
        call(name, self._descriptor(), barrier, shared, *mask, *self._coordinates(at), eviction)

    def store(self, at: Sequence[Expr], shared: Expr) -> None:
        """Starts a store, in the group that the next `T.tma_store_arrive` closes."""
        call("tma_store", self._descriptor(), shared, *self._coordinates(at), _NO_REDUCTION, _EVICT_NORMAL)

    def _coordinates(self, at: Sequence[Expr]) -> list[Expr]:
        tensor, (*outer, row, col) = self.tensor, self.tensor.index(at)
        if not self.is_ragged:
            return self._in_words([*outer, row, col])
        top = tensor.origin[-2]
        rows = T.min(T.min(tensor.rows, tensor.shape[0]), tensor.buffer.shape[-2] - top)
        return self._in_words([*outer, _RAGGED_ROWS, top + rows, _RAGGED_ROWS - rows + at[0], col])

    def _in_words(self, indices: Sequence[Expr]) -> list[Expr]:
        """TMA lists the innermost axis first."""
        *outer, inner = indices
        return [inner // (_WORD // self.tensor.itemsize), *reversed(outer)]

    def _descriptor(self) -> Expr:
        buffer, extents = self.tensor.buffer, list(self.tensor.buffer.shape)
        strides = [T.cast(stride, "int64") * self.tensor.itemsize for stride in self.tensor.strides[:-1]]
        if self.is_ragged:
            extents[-2:-1] = _RAGGED_ROWS + 1, extents[-2] + 1, _RAGGED_ROWS
            strides[-1:] = T.int64(2**64 // _RAGGED_ROWS) - strides[-1], strides[-1], strides[-1]
        rank = len(extents)
        return T.create_tma_descriptor(
            _UINT32,
            rank,
            buffer.data,
            *self._in_words(extents),
            _WORD,
            *reversed(strides),
            *self._in_words((1,) * (rank - len(self.shape)) + self.shape),
            *[1] * rank,
            _NO_INTERLEAVE,
            _SWIZZLE_MODES[self.span],
            _L2_PROMOTION,
            _ZERO_FILL,
        )
