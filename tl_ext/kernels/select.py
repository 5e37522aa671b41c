"""The plans that could serve a problem."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from ..intrinsics.isa.dtypes import FP8
from ..schemes import int4_order
from .config import Config
from .plan import Plan, Recipe, Schedule
from .planner import TooLarge, make_plan, persistent_obstacle, require_persistent
from .problem import Problem


@dataclass(frozen=True)
class _Space:
    """What is tried with a schedule where the configuration is silent."""

    schedule: Schedule
    tiles: list[tuple[int, int, int]]
    """M, N, and the bytes along K."""
    warps: list[tuple[int, int]]
    most_stages: int


# Many widths, so that one of them gives each SM an equal share of any N.
_HOPPER = _Space(
    "persistent",
    tiles=[
        *product([128], (256, 224, 192, 176, 160, 144, 128, 112, 96, 80, 64, 48, 32), [128]),
        *product((256, 192, 64), (128, 96, 64), [128]),
        *product([64], (112, 64, 48, 32, 16), [256]),
    ],
    warps=[(8, 1), (4, 1), (4, 2)],
    most_stages=12,
)
_BLACKWELL = replace(_HOPPER, warps=[(4, 1)])
_TILED = _Space(
    "tiled",
    tiles=[*product([128], [256], (128, 64)), *product((128, 64, 32, 16), (128, 64, 32), (128, 64))],
    warps=[(2, 2), (2, 4), (1, 4), (4, 1), (4, 2), (1, 2), (2, 1), (1, 1), (4, 4)],
    most_stages=4,
)
# Loads wait in registers there, so a third stage would hide nothing more.
_AMD = replace(_TILED, tiles=[*product([256], (256, 128), (128, 64)), *_TILED.tiles], most_stages=2)
_HOPPER_BLOCKS = replace(
    _HOPPER,
    tiles=[*_HOPPER.tiles, (128, 64, 256), *product([64], (128, 96), [256])],
    warps=[(8, 1), (4, 1)],
)
# wgmma's width runs along M there, and warpgroups lie side by side.
_HOPPER_INT4 = _Space(
    "persistent",
    tiles=[
        *product((256, 224, 192, 160, 128), [128], [256]),
        *product((256, 192), (128, 64), [128]),
        (128, 256, 128),
        (128, 64, 256),
        *product((64, 32, 16), (256, 192), [256]),
        *product((96, 64, 48, 32, 16), (128, 64), [512]),
    ],
    warps=[(1, 8), (1, 4)],
    most_stages=12,
)
# N, the elements of 16 bits along K, and the warps. For 8-bit elements K is twice that.
_DECODE = [
    (8, 128, 8),
    (16, 128, 8),
    (16, 128, 16),
    (16, 128, 5),
    (24, 128, 8),
    (32, 64, 8),
    (32, 128, 8),
    (32, 128, 4),
]
_DECODE_INT4 = [
    *((16, 256, warps) for warps in (16, 8, 5, 4)),
    *((32, 256, warps) for warps in (16, 8, 5, 4)),
    (16, 512, 8),
    (48, 256, 8),
    (48, 128, 16),
    (64, 128, 8),
    (64, 128, 4),
    (112, 128, 4),
]

_ANY = Config()


@lru_cache(maxsize=256)
def plans(problem: Problem, config: Config = _ANY) -> list[Plan[Any]]:
    """Those of the best schedule that has any which agree with the configuration."""
    errors: list[ValueError] = []
    for space in _spaces(problem, config):
        if found := _plans_in(space, problem, config, errors):
            return found
    too_large = (error for error in errors if isinstance(error, TooLarge))
    raise min(too_large, key=lambda error: error.needed, default=errors[0])


@lru_cache(maxsize=256)
def general_plans(problem: Problem) -> list[Plan[Any]]:
    """With those that only a general program can follow: the decode schedule, and splits of K."""
    sizes = _DECODE_INT4 if problem.is_int4 else _DECODE if problem.b_preshuffle else []
    decoding = [
        Recipe("decode", (m, n, k * 2 // problem.dtype.itemsize), (1, 1), warps)
        for m, (n, k, warps) in product((16, 8) if problem.is_int4 or problem.dtype in FP8 else [16], sizes)
    ]
    found = list(plans(problem))
    for recipe in (
        *decoding,
        *(replace(each, is_split=True) for each in (*(plan.recipe for plan in found), *decoding)),
    ):
        with suppress(ValueError):
            found.append(make_plan(problem, recipe))
    return found


def _plans_in(space: _Space, problem: Problem, config: Config, errors: list[ValueError]) -> list[Plan[Any]]:
    tiles = [(m, n, size // problem.dtype.itemsize) for m, n, size in space.tiles]
    found = []
    for tile, warps in product(
        [config.tile] if config.tile else tiles, [config.warps] if config.warps else space.warps
    ):
        try:
            plan = make_plan(problem, Recipe(space.schedule, tile, warps, config.stages or 2), config)
        except ValueError as error:
            errors.append(error)
            continue
        depths = [config.stages] if config.stages else range(space.most_stages, 1, -1)
        deeper = (replace(plan, recipe=replace(plan.recipe, stages=stages)) for stages in depths)
        found.append(next(plan for plan in deeper if plan.shared_bytes <= problem.target.shared_bytes))
    return found


def _spaces(problem: Problem, config: Config) -> list[_Space]:
    """Those to try, in order."""
    tiled = _AMD if problem.target.is_amd else _TILED
    if problem.is_int4:  # A tile is as deep as a block.
        depth = max(128, 2 * int4_order(problem.target).cols)
        tiled = replace(tiled, tiles=[(m, n, depth) for m, n, size in tiled.tiles if size == 128])
    if problem.resident_k:
        if config.panel:
            raise ValueError("panel is for streamed and direct operands; a resident one decides the blocks' order")
        tiled = replace(tiled, tiles=[*tiled.tiles, *product((128, 64, 32, 16), [16], (128, 64))])
    needs_persistent = config.blocks and not problem.resident_k
    if config.schedule == "tiled":
        if needs_persistent:
            raise ValueError("blocks is for the persistent schedule or a resident operand, not for the tiled one alone")
        return [tiled]
    persistent = _BLACKWELL if "tcgen05" in problem.target.features else _HOPPER
    if problem.group:
        persistent = _HOPPER_INT4 if problem.is_int4 else _HOPPER_BLOCKS
    if config.schedule == "persistent" or needs_persistent:
        require_persistent(problem)
        return [persistent]
    return [tiled] if persistent_obstacle(problem) else [persistent, tiled]
