"""A model of the machine, good enough to rank the plans for one shape. Its constants are fitted to H100 and H200.

Times are in clocks, and rates are for one SM and one clock.
"""

from collections.abc import Callable
from functools import lru_cache
from math import ceil
from typing import Any

from ..intrinsics import TmemEmitter, WarpEmitter, WarpgroupEmitter
from ..intrinsics.emit.operand import Operand
from ..schemes import BLOCK
from .formats.blocks import run_of
from .plan import Plan
from .problem import Shape

_WGMMA_BYTES = 3300
"""Multiply-adds at the power limit, times the bytes of an element. Warps reach half of it, and tcgen05 twice."""
_POWER_SAVING = 0.6
"""The share of the idle SMs' time that the others gain as clock speed."""
_TENSOR_CORES = 4
_MEMORY_BYTES, _STORE_BYTES, _SHARES_BYTES = 14.4, 42, 27
_LATENCY = 1700
"""From asking for a tile to having it."""
_LAUNCH, _SECOND_LAUNCH, _TASK = 4030, 2700, 750
_BARRIER, _WGMMA_DELAY = 30, 21
_MOST_REGISTERS = 256
"""CDNA allows more, but then no second wave shares the SIMD to fill the first one's pauses."""
_SPARE_REGISTERS = 56
"""What a warp-level kernel needs for addresses and loads in flight."""
_SPILLING = 10

# The decode schedule.
_DECODE_LAUNCH, _DECODE_WAVE, _DECODE_TASK, _SHARE = 3500, 971, 1600, 0.504
_DECODE_LATENCY, _INT4_LATENCY, _OWN_WORK, _CROWDING = 896, 1470, 0.859, 0.306
_DECODE_BYTES, _L2_BYTES = 16.1, 52.8
_TURN, _MMA, _FP8_MMA = 20.2, 9.77, 27.5
_WORD_IN_A_WARP, _STAGING, _BLOCK_SCALES = 1.18, 0.0114, 0.0877

# Warpgroups with scales.
_WORD, _LONE_WORD, _INT4_STAGE, _INT4_LAUNCH = 13.4, 4.62, 93, 2110
_BLOCK_STAGE, _PROMOTION, _OVERLAPPED, _RUN = 279, 0.472, 0.109, 2.78
_IN_TURN_STAGE, _IN_TURN = 217, 0.18
_SCALED_CLOCK = 0.872
"""Of the tensor cores' time at their peak."""


def cycles(plan: Plan[Any], shape: Shape, splits: int = 1) -> float:
    rows, cols, depth = plan.tiles(shape)
    tasks, steps = rows * cols * shape.batches * splits, ceil(depth / splits)
    time = (_decode if plan.recipe.schedule == "decode" else _in_steps)(plan, shape, tasks, steps)
    if splits > 1:  # The shares are written and read.
        shares = 2 * splits * shape.m * shape.n * plan.stored.itemsize
        time += _SECOND_LAUNCH + shares / (_SHARES_BYTES * plan.problem.target.processors)
    return time


def _slowest(*parts: float) -> float:
    """Of things that go on at once. Those that are nearly as slow hold it up a little."""
    return float(sum(part**4.8 for part in parts) ** (1 / 4.8))


def _in_steps(plan: Plan[Any], shape: Shape, tasks: int, steps: int) -> float:
    """Each SM takes one task at a time, and each step along K waits for the slowest of its parts."""
    problem, (m, n, k) = plan.problem, plan.recipe.tile
    share, height, itemsize = tasks / plan.blocks, min(m, shape.m), problem.dtype.itemsize
    grid, (a_way, b_way) = plan.grid(shape, tasks), problem.staging
    rounds = ceil(grid / plan.blocks)
    waves = rounds * ceil(tasks / grid)
    loaded = height * k * itemsize * (a_way != "resident") + plan.emitter._b.bytes * (b_way != "resident")
    rows = shape.m * itemsize + shape.n * plan.emitter._b.bytes / (n * k)
    moved = shape.batches * (rows * shape.k + shape.m * shape.n * problem.out.itemsize)
    moved *= 1.04 if shape.m > m else 1  # Blocks that share a tile of B do not all find it in L2.
    multiplying, reading, waiting = _step(plan)
    summing = steps * _slowest(
        multiplying * (1 - _POWER_SAVING * (1 - share / waves)),
        (reading + loaded) / problem.target.banks.line,
        moved / (_MEMORY_BYTES * problem.target.processors * steps * waves),
        waiting,
    )
    storing = height * n * plan.stored.itemsize / _STORE_BYTES + _TASK
    hidden = min(summing, storing) * (waves - 1) if isinstance(plan.emitter, TmemEmitter) else 0
    launch = _LAUNCH + _INT4_LAUNCH * problem.is_int4 + rounds * plan.panel_bytes / _L2_BYTES
    return float((launch + waves * (summing + storing) - hidden) * (_SPILLING if _spills(plan) else 1))


