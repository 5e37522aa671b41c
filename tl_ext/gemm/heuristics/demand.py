"""Counts what a launch asks of each part of the machine. Clocks are at the part's peak rate."""

from functools import lru_cache
from typing import Any, NamedTuple

from ...intrinsics.emit import Operand, TmemEmitter, WarpEmitter, WarpgroupEmitter
from ...intrinsics.layout import CORE_ROWS, ceil_div
from ..config import GemmConfig
from ..desc import Shape
from ..kernels.base import GemmKernel
from ..kernels.decode import DecodeKernel
from ..kernels.hopper import HopperKernel
from .registers import is_gathered, spills

_GIGAHERTZ = 1.8
_TENSOR_CORES = 4
_TENSOR_BYTES = {"warp": 2048, "warpgroup": 4096, "tmem": 8192}
"""An SM's multiply-adds in a clock, times the bytes of an element."""
_PORT_BYTES = 64
"""That an SM can take from L2, or from another SM, in a clock."""
_SPILLING = 10


class Demand(NamedTuple):
    """Of the busiest SM, unless it is a mean."""

    launches: float
    waves: float
    """Each starts with empty stages, and ends with a store."""
    memory: float
    """The clocks in which each tensor moves once."""
    round_trips: float
    """To memory, one after the other: the bytes to load over the bytes in flight."""
    tensor: float
    own_tensor: float
    """The tensor cores' clocks for one warp."""
    mean_tensor: float
    """Which sets the power, and so the clock rate."""
    shared: float
    """The clocks of reading shared memory."""
    loaded: float
    """The clocks of taking tiles from L2."""
    uncoalesced: float = 0
    """Their mean where neighbouring SMs do not ask for the same lines, so that L2 serves each on its own."""
    words: float = 0
    """Of codes, that each warp of a warpgroup decodes."""
    pauses: float = 0
    """The steps at which a warp stops to decode or to promote."""
    exchanged: float = 0
    """The clocks of moving split K's partials."""
    peers: float = 0
    """The other blocks of its cluster."""


def demand_of(kernel: GemmKernel[Any], config: GemmConfig, shape: Shape) -> Demand:
    """`config` is one of the kernel's launches."""
    desc, target, (rows, cols, k_tiles) = kernel.desc, kernel.target, config.tile_counts(shape)
    (_, n, k), b = config.tile, kernel.operands[1]
    moved = shape.n * (shape.k * b.bytes / (n * k) + shape.m * desc.out.itemsize) * shape.batches
    memory = moved * _GIGAHERTZ / (target.bandwidth * target.processors)
    tiles, steps = rows * cols * shape.batches * config.splits, ceil_div(k_tiles, config.splits)
    count = _decode if isinstance(kernel, DecodeKernel) else _in_stages
    demand = count(kernel, config, shape, tiles, steps, memory)  # type: ignore[arg-type]
    if config.has_partials:  # They are written and read.
        partials = 2 * config.splits * shape.m * shape.n * desc.accum.itemsize / target.processors
        return demand._replace(launches=2, exchanged=partials / _PORT_BYTES / 4)
    return demand


def _in_stages(
    kernel: GemmKernel[Any], config: GemmConfig, shape: Shape, tiles: int, steps: int, memory: float
) -> Demand:
    target, step, occupancy, cluster = kernel.target, _step(kernel), kernel.occupancy, 1
    if isinstance(kernel, HopperKernel) and (cluster := config.cluster) > 1:
        at_once = target.clusters[occupancy - 1][cluster - 1] * cluster
    else:
        at_once = min(kernel.blocks, kernel.grid(shape, tiles)) if kernel.desc.resident_k else kernel.blocks
    waves, own_tiles, mean_tiles = (
        ceil_div(tiles, at_once),
        ceil_div(tiles * occupancy, at_once),
        tiles / target.processors,
    )
    tokens: float = config.width or config.tile[0]
    if isinstance(kernel, HopperKernel) and kernel.cuts_rows and waves > 1:  # An SM gets wide tiles and narrow ones.
        tokens = max(kernel.widths[0], ceil_div(shape.m, CORE_ROWS) * CORE_ROWS / ceil_div(shape.m, tokens))
    tensor, loaded = (
        steps * tokens * step.tensor,
        steps * (min(tokens, shape.m) * step.a_bytes + step.b_bytes) / _PORT_BYTES,
    )
    is_split = cluster > 1 and config.splits > 1
    return Demand(
        launches=1,
        waves=waves * (1 + 1 / occupancy),
        memory=memory,
        round_trips=waves * steps / step.in_flight,
        tensor=own_tiles * tensor,
        own_tensor=waves * tensor * _TENSOR_CORES / step.warps,
        mean_tensor=mean_tiles * tensor / target.mma_slowdown,
        shared=own_tiles * steps * (tokens * step.shared_each + step.shared) / target.banks.line,
        loaded=own_tiles * loaded + kernel.resident_bytes / _PORT_BYTES,
        uncoalesced=mean_tiles * loaded * is_split,
        words=own_tiles * steps * step.words,
        pauses=waves * steps * step.pauses,
        exchanged=own_tiles * tokens * config.tile[1] * 4 / _PORT_BYTES * is_split,
        peers=cluster - 1,
    )


