"""Adds up shares of K, always in the same order, so that results repeat bit for bit."""

import tilelang.language as T

from ..intrinsics import WarpEmitter
from ..intrinsics.emit._tilelang import Buffer, Expr
from ..intrinsics.emit.copies import load_vector, store_vector
from ..intrinsics.emit.epilogue import Finish, working_dtype
from ..intrinsics.emit.view import View
from ..intrinsics.isa.targets import Target
from ..intrinsics.layout.bits import ceil_div
from .launch import follow_predecessor
from .raster import divide

WIDTH = 4
"""The sums that a thread takes. A row of shares holds a multiple of them."""
_THREADS = 256
_AT_ONCE = 4
"""Shares whose loads from global memory are in flight together. Past the last, they give zeros."""


@T.macro
def _add_shares(shares: Buffer, out: View, at: tuple[Expr, Expr], finish: Finish | None) -> None:
    """Stores WIDTH elements of `out` from `at` on: the sums of those in `shares`, over its first axis."""
    totals = T.alloc_local((WIDTH,), shares.dtype)
    T.clear(totals)
    at_once = _AT_ONCE if shares.scope() == "global" else 1
    for turn in (T.serial if at_once > 1 else T.unroll)(ceil_div(shares.shape[0], at_once)):
        loaded = T.alloc_local((at_once * WIDTH,), shares.dtype)
        for i in T.unroll(at_once):
            load_vector(loaded, i * WIDTH, View(shares, (turn * at_once + i, 0, 0), out.shape), at, WIDTH)
        for i in T.unroll(at_once * WIDTH):
            totals[i % WIDTH] += loaded[i]
    values, converted = T.alloc_local((WIDTH,), working_dtype(out)), T.alloc_local((WIDTH,), out.dtype)
    for r in T.unroll(WIDTH):
        values[r] = T.cast(totals[r], values.dtype)
    if finish is not None:
        finish(values, lambda r: out.index(at, r)[-2:])
    for r in T.unroll(WIDTH):
        converted[r] = T.cast(values[r], out.dtype)
    for i in T.unroll(WIDTH // min(WIDTH, out.vector)):
        place = at[0], at[1] + i * out.vector
        if out.contains(place):
            store_vector(converted, i * out.vector, out, place, min(WIDTH, out.vector))


@T.macro
def add_warps(emitter: WarpEmitter, warps: int, acc: Buffer, out: View, finish: Finish | None) -> None:
    """Each of a block's warps has its own sums for the tile `out`. They meet in shared memory."""
    thread, threads = T.get_thread_binding(), warps * emitter.threads
    shares = T.alloc_shared((warps, *out.shape), acc.dtype)
    mine = View(shares, (thread // emitter.threads, 0, 0), out.shape)
    emitter._epilogue(mine.itemsize).store(acc, mine)
    T.sync_threads()
    rows, across = out.shape[0], out.shape[1] // WIDTH
    for turn in T.unroll(ceil_div(rows * across, threads)):
        row, col = divide(turn * threads + thread, across)
        if row < rows and out.contains((row, 0)):
            _add_shares(shares, out, (row, col * WIDTH), finish)


@T.macro
def add_splits(shares: Buffer, c: Buffer, finish: Finish | None, target: Target) -> None:
    """The kernel that follows a split one."""
    across = shares.shape[2] // WIDTH
    with T.Kernel(ceil_div(shares.shape[1] * across, _THREADS), threads=_THREADS) as block:
        row, col = divide(block * _THREADS + T.get_thread_binding(), across)
        follow_predecessor(target)
        if row < shares.shape[1]:
            _add_shares(shares, View(c, (0,) * len(c.shape), (1, 4 * WIDTH)), (row, col * WIDTH), finish)