def _decode(plan: Plan[WarpEmitter], shape: Shape, tasks: int, steps: int) -> float:
    """Each warp waits for its tile before it asks for the next. Blocks crowd the SMs that came free first."""
    target, (m, n, _), emitter = plan.problem.target, plan.recipe.tile, plan.emitter
    weights, rows, work = emitter._b.bytes, emitter._a.bytes * min(m, shape.m) / m, _decode_work(plan)
    latency, residents = _INT4_LATENCY if plan.problem.is_int4 else _DECODE_LATENCY, plan.likely_residents
    chain = ceil(steps / plan.stages) * (latency + _OWN_WORK * work) + _DECODE_TASK + _SHARE * m * n * plan.stages

    def wave(blocks: int) -> float:
        even = ceil(blocks / target.processors)
        busiest = even + _CROWDING * (residents - even)
        memory = blocks * steps * weights / (_DECODE_BYTES * target.processors)
        return _slowest(chain, memory, busiest * steps * _slowest((weights + rows) / _L2_BYTES, work / _TENSOR_CORES))

    whole, rest = divmod(tasks, residents * target.processors)
    waves = [wave(residents * target.processors) if whole else 0, wave(rest) if rest else 0]
    return _DECODE_LAUNCH + whole * waves[0] + waves[1] + _DECODE_WAVE * (whole + bool(rest)) / residents


def _decode_work(plan: Plan[WarpEmitter]) -> float:
    """The clocks for which a warp's tile keeps its quarter of an SM busy."""
    (m, n, k), problem = plan.recipe.tile, plan.problem
    work = _TURN + m * n * k / 2048 * (_FP8_MMA if plan.emitter._promotes else _MMA)
    if problem.is_int4:
        return work + n * k / 256 * _word(plan) * _WORD_IN_A_WARP + m * k * _STAGING
    return work + m * k * _BLOCK_SCALES * bool(problem.group)


def _word(plan: Plan[Any]) -> float:
    """What a warp's word of codes takes from the tensor cores."""
    return _WORD * (1 if plan.product.gain > 1 else 2)


@lru_cache(maxsize=2**12)
def _step(plan: Plan[Any]) -> tuple[float, float, float]:
    """The clocks that it multiplies for, the bytes that it reads from shared memory, and the clocks that it waits."""
    return _STEPS[plan.emitter._unit](plan)


def _multiplying(plan: Plan[Any]) -> float:
    m, n, k = plan.recipe.tile
    return m * n * k * plan.problem.dtype.itemsize / _WGMMA_BYTES


def _descriptor_bytes(plan: Plan[TmemEmitter] | Plan[WarpgroupEmitter]) -> float:
    """A's cost a quarter less."""
    (m, n, k), height, width = plan.recipe.tile, plan.emitter._row.shape[0], plan.emitter._width
    return m // height * n // width * (0.75 * height + width) * k * plan.problem.dtype.itemsize


def _tmem(plan: Plan[TmemEmitter]) -> tuple[float, float, float]:
    return _multiplying(plan) / 2, _descriptor_bytes(plan), _LATENCY / (plan.stages - 1)