def _decode(kernel: DecodeKernel, config: GemmConfig, shape: Shape, tiles: int, steps: int, memory: float) -> Demand:
    """Each warp waits for its tile before it asks for the next."""
    target, step, (m, _, _), occupancy = kernel.target, _step(kernel), config.tile, kernel.occupancy
    own_tiles, turns = ceil_div(tiles, target.processors), ceil_div(steps, config.stages)
    waves, tensor = ceil_div(own_tiles, occupancy), m * step.tensor
    return Demand(
        launches=1,
        waves=1.5 * (own_tiles if waves > 1 else 1) / occupancy,
        memory=memory,
        round_trips=1.25 * waves * turns,
        tensor=own_tiles * steps * tensor,
        own_tensor=waves * turns * tensor * _TENSOR_CORES,
        mean_tensor=0,
        shared=0,
        loaded=own_tiles * steps * (min(m, shape.m) * step.a_bytes + step.b_bytes) / _PORT_BYTES,
        words=own_tiles * steps * step.words,
    )


class _Step(NamedTuple):
    """A block's demand for one tile of K."""

    tensor: float
    """Clocks, for each token."""
    a_bytes: float
    """That it loads, for each token."""
    b_bytes: float
    shared_each: float
    """The bytes that it reads from shared memory for each token, and beside those."""
    shared: float
    words: float
    pauses: bool
    warps: int
    in_flight: float
    """Tiles."""


@lru_cache(maxsize=2**12)
def _step(kernel: GemmKernel[Any]) -> _Step:
    desc, emitter, (m, n, k), (a, b) = kernel.desc, kernel.emitter, kernel.config.tile, kernel.operands
    depth, warps = k * desc.dtype.itemsize, emitter.threads // desc.target.warp_size
    tensor = n * depth / _TENSOR_BYTES[emitter.unit] * desc.target.mma_slowdown
    if isinstance(emitter, WarpEmitter):  # Each warp reads its own part of both.
        parts = zip(kernel.operands, emitter.partition.unit_shape, strict=True)
        each, shared = (
            0.0,
            1.0 * sum(warps * extent * depth * (4 if _is_narrow(kernel, x) else 1) for x, extent in parts),
        )
        tensor *= _SPILLING if not isinstance(kernel, DecodeKernel) and spills(kernel) else 1
        in_flight = 2 * (kernel.config.stages - 1)  # A second block shares the SM.
    else:
        each, shared = _read_by_descriptors(kernel, emitter)
        in_flight = kernel.config.stages - kernel.step_type.pending
    loads = (operand.bytes * (kernel.path(operand) != "resident") for operand in (a, b))
    words = n * k / 256 * kernel.step_type.decode_cost
    pauses = desc.format.decodes or emitter.promotes or isinstance(emitter, WarpEmitter)
    return _Step(tensor, next(loads) / m, next(loads), each, shared, words, pauses, warps, in_flight)


def _read_by_descriptors(kernel: GemmKernel[Any], emitter: WarpgroupEmitter | TmemEmitter) -> tuple[float, float]:
    """For each token, and beside those. Each instruction reads its part of both operands."""
    (_, n, k), (height, _, _) = kernel.config.tile, emitter.instruction.shape
    depth = k * kernel.desc.dtype.itemsize
    if not emitter.swaps:
        return n * depth / height + n // emitter.width * depth, 0
    scales = emitter.threads * ("A" in kernel.scale_tiles)  # Each thread needs those of a quarter of the tokens.
    return n // height * depth + scales, kernel.operands[1].bytes


def _is_narrow(kernel: GemmKernel[WarpEmitter], operand: Operand) -> bool:
    """Whether its loads take few bytes at a time."""
    return kernel.path(operand) == "direct" or is_gathered(kernel, operand)
