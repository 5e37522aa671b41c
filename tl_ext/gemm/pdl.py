"""Programmatic dependent launch: a kernel starts while the one before it in the stream is still running."""

from math import prod

import tilelang.language as T

from ..intrinsics.emit import NVIDIA_HEADER, Expr, View, import_header, import_source
from ..intrinsics.isa import Target
from ..intrinsics.layout import ceil_div
from .pipeline import WARP

_LINE = 128


@T.macro
def follow_predecessor(target: Target, holds_next: bool = False, waits: Expr = 1) -> None:
    """Lets the next kernel start to set up, and waits for the last. Until then, global memory may be stale.

    If it `holds_next` until after the wait, the next kernel can rely on all but what this one writes.
    """
    if "pdl" in target.features:
        if not holds_next:
            T.pdl_trigger()
        if waits != 0:
            T.pdl_sync()
        else:
            acquire_early(target)
        if holds_next:
            T.pdl_trigger()


@T.macro
def acquire_early(target: Target) -> None:
    """Then a thread may read, before the wait, what was written before the last kernel let this one start.

    Without it, L1 may hold old lines of that.
    """
    if "pdl" in target.features:
        import_header(target)
        T.call_extern("handle", "tl_ext::fence_acquire")


@T.macro
def outlast_predecessor(target: Target, waits: Expr) -> None:
    """For a kernel that may not have waited. The next one waits for it alone."""
    if T.And(waits == 0, T.get_block_binding() == 0) if "pdl" in target.features else False:
        T.pdl_sync()


@T.macro
def prefetch(tile: View) -> None:
    """A warp asks L2 for a tile whose rows are contiguous, or are contiguous blocks.

    That is safe before the wait: L2 also gets what is written later.
    """
    import_source(NVIDIA_HEADER)
    rows, size = tile.shape[0], tile.shape[-1]
    lines, stride = ceil_div(prod(tile.shape[1:]) * tile.itemsize, _LINE), _LINE // tile.itemsize
    for turn in T.unroll(ceil_div(rows * lines, WARP)):
        i = turn * WARP + T.get_thread_binding() % WARP
        at = i // lines, *[i % lines * stride // size] * (len(tile.shape) - 2), i % lines * stride % size
        if i < rows * lines and tile.contains(at):
            T.call_extern("handle", "tl_ext::prefetch_l2", T.address_of(tile.buffer[tile.index(at)]))