def _warpgroup(plan: Plan[WarpgroupEmitter]) -> tuple[float, float, float]:
    emitter, (m, n, k), multiplying = plan.emitter, plan.recipe.tile, _multiplying(plan)
    alone = emitter.threads == emitter._partition.unit_threads
    if plan.problem.group:
        return _with_scales(plan, alone)
    if emitter._promotes:  # A warpgroup pauses to add. A second one fills the pause, and fully only on large tiles.
        multiplying *= 1.5 if alone else 1.1 if emitter._turns.can_alternate else 1.25 if m * n < 128 * 256 else 1
    # Each instruction waits for the last one on the same sums.
    chain = k // emitter._row.shape[2] * max(emitter._partition.repeats[0] * n / 2, emitter._width / 2 + _WGMMA_DELAY)
    return multiplying, _descriptor_bytes(plan), _slowest(_LATENCY / (plan.stages - 1), _BARRIER + chain)


def _with_scales(plan: Plan[WarpgroupEmitter], alone: bool) -> tuple[float, float, float]:
    """Decoding or scaling adds to the tensor cores' time."""
    emitter, (m, n, k) = plan.emitter, plan.recipe.tile
    busy = _SCALED_CLOCK * m * n * k * plan.problem.dtype.itemsize / 4096
    if plan.problem.is_int4:
        busy += _INT4_STAGE + n * k / 1024 * (_word(plan) + _LONE_WORD * alone / emitter._partition.repeats[1] ** 0.5)
        reading: float = n // 64 * m * k * plan.problem.dtype.itemsize + emitter._b.bytes
    else:
        each = _OVERLAPPED if emitter._turns.overlap else _PROMOTION
        stage, each = (_IN_TURN_STAGE, _IN_TURN) if emitter._turns.can_alternate else (_BLOCK_STAGE, each)
        busy += stage + k / BLOCK * (each * emitter._turns.registers + _RUN * (n / run_of(n)) ** 2)
        reading = _descriptor_bytes(plan)
    return _multiplying(plan), reading, _slowest(_LATENCY / (plan.stages - 1), busy)


def _warp(plan: Plan[WarpEmitter]) -> tuple[float, float, float]:
    problem, emitter = plan.problem, plan.emitter
    depth, warps = emitter.tile[2] * problem.dtype.itemsize, emitter.threads // problem.target.warp_size
    reading = sum(
        warps * extent * depth * (4 if _is_gathered(plan, operand) or _is_direct(plan, operand) else 1)
        for operand, extent in zip(emitter._operands, emitter._partition.unit_shape, strict=True)
    )
    multiplying = 2 * _multiplying(plan) * max(1, _TENSOR_CORES / warps) + 2 * _BARRIER
    return multiplying, reading, _LATENCY / 2 / (plan.stages - 1)  # A second block shares the SM.


def _is_gathered(plan: Plan[WarpEmitter], operand: Operand) -> bool:
    """Without a transposing load, it comes an element at a time, with a register for each."""
    return not operand.k_major and (operand.dtype.itemsize == 1 or plan.problem.target.is_amd)


def _is_direct(plan: Plan[WarpEmitter], operand: Operand) -> bool:
    return plan.way(operand) == "direct"


@lru_cache(maxsize=2**12)
def _spills(plan: Plan[Any]) -> bool:
    problem, emitter = plan.problem, plan.emitter
    if not isinstance(emitter, WarpEmitter):
        return False
    registers = emitter._partition.registers * problem.accum.itemsize / 4
    for operand in emitter._operands:
        # A direct operand also has a mask and an address for each load.
        held = emitter._elements(operand) * (1.25 * emitter.k_steps if _is_direct(plan, operand) else 1)
        registers += held * max(2 if _is_gathered(plan, operand) else 1, operand.dtype.itemsize) / 4
    if problem.is_int4:  # The weights, once decoded.
        registers += 4 * emitter._elements(emitter._b)
    if problem.target.is_amd or not problem.rows_are_aligned:  # The next tile, or its narrow copies' addresses.
        registers += plan.stage_bytes / emitter.threads / 4
    if emitter._promotes or problem.group:  # Partial sums in flight, and scales.
        registers += emitter._partition.registers / 2
    if emitter._promotes and problem.group and "tcgen05" in problem.target.features:  # ptxas keeps more of them there.
        registers += emitter._partition.registers
    return registers + _SPARE_REGISTERS > min(_MOST_REGISTERS, problem.target.registers // emitter.threads)


_STEPS: dict[str, Callable[[Any], tuple[float, float, float]]] = {"warp": _warp, "warpgroup": _warpgroup, "tmem": _tmem}
