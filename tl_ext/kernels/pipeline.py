"""Hands shared tiles from a TMA producer to its consumers and back."""

from math import prod

import tilelang.language as T

from ..intrinsics import WarpgroupEmitter
from ..intrinsics.emit import tma
from ..intrinsics.emit._tilelang import Buffer, Expr, named
from ..intrinsics.emit.operand import Operand
from ..intrinsics.emit.view import View
from .staging import Ring


class Pipeline:
    """A `full` and an `empty` barrier for each stage. Every thread counts its own way around the ring.

    In a cluster a stage is empty only when all blocks have left it, because each loads into all.
    """

    def __init__(self, stages: int, consumers: int, consumer_threads: int, cluster: int) -> None:
        self.stages, self.consumer_threads, self.cluster = stages, consumer_threads, cluster
        alloc_empty = T.alloc_cluster_barrier if cluster > 1 else T.alloc_barrier
        self.full = named("full", T.alloc_barrier([1] * stages))
        self.empty = named("empty", alloc_empty([consumers * cluster] * stages))
        self._stage = named("stage", T.alloc_var("int32", init=0))
        self._phase = named("phase", T.alloc_var("int32", init=0))

    @property
    def stage(self) -> Expr:
        return self._stage[0]

    @property
    def previous(self) -> Expr:
        return T.Select(self.stage == 0, self.stages - 1, self.stage - 1)

    def acquire(self, size: int) -> None:
        """For the producer: waits until the stage is empty, and says that `size` bytes will fill it."""
        T.evaluate(T.mbarrier_wait_parity(self.empty[self.stage], self._phase[0] ^ 1))
        T.evaluate(T.mbarrier_arrive_expect_tx(self.full[self.stage], size))

    def wait(self) -> None:
        """For a consumer: waits until the stage is full."""
        T.evaluate(T.mbarrier_wait_parity(self.full[self.stage], self._phase[0]))

    def release(self, stage: Expr) -> None:
        _release(self, stage)

    def advance(self) -> None:
        _advance(self._stage, self._phase, self.stages)


@T.macro
def _release(pipeline: Pipeline, stage: Expr) -> None:
    block = T.get_thread_binding() % pipeline.consumer_threads
    if block < pipeline.cluster:
        T.mbarrier_arrive(pipeline.empty[stage], block if pipeline.cluster > 1 else None)


@T.macro
def _advance(stage: Buffer, phase: Buffer, stages: int) -> None:
    stage += 1
    if stage == stages:
        stage = 0
        phase ^= 1


def box_rows(operand: Operand, blocks: int) -> int:
    """The rows of a tile that one TMA instruction loads, when `blocks` blocks share the work."""
    rows, multiple = operand.shape[0], 1 if operand.order else 8
    fitting = [r for r in range(multiple, tma.MAX_BOX + 1, multiple) if rows % (r * blocks) == 0]
    if not fitting:
        raise ValueError(f"a cluster of {blocks} cannot split a tile of {operand.name} with {rows} rows into multiples of {multiple}")
    return max(fitting)


def load_tile(emitter: WarpgroupEmitter, source: View, ring: Ring, stage: Expr, barrier: Expr, blocks: int = 1) -> None:
    """Starts loading a tile. With several `blocks`, each loads its share of the rows into all of them."""
    operand = ring.operand
    (rows, *rest), height = operand.shape, box_rows(operand, blocks)
    if operand.order:
        panel, box = prod(rest), tma.Box(source, (height, *rest), None)
    else:
        panel = emitter._swizzle(operand, (rows, rest[0])).panel
        box = tma.Box(source, (height, panel), panel * source.itemsize)
    first = T.block_rank_in_cluster() * (rows // blocks) if blocks > 1 else 0
    for col in range(0, prod(rest), panel):
        for row in range(0, rows // blocks, height):
            # TileLang does not apply a buffer's layout to TMA's pointers, so this offset is the physical one.
            offset = stage * rows * prod(rest) + col * rows + (first + row) * panel
            pointer = ring.buffer.access_ptr("w", offset=offset, extent=height * panel)
            box.load((first + row, col, *[0] * (len(rest) - 1)), pointer, barrier, blocks)
