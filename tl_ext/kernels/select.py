"""The plans that could serve a problem."""

from contextlib import suppress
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
from ..intrinsics.isa.dtypes import FP8
from ..schemes import int4_order
from .config import Config
from .formats.int4 import Int4WarpEmitter, Int4WarpgroupEmitter
from .persistent import ACCUMULATORS, CONSUMER_REGISTERS, MOST_CONSUMERS
from .pipeline import WARPGROUP
from .plan import Plan, Recipe, Schedule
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

_PANEL = 8
_LOOP_REGISTERS = 24
"""What a consumer needs beside its accumulator."""
_ANY = Config()


class _SwappingEmitter(WarpEmitter):
    """For up to 8 rows of A, which fill NVIDIA's second operand and would leave half of its first empty."""

    _swaps = True


class _DirectEmitter(WarpEmitter):
    """For an A that comes straight from global memory."""

    _reads_global = True


class _TooLarge(ValueError):
    needed = 0
    """Bytes of shared memory."""


@lru_cache(maxsize=256)
def plans(problem: Problem, config: Config = _ANY) -> list[Plan[Any]]:
    """Those of the best schedule that has any which agree with the configuration."""
    errors: list[ValueError] = []
    for space in _spaces(problem, config):
        if found := _plans_in(space, problem, config, errors):
            return found
    too_large = (error for error in errors if isinstance(error, _TooLarge))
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
        if obstacle := _obstacle(problem):
            raise ValueError(f"the persistent schedule cannot serve this problem: {obstacle}")
        return [persistent]
    return [tiled] if _obstacle(problem) else [persistent, tiled]


def _persistent_emitter(problem: Problem) -> type[DescriptorEmitter]:
    if "tcgen05" in problem.target.features:
        return TmemEmitter
    return Int4WarpgroupEmitter if problem.is_int4 else WarpgroupEmitter


def _obstacle(problem: Problem) -> str | None:
    """To the persistent schedule."""
    rows = mmas_on(problem.target, _persistent_emitter(problem)._unit)
    if not rows:
        return f"{problem.target} has no wgmma or tcgen05"
    row = next((row for row in rows if (row.dtype, row.accum) == (problem.dtype, problem.accum)), None)
    if row is None:
        return f"it does not sum {problem.dtype} in {problem.accum}"
    if problem.group and row.unit == "tmem":
        return "its sums are not in registers, where a group's scales are applied"
    if "direct" in problem.staging:
        return "it reads its operands from shared memory, not from registers"
    k_major = not problem.a_transposed and (problem.b_transposed or problem.b_preshuffle)
    if not k_major and not row.transposes:
        return f"it reads {problem.dtype} only with K contiguous"
    if "tma" in problem.target.features and not problem.rows_are_aligned:
        return "TMA needs the rows of A and B to be multiples of 16 bytes"
    return None


def make_plan(problem: Problem, recipe: Recipe, config: Config = _ANY) -> Plan[Any]:
    """`config` gives what a recipe does not. Raises ValueError for one that cannot be built."""
    target = problem.target
    options: dict[str, Any] = {"tile": recipe.tile, "warps": recipe.warps, "fast_accum": config.fast_accum}
    options |= {n: getattr(problem, n) for n in ("target", "a_transposed", "b_transposed", "k_pack", "b_preshuffle")}
    if problem.staging[1] == "direct" or (recipe.schedule == "decode" and problem.b_preshuffle):
        options["b_g2l_load"] = True
    kind: type[Emitter] = Int4WarpEmitter if problem.is_int4 else WarpEmitter
    if problem.staging[0] == "direct" and not problem.a_transposed:
        kind = _DirectEmitter
    if recipe.schedule == "decode" and recipe.tile[0] == 8 and not problem.is_int4:
        kind = _SwappingEmitter
    if recipe.schedule == "persistent":
        if obstacle := problem.format and _obstacle(problem):
            raise ValueError(f"the persistent schedule cannot serve this problem: {obstacle}")
        kind = _persistent_emitter(problem)
    emitter = kind(problem.dtype, problem.accum, **options)
    plan = Plan(problem, recipe, emitter, config.panel or _PANEL, config.blocks or target.processors)
    emitter._require(recipe.stages >= 2, "it takes at least 2 stages")
    if problem.group:
        smaller, larger = sorted((recipe.tile[2], problem.group))
        emitter._require(larger % smaller == 0, f"K must divide, or be a multiple of, a group of {problem.group}")
    if isinstance(emitter, DescriptorEmitter):
        _check_persistent(emitter)
    elif recipe.schedule == "decode":
        fits = recipe.warps == (1, 1) and recipe.stages * target.warp_size <= target.max_threads
        emitter._require(fits, "decode takes one warp for each stage, in one block")
    if plan.shared_bytes > target.shared_bytes:
        raise _too_large(plan, config)
    return plan


def _too_large(plan: Plan[Any], config: Config) -> _TooLarge:
    problem, tile = plan.problem, plan.recipe.tile
    what, remedy = f"{plan.stages} stages of the tile {tile} need", "take fewer stages or a smaller tile"
    if resident := " and ".join(operand.name for operand in plan.operands("resident")):
        allowed = " that the config allows" * bool(config.schedule or config.warps)
        which = f"the tile {tile}" if config.tile else f"even the smallest tile{allowed}, {tile},"
        what = f"with {resident} resident at K = {problem.resident_k}, {which} needs"
        remedy = "stream an operand" + ", or take a smaller tile" * bool(config.tile)
        remedy += f", or fewer than {plan.stages} stages" * (plan.stages > 2 and plan.stage_bytes > 0)
    room = f"{plan.shared_bytes} bytes of shared memory, and {problem.target} has {problem.target.shared_bytes}"
    error = _TooLarge(f"{what} {room}; {remedy}")
    error.needed = plan.shared_bytes
    return error


def _check_persistent(emitter: DescriptorEmitter) -> None:
    emitter._require(emitter.threads <= MOST_CONSUMERS * WARPGROUP, "the persistent schedule takes at most 8 warps")
    if isinstance(emitter, TmemEmitter):
        emitter._require(ACCUMULATORS * emitter._columns <= COLUMNS, f"TMEM must hold {ACCUMULATORS} accumulators")
    else:
        registers = emitter._partition.registers * emitter._row.accum.itemsize // 4
        emitter._require(registers + _LOOP_REGISTERS <= CONSUMER_REGISTERS, "the accumulator leaves too few registers")
    emitter._require(not emitter._b.order or emitter._b.shape[1] <= MAX_BOX, "K is too deep for TMA")
    for operand in emitter._operands:
        if not operand.order:
            emitter._swizzle(operand, (operand.shape[0], operand.shape[1]))
