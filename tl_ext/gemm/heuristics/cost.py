"""A model of the machine, good enough to rank the kernels for one shape. Its constants are fitted to H100 and H200.

Times are in clocks, and rates are for one SM and one clock.
"""

from collections.abc import Callable
from functools import lru_cache
from math import ceil, gcd
from typing import Any

from ...intrinsics.emit import Operand, TmemEmitter, WarpEmitter, WarpgroupEmitter
from ..desc import Shape
from ..kernels.base import GemmKernel
from ..kernels.decode import DecodeKernel

_WGMMA_BYTES = 3300
"""Multiply-adds at the power limit, times the bytes of an element. Warps reach half of it, and tcgen05 twice."""
_POWER_SAVING = 0.6
"""The share of the idle SMs' time that the others gain as clock speed."""
_TENSOR_CORES = 4
_MEMORY_BYTES, _STORE_BYTES, _PARTIALS_BYTES = 14.4, 42, 27
_LATENCY = 1700
"""From asking for a tile to having it."""
_LAUNCH, _SECOND_LAUNCH, _TILE = 4030, 2700, 750
_BARRIER, _WGMMA_DELAY = 30, 21
_MOST_REGISTERS = 256
"""CDNA allows more, but then no second wave shares the SIMD to fill the first one's pauses."""
_SPARE_REGISTERS = 56
"""What a warp-level kernel needs for addresses and loads in flight."""
_SPILLING = 10

# The decode schedule.
_DECODE_LAUNCH, _DECODE_WAVE, _DECODE_TILE, _PARTIAL = 3500, 971, 1600, 0.504
_DECODE_LATENCY, _CODES_LATENCY, _OWN_WORK, _CROWDING = 896, 1470, 0.859, 0.306
_DECODE_BYTES, _L2_BYTES = 16.1, 52.8
_K_TILE, _MMA, _FP8_MMA = 20.2, 9.77, 27.5
_WORD_IN_A_WARP, _STAGING, _BLOCK_SCALES = 1.18, 0.0114, 0.0877
_FEW_REGISTERS = 80
"""ptxas takes what registers it may, unless the tile is so small that it has no use for more than these."""

# Warpgroups with scales.
_WORD, _LONE_WORD, _CODES_STAGE, _CODES_LAUNCH = 13.4, 4.62, 93, 2110
_BLOCK_STAGE, _PROMOTION, _OVERLAPPED, _RUN = 279, 0.472, 0.109, 2.78
_PING_PONG_STAGE, _PING_PONG = 217, 0.18
_SCALED_CLOCK = 0.872
"""Of the tensor cores' time at their peak."""


def cycles(kernel: GemmKernel[Any], shape: Shape, splits: int = 1) -> float:
    rows, cols, depth = kernel.config.tile_counts(shape)
    tiles, steps = rows * cols * shape.batches * splits, ceil(depth / splits)
    time = (_decode if kernel.config.schedule == "decode" else _in_steps)(kernel, shape, tiles, steps)  # type: ignore[arg-type]
    if splits > 1:  # The partials are written and read.
        partials = 2 * splits * shape.m * shape.n * kernel.stored.itemsize
        time += _SECOND_LAUNCH + partials / (_PARTIALS_BYTES * kernel.target.processors)
    return time


def _slowest(*parts: float) -> float:
    """Of things that go on at once. Those that are nearly as slow hold it up a little."""
    return float(sum(part**4.8 for part in parts) ** (1 / 4.8))


def _in_steps(kernel: GemmKernel[Any], shape: Shape, tiles: int, steps: int) -> float:
    """Each SM takes one tile at a time, and each step along K waits for the slowest of its parts."""
    desc, (m, n, k) = kernel.desc, kernel.config.tile
    share, height, itemsize = tiles / kernel.blocks, min(m, shape.m), desc.dtype.itemsize
    grid, (a_path, b_path) = kernel.grid(shape, tiles), desc.staging
    rounds = ceil(grid / kernel.blocks)
    waves = rounds * ceil(tiles / grid)
    loaded = height * k * itemsize * (a_path != "resident") + kernel.operands[1].bytes * (b_path != "resident")
    rows = shape.m * itemsize + shape.n * kernel.operands[1].bytes / (n * k)
    moved = shape.batches * (rows * shape.k + shape.m * shape.n * desc.out.itemsize)
    moved *= 1.04 if shape.m > m else 1  # Blocks that share a tile of B do not all find it in L2.
    multiplying, reading, waiting = _step(kernel)
    summing = steps * _slowest(
        multiplying * (1 - _POWER_SAVING * (1 - share / waves)),
        (reading + loaded) / desc.target.banks.line,
        moved / (_MEMORY_BYTES * desc.target.processors * steps * waves),
        waiting,
    )
    storing = height * n * kernel.stored.itemsize / _STORE_BYTES + _TILE
    hidden = min(summing, storing) * (waves - 1) if isinstance(kernel.emitter, TmemEmitter) else 0
    launch = _LAUNCH + _CODES_LAUNCH * desc.format.decodes + rounds * kernel.resident_bytes / _L2_BYTES
    return float((launch + waves * (summing + storing) - hidden) * (_SPILLING if _spills(kernel) else 1))


