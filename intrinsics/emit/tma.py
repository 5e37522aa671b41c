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


def addressable(tensor: View) -> bool:
    """Whether TMA can reach this tile of a global tensor."""
    return tensor.vector * tensor.itemsize == VECTOR_BYTES and len(tensor.origin) <= _MAX_RANK


@dataclass(frozen=True, eq=False)
class Box:
    """Moves pieces of `shape` between a global tile and shared memory, where rows are swizzled over `span` bytes.

    Loads give zeros past the tensor's edges, and stores drop what lies there. One thread issues each.
    """

    tensor: View
    shape: tuple[int, ...]
    span: int | None

    def load(self, at: Sequence[Expr], shared: Expr, barrier: Expr, ranks: int = 1) -> None:
        """Starts loading the piece at `at`, whose bytes the barrier counts as they land.

        With several `ranks`, it is multicast to the same place and barrier in the cluster's first so many blocks.
        """
        name, *mask = ("tma_load_multicast", 2**ranks - 1) if ranks > 1 else ("tma_load",)
        eviction = _EVICT_FIRST if self.tensor.is_read_once else _EVICT_NORMAL
        call(name, self._descriptor(), barrier, shared, *mask, *self._in_words(self.tensor.index(at)), eviction)

    def store(self, at: Sequence[Expr], shared: Expr) -> None:
        """Starts a store, in the group that the next `T.tma_store_arrive` closes."""
        coordinates = self._in_words(self.tensor.index(at))
        call("tma_store", self._descriptor(), shared, *coordinates, _NO_REDUCTION, _EVICT_NORMAL)

    def _in_words(self, indices: Sequence[Expr]) -> list[Expr]:
        """TMA lists the innermost axis first."""
        *outer, inner = indices
        return [inner // (_WORD // self.tensor.itemsize), *reversed(outer)]

    def _descriptor(self) -> Expr:
        buffer, rank = self.tensor.buffer, len(self.tensor.origin)
        return T.create_tma_descriptor(
            _UINT32,
            rank,
            buffer.data,
            *self._in_words(buffer.shape),
            _WORD,
            *(T.cast(stride, "int64") * self.tensor.itemsize for stride in reversed(self.tensor.strides[:-1])),
            *self._in_words((1,) * (rank - len(self.shape)) + self.shape),
            *[1] * rank,
            _NO_INTERLEAVE,
            _SWIZZLE_MODES[self.span],
            _L2_PROMOTION,
            _ZERO_FILL,
        )
