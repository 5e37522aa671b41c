"""A model of the machine, good enough to rank the plans for one problem. Rates are for one SM and one clock."""

from collections.abc import Callable
from math import ceil
from typing import Any

from ..intrinsics import TmemEmitter, WarpEmitter, WarpgroupEmitter
from .plan import Plan
from .problem import Shape

_WGMMA_BYTES = 4096
"""Multiply-adds, times the bytes of an element. Warp-level instructions reach half of it, and tcgen05 twice."""
_TENSOR_CORES = 4
_L2_BYTES = 56
_STORE_BYTES = 32
_LATENCY = 900
"""The clocks from asking for a tile to having it."""
_BARRIER = 60
_POWER_SAVING = 0.03
"""At the power limit, SMs that idle in the last wave give up to this share of the time back as clock speed."""
_MOST_REGISTERS = 256
"""CDNA allows more, but then no second wave shares the SIMD to fill the first one's pauses."""
_SPARE_REGISTERS = 56
"""What a warp-level kernel needs for addresses and loads in flight."""


def cycles(plan: Plan[Any], shape: Shape, splits: int = 1) -> float:
    """The busiest SM's clocks. Each step along K waits for the slowest of its parts, and a little for the rest."""
    problem, emitter = plan.problem, plan.emitter
    (m, n, k), (rows, cols, k_tiles) = emitter.tile, plan.tiles(shape)
    depth = k * problem.dtype.itemsize
    multiplying, reading = _STEPS[emitter._unit](plan)
    loading = (m + n) * depth / _L2_BYTES
    parts = multiplying, reading / problem.target.banks.line, loading, _LATENCY / (plan.stages - 1)
    step = max(parts) + sum(parts) / 8
    share = max(1, rows * cols * shape.batches * splits / plan.blocks)
    waves = ceil(share) - min(ceil(share) - share, _POWER_SAVING * share)
    summing: float = ceil(k_tiles / splits) * step + 3000 * plan.recipe.is_split
    storing: float = m * n * problem.out.itemsize / _STORE_BYTES + _LATENCY / 2
    hidden = min(summing, storing) * (waves - 1) if isinstance(emitter, TmemEmitter) else 0
    return waves * (summing + storing) - hidden


def _tmem(plan: Plan[TmemEmitter]) -> tuple[float, float]:
    """The clocks that a step multiplies for, and the bytes that it reads from shared memory."""
    m, n, k = plan.emitter.tile
    depth = k * plan.problem.dtype.itemsize
    return m * n * depth / (2 * _WGMMA_BYTES), _descriptor_bytes(plan)


def _descriptor_bytes(plan: Plan[TmemEmitter] | Plan[WarpgroupEmitter]) -> int:
    (m, n, k), height, width = plan.emitter.tile, plan.emitter._row.shape[0], plan.emitter._width
    return m // height * n // width * (height + width) * k * plan.problem.dtype.itemsize


def _warpgroup(plan: Plan[WarpgroupEmitter]) -> tuple[float, float]:
    emitter = plan.emitter
    m, n, k = emitter.tile
    multiplying = m * n * k * plan.problem.dtype.itemsize / _WGMMA_BYTES
    if emitter._promotes:  # A warpgroup pauses to add. A second one fills the pause, and fully only on large tiles.
        alone = emitter.threads == emitter._partition.unit_threads
        multiplying *= 1.5 if alone else 1.25 if m * n < 128 * 256 else 1
    return multiplying, _descriptor_bytes(plan)


def _warp(plan: Plan[WarpEmitter]) -> tuple[float, float]:
    problem, emitter = plan.problem, plan.emitter
    m, n, k = emitter.tile
    depth, warps = k * problem.dtype.itemsize, emitter.threads // problem.target.warp_size
    multiplying = m * n * depth / (_WGMMA_BYTES / 2) * max(1, _TENSOR_CORES / warps) + _BARRIER
    reading, registers = 0.0, emitter._partition.registers * problem.accum.itemsize / 4
    for operand, extent in zip((emitter._a, emitter._b), emitter._partition.unit_shape, strict=True):
        # Without a transposing load, it comes an element at a time, with a register for each.
        gathered = not operand.k_major and (operand.dtype.itemsize == 1 or problem.target.is_amd)
        direct = problem.b_g2l_load and operand is emitter._b
        reading += warps * extent * depth * (4 if gathered or direct else 1)
        held = emitter._elements(operand) * (emitter.k_steps if direct else 1)
        registers += held * (max(2, operand.dtype.itemsize) if gathered else operand.dtype.itemsize) / 4
    if problem.target.is_amd or not problem.rows_are_aligned:  # The next tile, or its narrow copies' addresses.
        registers += plan.stage_bytes / emitter.threads / 4
    if emitter._promotes:  # Partial sums in flight.
        registers += emitter._partition.registers / 2
    available = min(_MOST_REGISTERS, problem.target.registers // emitter.threads)
    spills = registers + _SPARE_REGISTERS > available
    return multiplying * (10 if spills else 1), reading


_STEPS: dict[str, Callable[[Any], tuple[float, float]]] = {"warp": _warp, "warpgroup": _warpgroup, "tmem": _tmem}