def _decode(kernel: DecodeKernel, shape: Shape, tiles: int, steps: int) -> float:
    """Each warp waits for its tile before it asks for the next. Blocks crowd the SMs that came free first."""
    target, (m, n, _), (room, registers) = kernel.target, kernel.config.tile, kernel.occupancy
    weights, rows, work = kernel.operands[1].bytes, kernel.operands[0].bytes * min(m, shape.m) / m, _decode_work(kernel)
    latency = _CODES_LATENCY if kernel.desc.format.decodes else _DECODE_LATENCY
    blocks_per_sm = room if registers <= _FEW_REGISTERS else kernel.min_blocks_per_sm
    warps = kernel.config.stages
    chain = ceil(steps / warps) * (latency + _OWN_WORK * work) + _DECODE_TILE + _PARTIAL * m * n * warps

    def wave(blocks: int) -> float:
        even = ceil(blocks / target.processors)
        busiest = even + _CROWDING * (blocks_per_sm - even)
        memory = blocks * steps * weights / (_DECODE_BYTES * target.processors)
        return _slowest(chain, memory, busiest * steps * _slowest((weights + rows) / _L2_BYTES, work / _TENSOR_CORES))

    whole, rest = divmod(tiles, blocks_per_sm * target.processors)
    waves = [wave(blocks_per_sm * target.processors) if whole else 0, wave(rest) if rest else 0]
    return _DECODE_LAUNCH + whole * waves[0] + waves[1] + _DECODE_WAVE * (whole + bool(rest)) / blocks_per_sm


def _decode_work(kernel: GemmKernel[WarpEmitter]) -> float:
    """The clocks for which a warp's tile keeps its quarter of an SM busy."""
    (m, n, k), desc = kernel.config.tile, kernel.desc
    work = _K_TILE + m * n * k / 2048 * (_FP8_MMA if kernel.emitter.promotes else _MMA)
    if desc.format.decodes:
        return work + n * k / 256 * (_WORD * kernel.step_type.decode_cost) * _WORD_IN_A_WARP + m * k * _STAGING
    return work + m * k * _BLOCK_SCALES * bool(desc.format.group)


@lru_cache(maxsize=2**12)
def _step(kernel: GemmKernel[Any]) -> tuple[float, float, float]:
    """The clocks that it multiplies for, the bytes that it reads from shared memory, and the clocks that it waits."""
    return _STEPS[kernel.emitter.unit](kernel)


def _multiplying(kernel: GemmKernel[Any]) -> float:
    m, n, k = kernel.config.tile
    return m * n * k * kernel.desc.dtype.itemsize / _WGMMA_BYTES


def _descriptor_bytes(kernel: GemmKernel[TmemEmitter] | GemmKernel[WarpgroupEmitter]) -> float:
    """A's cost a quarter less."""
    (m, n, k), height, width = kernel.config.tile, kernel.emitter.instruction.shape[0], kernel.emitter.width
    return m // height * n // width * (0.75 * height + width) * k * kernel.desc.dtype.itemsize


def _tmem(kernel: GemmKernel[TmemEmitter]) -> tuple[float, float, float]:
    return _multiplying(kernel) / 2, _descriptor_bytes(kernel), _LATENCY / (kernel.config.stages - 1)


