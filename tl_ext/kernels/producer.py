"""The warpgroup that fills a persistent kernel's rings: by TMA, from one thread, or else with all its threads."""

from math import prod

import tilelang.language as T

from ..intrinsics.emit import tma
from ..intrinsics.emit._tilelang import Buffer, Expr
from ..intrinsics.emit.copies import TileCopy
from ..intrinsics.emit.descriptors import CORE_ROWS, DescriptorEmitter
from ..intrinsics.emit.view import View
from .pipeline import WARPGROUP, Pipeline
from .plan import Plan
from .staging import Ring, Tiles, alloc_ring


class Operands:
    """The rings of A and B and their pipeline, whose consumers free a stage with `emptiers` arrivals."""

    def __init__(self, plan: Plan[DescriptorEmitter], a: Buffer, b: Buffer, emptiers: int) -> None:
        self.plan, emitter = plan, plan.emitter
        self.a, self.b = Tiles(emitter._a, a), Tiles(emitter._b, b)
        self.a_ring, self.b_ring = (alloc_ring(emitter, operand, plan.stages) for operand in (emitter._a, emitter._b))
        self.pipeline = Pipeline("tiles", plan.stages, fillers=1 if plan.has_tma else WARPGROUP, emptiers=emptiers)

    @property
    def tiles(self) -> tuple[View, View]:
        """In the pipeline's stage."""
        return self.a_ring[self.pipeline.stage], self.b_ring[self.pipeline.stage]


@T.macro
def produce(operands: Operands, block: Expr) -> None:
    plan, pipeline = operands.plan, operands.pipeline
    if T.shuffle_elect(WARPGROUP) if plan.has_tma else True:
        for turn in T.serial(plan.turns(block)):
            row, col = plan.position(block, turn)
            for k in T.serial(plan.k_tiles):
                pipeline.acquire()
                if plan.has_tma:
                    T.mbarrier_arrive_expect_tx(pipeline.full, plan.stage_bytes)
                    _load_tile(plan.emitter, operands.a[row, k], operands.a_ring, pipeline)
                    _load_tile(plan.emitter, operands.b[col, k], operands.b_ring, pipeline)
                else:
                    TileCopy(operands.a[row, k], operands.tiles[0], WARPGROUP).run(unrolled=False)
                    TileCopy(operands.b[col, k], operands.tiles[1], WARPGROUP).run(unrolled=False)
                    T.fence_proxy_async()
                    T.mbarrier_arrive(pipeline.full)
                pipeline.advance()


def _load_tile(emitter: DescriptorEmitter, source: View, ring: Ring, pipeline: Pipeline) -> None:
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
            box.load((row, col, *[0] * (len(rest) - 1)), pointer, pipeline.full)
