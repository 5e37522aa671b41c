"""Completes a configuration: of the plans that agree with it, takes the one that the cost model finds fastest."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from ..intrinsics import TmemEmitter, WarpEmitter, WarpgroupEmitter
from ..intrinsics.emit.descriptors import DescriptorEmitter
from ..intrinsics.emit.emitter import Emitter
from ..intrinsics.emit.tma import MAX_BOX
from ..intrinsics.emit.tmem import COLUMNS
from ..intrinsics.isa import mmas_on
from .config import Config
from .cost import cycles
from .persistent import ACCUMULATORS, CONSUMER_REGISTERS, MOST_CONSUMERS
from .pipeline import WARPGROUP
from .plan import Plan
from .problem import Problem


@dataclass(frozen=True)
class _Space:
    """What is tried with an emitter where the configuration is silent."""

    emitter: type[Emitter]
    tiles: list[tuple[int, int]]
    depth_bytes: list[int]
    warps: list[tuple[int, int]]
    most_stages: int


_HOPPER = _Space(
    WarpgroupEmitter,
    tiles=[*product((128, 64), (256, 192, 128, 96, 64, 32, 16)), (256, 128), (256, 64)],
    depth_bytes=[128],
    warps=[(8, 1), (4, 1), (4, 2)],
    most_stages=8,
)
_BLACKWELL = replace(_HOPPER, emitter=TmemEmitter, warps=[(4, 1)])
_TILED = _Space(
    WarpEmitter,
    tiles=[(128, 256), *product((128, 64, 32, 16), (128, 64, 32))],
    depth_bytes=[128, 64],
    warps=[(2, 2), (2, 4), (1, 4), (4, 1), (4, 2), (1, 2), (2, 1), (1, 1), (4, 4)],
    most_stages=4,
)
# Loads wait in registers there, so a third stage would hide nothing more.
_AMD = replace(_TILED, tiles=[(256, 256), (256, 128), *_TILED.tiles], most_stages=2)

_PANEL = 8
_LOOP_REGISTERS = 24
"""What a consumer needs beside its accumulator."""
_MOST_BLOCKS = 2**31 - 1


@lru_cache(maxsize=256)
def select(problem: Problem, config: Config) -> Plan[Any]:
    errors: list[ValueError] = []
    for space in _spaces(problem, config):
        tiles = [(*tile, size // problem.dtype.itemsize) for tile, size in product(space.tiles, space.depth_bytes)]
        grids, plans = [config.warps] if config.warps else space.warps, []
        for tile, warps in product([config.tile] if config.tile else tiles, grids):
            try:
                plans.append(_plan(problem, space, replace(config, tile=tile, warps=warps)))
            except ValueError as error:
                errors.append(error)
        if plans:
            return min(plans, key=cycles)
    raise next((error for error in errors if "shared memory" in str(error)), errors[0])


def _spaces(problem: Problem, config: Config) -> list[_Space]:
    """Those to try, in order."""
    tiled = _AMD if problem.target.is_amd else _TILED
    if config.schedule == "tiled":
        if config.blocks:
            raise ValueError("blocks is for the persistent schedule, not the tiled one")
        return [tiled]
    persistent = _BLACKWELL if "tcgen05" in problem.target.features else _HOPPER
    obstacle = _obstacle(problem, persistent)
    if config.schedule == "persistent" or config.blocks:
        if obstacle:
            raise ValueError(f"the persistent schedule cannot serve this problem: {obstacle}")
        return [persistent]
    return [tiled] if obstacle else [persistent, tiled]


def _obstacle(problem: Problem, persistent: _Space) -> str | None:
    rows = mmas_on(problem.target, persistent.emitter._unit)
    if not rows:
        return f"{problem.target} has no wgmma or tcgen05"
    row = next((row for row in rows if (row.dtype, row.accum) == (problem.dtype, problem.accum)), None)
    if row is None:
        return f"it does not sum {problem.dtype} in {problem.accum}"
    if problem.b_g2l_load:
        return "it reads B from shared memory, not from registers"
    k_major = not problem.a_transposed and (problem.b_transposed or problem.b_preshuffle)
    if not k_major and not row.transposes:
        return f"it reads {problem.dtype} only with K contiguous"
    if "tma" in problem.target.features and not problem.rows_are_aligned:
        return "TMA needs the rows of A and B to be multiples of 16 bytes"
    return None


def _plan(problem: Problem, space: _Space, config: Config) -> Plan[Any]:
    """For a configuration whose tile and warps are given."""
    options: dict[str, Any] = {name: getattr(config, name) for name in ("tile", "warps", "fast_accum")}
    options |= {n: getattr(problem, n) for n in ("target", "a_transposed", "b_transposed", "k_pack", "b_preshuffle")}
    if problem.b_g2l_load:
        options["b_g2l_load"] = True
    emitter, blocks = space.emitter(problem.dtype, problem.accum, **options), config.blocks or problem.target.processors
    plan = Plan(problem, emitter, config.stages or 2, config.panel or _PANEL, blocks)
    if isinstance(emitter, DescriptorEmitter):
        _check_persistent(emitter)
    if plan.shared_bytes > problem.target.shared_bytes:
        raise ValueError(
            f"{plan.stages} stages of the tile {config.tile} need {plan.shared_bytes} bytes of shared memory, "
            f"and {problem.target} has {problem.target.shared_bytes}; take fewer stages or a smaller tile"
        )
    most = _MOST_BLOCKS // (emitter.threads if problem.target.is_amd else 1)  # AMD counts a grid in threads.
    if plan.raster.count > most:
        raise ValueError(f"the output has more than {most} tiles of {config.tile}; take a larger tile")
    if config.stages:
        return plan
    deeper = (replace(plan, stages=stages) for stages in range(space.most_stages, 1, -1))
    return next(plan for plan in deeper if plan.shared_bytes <= problem.target.shared_bytes)


def _check_persistent(emitter: DescriptorEmitter) -> None:
    emitter._require(emitter.threads <= MOST_CONSUMERS * WARPGROUP, "the persistent schedule takes at most 8 warps")
    if isinstance(emitter, TmemEmitter):
        emitter._require(ACCUMULATORS * emitter._columns <= COLUMNS, f"TMEM must hold {ACCUMULATORS} accumulators")
    else:
        registers = emitter._partition.registers * emitter._row.accum.itemsize // 4
        emitter._require(registers + _LOOP_REGISTERS <= CONSUMER_REGISTERS, "the accumulator leaves too few registers")
    emitter._require(not emitter._b.order or emitter._b.shape[1] <= MAX_BOX, "K is too deep for TMA")
    for operand in (emitter._a, emitter._b):
        if not operand.order:
            emitter._swizzle(operand, (operand.shape[0], operand.shape[1]))