def _warpgroup(kernel: GemmKernel[WarpgroupEmitter]) -> tuple[float, float, float]:
    emitter, (m, n, k), multiplying = kernel.emitter, kernel.config.tile, _multiplying(kernel)
    alone = emitter.threads == emitter.partition.unit_threads
    if kernel.desc.format.group:
        return _with_scales(kernel, alone)
    if emitter.promotes:  # A warpgroup pauses to add. A second one fills the pause, and fully only on large tiles.
        multiplying *= 1.5 if alone else 1.1 if emitter.batches.can_ping_pong else 1.25 if m * n < 128 * 256 else 1
    # Each instruction waits for the last one on the same sums.
    count = k // emitter.instruction.shape[2]
    chain = count * max(emitter.partition.repeats[0] * n / 2, emitter.width / 2 + _WGMMA_DELAY)
    return multiplying, _descriptor_bytes(kernel), _slowest(_LATENCY / (kernel.config.stages - 1), _BARRIER + chain)


def _with_scales(kernel: GemmKernel[WarpgroupEmitter], alone: bool) -> tuple[float, float, float]:
    """Decoding or scaling adds to the tensor cores' time."""
    emitter, (m, n, k) = kernel.emitter, kernel.config.tile
    busy = _SCALED_CLOCK * m * n * k * kernel.desc.dtype.itemsize / 4096
    if kernel.desc.format.decodes:
        word = _WORD * kernel.step_type.decode_cost + _LONE_WORD * alone / emitter.partition.repeats[1] ** 0.5
        busy += _CODES_STAGE + n * k / 1024 * word
        reading: float = n // 64 * m * k * kernel.desc.dtype.itemsize + kernel.operands[1].bytes
    else:
        each = _OVERLAPPED if emitter.batches.overlap else _PROMOTION
        stage, each = (_PING_PONG_STAGE, _PING_PONG) if emitter.batches.can_ping_pong else (_BLOCK_STAGE, each)
        group = kernel.desc.format.group
        busy += stage + k / group * (each * emitter.batches.registers + _RUN * (n / gcd(n, group)) ** 2)
        reading = _descriptor_bytes(kernel)
    return _multiplying(kernel), reading, _slowest(_LATENCY / (kernel.config.stages - 1), busy)


def _warp(kernel: GemmKernel[WarpEmitter]) -> tuple[float, float, float]:
    desc, emitter = kernel.desc, kernel.emitter
    depth, warps = emitter.tile[2] * desc.dtype.itemsize, emitter.threads // desc.target.warp_size
    reading = sum(
        warps * extent * depth * (4 if _is_gathered(kernel, operand) or kernel.path(operand) == "direct" else 1)
        for operand, extent in zip(kernel.operands, emitter.partition.unit_shape, strict=True)
    )
    multiplying = 2 * _multiplying(kernel) * max(1, _TENSOR_CORES / warps) + 2 * _BARRIER
    return multiplying, reading, _LATENCY / 2 / (kernel.config.stages - 1)  # A second block shares the SM.


def _is_gathered(kernel: GemmKernel[WarpEmitter], operand: Operand) -> bool:
    """Without a transposing load, it comes an element at a time, with a register for each."""
    return not operand.k_major and (operand.dtype.itemsize == 1 or kernel.target.is_amd)


@lru_cache(maxsize=2**12)
def _spills(kernel: GemmKernel[Any]) -> bool:
    desc, emitter = kernel.desc, kernel.emitter
    if not isinstance(emitter, WarpEmitter):
        return False
    registers = emitter.partition.registers * desc.accum.itemsize / 4
    for operand, path in zip(kernel.operands, desc.staging, strict=True):  # A direct load has a mask and an address.
        held = emitter.elements(operand) * (1.25 * emitter.k_steps if path == "direct" else 1)
        registers += held * max(2 if _is_gathered(kernel, operand) else 1, operand.dtype.itemsize) / 4
    if desc.format.decodes:  # The weights, once decoded.
        registers += 4 * emitter.elements(kernel.operands[1])
    if desc.target.is_amd or not desc.rows_are_aligned:  # The next tile, or its narrow copies' addresses.
        registers += kernel.stage_bytes / emitter.threads / 4
    if emitter.promotes or desc.format.group:  # Partial sums in flight, and scales.
        registers += emitter.partition.registers / 2
    if emitter.promotes and desc.format.group and "tcgen05" in desc.target.features:  # ptxas keeps more of them there.
        registers += emitter.partition.registers
    return registers + _SPARE_REGISTERS > min(_MOST_REGISTERS, desc.target.registers // emitter.threads)


_STEPS: dict[str, Callable[[Any], tuple[float, float, float]]] = {"warp": _warp, "warpgroup": _warpgroup, "tmem": _tmem}
