"""Dependent launch: a kernel starts while the one before it in the stream is still running."""

import tilelang.language as T

from ..intrinsics.emit._tilelang import Expr
from ..intrinsics.isa.targets import Target
from .staging import Strip

_LINE = 128


def follow_predecessor(target: Target) -> None:
    """Lets the next kernel start to set up, and waits for the last. No global memory may be touched before it."""
    if "pdl" in target.features:
        T.evaluate(T.pdl_trigger())
        T.evaluate(T.pdl_sync())


@T.macro
def prefetch(weights: Strip, first: Expr, tiles: Expr) -> None:
    """Asks L2 for some tiles of a packed strip. That is safe before the wait: L2 also gets what is written later."""
    start = weights[first]
    rows, blocks, size = start.shape
    lines = size * start.itemsize // _LINE
    for i in T.serial(T.get_thread_binding(), tiles * blocks * rows * lines, T.get_thread_extent()):
        at = i // lines % rows, i // lines // rows, i % lines * (size // lines)
        if start.contains(at):
            T.prefetch_l2(start.buffer[start.index(at)])
