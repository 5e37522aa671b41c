"""Completes a configuration: of the plans that agree with it, takes the one that the cost model finds fastest."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from ..intrinsics import WarpEmitter, WarpgroupEmitter
from ..intrinsics.emit.tma import MAX_BOX
from ..intrinsics.isa import find_mma
from .config import Config
from .cost import cycles
from .persistent import CONSUMER_REGISTERS, MOST_CONSUMERS, WARPGROUP
from .plan import Plan
from .problem import Problem


@dataclass(frozen=True)
class _Space:
    """What a schedule tries where the configuration is silent."""

    tiles: list[tuple[int, int]]
    depth_bytes: list[int]
    warps: list[tuple[int, int]]
    most_stages: int


_SPACES = {
    "persistent": _Space(
        tiles=[*product((128, 64), (256, 192, 128, 96, 64, 32, 16)), (256, 128), (256, 64)],
        depth_bytes=[128],
        warps=[(8, 1), (4, 1), (4, 2)],
        most_stages=8,
    ),
    "tiled": _Space(
        tiles=[(128, 256), *product((128, 64, 32, 16), (128, 64, 32))],
        depth_bytes=[128, 64],
        warps=[(2, 2), (2, 4), (1, 4), (4, 1), (4, 2), (1, 2), (2, 1), (1, 1), (4, 4)],
        most_stages=4,
    ),
}
# Loads wait in registers there, so a third stage would hide nothing more.
_AMD_SPACE = replace(_SPACES["tiled"], tiles=[(256, 256), (256, 128), *_SPACES["tiled"].tiles], most_stages=2)
_PANEL = 8
_LOOP_REGISTERS = 24
"""What a consumer needs beside its accumulator."""
_MOST_BLOCKS = 2**31 - 1


@lru_cache(maxsize=256)
def select(problem: Problem, config: Config) -> Plan[Any]:
    errors: list[ValueError] = []
    for schedule in _schedules(problem, config):
        space, plans = _space(problem, schedule), []
        tiles = [(*tile, size // problem.dtype.itemsize) for tile, size in product(space.tiles, space.depth_bytes)]
        grids = [config.warps] if config.warps else space.warps
        for tile, warps in product([config.tile] if config.tile else tiles, grids):
            try:
                plans.append(_plan(problem, replace(config, schedule=schedule, tile=tile, warps=warps)))
            except ValueError as error:
                errors.append(error)
        if plans:
            return min(plans, key=cycles)
    raise next((error for error in errors if "shared memory" in str(error)), errors[0])


def _space(problem: Problem, schedule: str) -> _Space:
    return _AMD_SPACE if problem.target.is_amd else _SPACES[schedule]


def _schedules(problem: Problem, config: Config) -> list[Any]:
    """Those to try, in order."""
    if config.schedule == "tiled":
        if config.blocks:
            raise ValueError("blocks is for the persistent schedule, not the tiled one")
        return ["tiled"]
    obstacle = _why_not_persistent(problem)
    if config.schedule == "persistent" or config.blocks:
        if obstacle:
            raise ValueError(f"the persistent schedule cannot serve this problem: {obstacle}")
        return ["persistent"]
    return ["tiled"] if obstacle else ["persistent", "tiled"]


def _why_not_persistent(problem: Problem) -> str | None:
    if "wgmma" not in problem.target.features:
        return f"{problem.target} has no wgmma"
    if problem.b_g2l_load:
        return "wgmma reads B from shared memory, not from registers"
    k_major = not problem.a_transposed and (problem.b_transposed or problem.b_preshuffle)
    if not k_major and not find_mma(problem.target, "warpgroup", problem.dtype).transposes:
        return f"wgmma reads {problem.dtype} only with K contiguous"
    if not problem.rows_are_aligned:
        return "TMA needs the rows of A and B to be multiples of 16 bytes"
    return None


def _plan(problem: Problem, config: Config) -> Plan[Any]:
    """For a configuration whose schedule, tile and warps are given."""
    assert config.schedule
    options: dict[str, Any] = {name: getattr(config, name) for name in ("tile", "warps", "fast_accum")}
    options |= {n: getattr(problem, n) for n in ("target", "a_transposed", "b_transposed", "k_pack", "b_preshuffle")}
    emitter: Any
    if config.schedule == "persistent":
        emitter = WarpgroupEmitter(problem.dtype, problem.accum, **options)
    else:
        emitter = WarpEmitter(problem.dtype, problem.accum, b_g2l_load=problem.b_g2l_load, **options)
    blocks = config.blocks or problem.target.processors
    plan = Plan(problem, emitter, config.stages or 2, config.panel or _PANEL, blocks)
    if config.schedule == "persistent":
        _check_persistent(plan)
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
    deeper = (replace(plan, stages=stages) for stages in range(_space(problem, config.schedule).most_stages, 1, -1))
    return next(plan for plan in deeper if plan.shared_bytes <= problem.target.shared_bytes)


def _check_persistent(plan: Plan[WarpgroupEmitter]) -> None:
    emitter = plan.emitter
    emitter._require(emitter.threads <= MOST_CONSUMERS * WARPGROUP, "the persistent schedule takes at most 8 warps")
    registers = emitter._partition.registers * plan.problem.accum.itemsize // 4
    emitter._require(registers + _LOOP_REGISTERS <= CONSUMER_REGISTERS, "the accumulator leaves too few registers")
    emitter._require(not emitter._b.order or emitter._b.shape[1] <= MAX_BOX, "K is too deep for TMA")
    for operand in (emitter._a, emitter._b):
        if not operand.order:
            emitter._swizzle(operand, (operand.shape[0], operand.shape[1]))
