"""Hands shared tiles from a TMA producer to its consumers and back."""

from math import prod

import tilelang.language as T

from ..intrinsics import WarpgroupEmitter
from ..intrinsics.emit import tma
from ..intrinsics.emit._tilelang import Buffer, Expr, named
from ..intrinsics.emit.view import View
from ..intrinsics.emit.warpgroup import CORE_ROWS
from .staging import Ring


class Pipeline:
    """A `full` and an `empty` barrier for each stage. Every thread counts its own way around the ring."""

    def __init__(self, stages: int, consumer_threads: int, warp_size: int) -> None:
        self.stages, self.warp_size = stages, warp_size
        self.full = named("full", T.alloc_barrier([1] * stages))
        self.empty = named("empty", T.alloc_barrier([consumer_threads // warp_size] * stages))
        self._stage = named("stage", T.alloc_var("int32", init=0))
        self._phase = named("phase", T.alloc_var("int32", init=0))

    @property
    def stage(self) -> Expr:
        return self._stage[0]

    def acquire(self, size: int) -> None:
        """For the producer: waits until the stage is empty, and says that `size` bytes will fill it."""
        T.evaluate(T.mbarrier_wait_parity(self.empty[self.stage], self._phase[0] ^ 1))
        T.evaluate(T.mbarrier_arrive_expect_tx(self.full[self.stage], size))

    def wait(self) -> None:
        """For a consumer: waits until the stage is full."""
        T.evaluate(T.mbarrier_wait_parity(self.full[self.stage], self._phase[0]))

    def release_previous(self) -> None:
        """For a consumer: says that its warp has done with the stage before this one."""
        _release_previous(self)

    def advance(self) -> None:
        _advance(self._stage, self._phase, self.stages)


@T.macro
def _release_previous(pipeline: Pipeline) -> None:
    if T.get_thread_binding() % pipeline.warp_size == 0:
        T.mbarrier_arrive(pipeline.empty[T.Select(pipeline.stage == 0, pipeline.stages, pipeline.stage) - 1])


@T.macro
def _advance(stage: Buffer, phase: Buffer, stages: int) -> None:
    stage += 1
    if stage == stages:
        stage = 0
        phase ^= 1


def load_tile(emitter: WarpgroupEmitter, source: View, ring: Ring, pipeline: Pipeline) -> None:
    """Starts loading a tile into the pipeline's stage of the ring, in as few boxes as TMA allows."""
    operand = ring.operand
    (rows, *rest), multiple = operand.shape, 1 if operand.order else CORE_ROWS
    height = max(count for count in range(multiple, tma.MAX_BOX + 1, multiple) if rows % count == 0)
    if operand.order:
        panel, box = prod(rest), tma.Box(source, (height, *rest), None)
    else:
        panel = emitter._swizzle(operand, (rows, rest[0])).panel
        box = tma.Box(source, (height, panel), panel * source.itemsize)
    for col in range(0, prod(rest), panel):
        for row in range(0, rows, height):
            # TileLang does not apply a buffer's layout to TMA's pointers, so this offset is the physical one.
            offset = pipeline.stage * rows * prod(rest) + col * rows + row * panel
            pointer = ring.buffer.access_ptr("w", offset=offset, extent=height * panel)
            box.load((row, col, *[0] * (len(rest) - 1)), pointer, pipeline.full[pipeline.stage])
