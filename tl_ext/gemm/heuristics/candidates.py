"""The configurations that could serve a GEMM."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import inf
from typing import NamedTuple

from ...intrinsics.isa import FP8, INT32
from ..config import Config, GemmConfig, Schedule
from ..desc import GemmDesc
from ..kernels import gemm_kernel, kernel_type
from ..kernels.base import SharedMemoryError
from ..kernels.persistent import obstacle


class _Option(NamedTuple):
    """What is tried where the configuration is silent."""

    tile: tuple[int, int, int]
    """M, N, and the bytes along K."""
    warps: tuple[int, int]
    most_stages: int


def _grid(tiles: Iterable[tuple[int, int, int]], warps: list[tuple[int, int]], stages: int) -> list[_Option]:
    return [_Option(tile, each, stages) for tile, each in product(tiles, warps)]


def _swapped(*options: tuple[int, int, int, int, int]) -> list[_Option]:
    """From M, N, the bytes along K, the warpgroups and the stages. Few stages let two blocks share an SM."""
    return [_Option((m, n, size), (1, 4 * groups), stages) for m, n, size, groups, stages in options]


# The weight is wgmma's first operand in these, and a work tile takes up to 56 tokens fewer than M.
_HOPPER = _swapped(
    *[(256, 128, 128, 2, 4), (192, 128, 128, 2, 5), (128, 128, 128, 2, 6), (64, 128, 128, 2, 8), (32, 128, 128, 2, 5)],
    *[(160, 256, 128, 2, 4), (128, 256, 128, 2, 4), (192, 192, 128, 3, 4), (128, 192, 128, 3, 5)],
    *[(256, 64, 128, 1, 5), (192, 64, 128, 1, 6), (128, 64, 128, 1, 8), (64, 64, 256, 1, 6), (16, 64, 256, 1, 5)],
)
_HOPPER_CODES = {  # By their bits.
    4: _swapped(
        *[(256, 128, 128, 2, 5), (192, 128, 256, 2, 3), (128, 128, 256, 2, 5), (64, 128, 512, 2, 4)],
        *[(32, 128, 512, 2, 3), (128, 256, 128, 2, 7), (192, 192, 128, 3, 6), (128, 192, 256, 3, 4)],
        *[(64, 192, 512, 3, 3), (64, 64, 512, 1, 5), (32, 64, 512, 1, 4)],
    ),
    8: _swapped(
        *[(256, 128, 128, 2, 5), (192, 128, 256, 2, 3), (128, 128, 256, 2, 4), (64, 128, 512, 2, 3)],
        *[(32, 128, 256, 2, 4), (192, 192, 128, 3, 5), (128, 192, 256, 3, 3), (64, 192, 256, 3, 5)],
        *[(64, 64, 512, 1, 4), (32, 64, 512, 1, 3), (16, 64, 512, 1, 4)],
    ),
}
_HOPPER_PROMOTED = _swapped((128, 128, 128, 2, 6), (128, 64, 128, 1, 8), (64, 64, 128, 1, 6))
# The tokens are the first operand in these. Of their many Ns, one gives each SM an equal share of any weight.
_HOPPER_WIDE = [
    *_grid([*product([128], (256, 160, 144, 96, 80, 72), [128]), (256, 112, 128)], [(8, 1)], 12),
    *_grid(product([64], (80, 72, 40), [256]), [(4, 1)], 12),
]
_HOPPER_PROMOTED_WIDE = [
    *_grid(product([128], (256, 192, 160, 128, 96, 80, 64), [128]), [(8, 1)], 10),
    *_grid(product([64], (128, 80, 64, 48, 32), [128]), [(4, 1)], 12),
]
# Scales that change along K make each step dearer, which a lone warpgroup cannot hide. So its tiles are deeper.
_HOPPER_SCALED_WIDE = [
    *_grid(product([128], (256, 192, 160, 128, 96), [128]), [(8, 1)], 10),
    *_grid(product([64], (128, 96, 80, 64, 48, 32), [256]), [(4, 1)], 12),
]
# Where experts have few tokens, a tile's fixed costs count, and narrow ones leave more room for the weight's stages.
_HOPPER_GROUPED = {
    "plain": _swapped(
        *[(16, 64, 256, 1, 5), (64, 64, 256, 1, 6), (16, 128, 128, 2, 6), (64, 128, 128, 2, 8), (128, 128, 128, 2, 6)],
        *[(192, 128, 128, 2, 5), (256, 128, 128, 2, 4), (128, 192, 128, 3, 5), (128, 256, 128, 2, 4)],
    ),
    "codes of 4": _swapped(
        *[(16, 64, 512, 1, 6), (16, 128, 512, 2, 4), (16, 192, 512, 3, 5), (32, 128, 512, 2, 3), (32, 192, 512, 3, 4)],
        *[(64, 192, 512, 3, 3), (96, 192, 256, 3, 4), (128, 192, 256, 3, 4), (128, 128, 256, 2, 5)],
        (192, 128, 256, 2, 3),
    ),
    "codes of 8": _swapped(
        *[(16, 64, 512, 1, 4), (16, 128, 256, 2, 5), (32, 128, 256, 2, 4), (64, 192, 256, 3, 5), (128, 192, 256, 3, 3)],
        *[(128, 128, 256, 2, 4), (192, 128, 256, 2, 3)],
    ),
    "promoted": [
        *_swapped((16, 128, 128, 2, 6), (32, 128, 128, 2, 5), (64, 128, 128, 2, 8), (128, 128, 128, 2, 6)),
        *_grid(product([128], (256, 128), [128]), [(8, 1)], 10),
        _Option((64, 256, 128), (4, 2), 10),
        _Option((64, 128, 256), (4, 1), 10),
    ],
}
_MOST_GATHERED = 128
"""A tile's tokens. Gathering more was slower on the H200 than taking more of the weight."""
_PERSISTENT_TILES = [
    *product([128], (256, 224, 192, 176, 160, 144, 128, 112, 96, 80, 64, 48, 32), [128]),
    *product((256, 192, 64), (128, 96, 64), [128]),
    *product([64], (112, 64, 48, 32, 16), [256]),
]
_TILED_TILES = [*product([128], [256], (128, 64)), *product((128, 64, 32, 16), (128, 64, 32), (128, 64))]
_TILED_WARPS = [(2, 2), (2, 4), (1, 4), (4, 1), (4, 2), (1, 2), (2, 1), (1, 1), (4, 4)]
# M, and then N, the elements of 16 bits along K, and the warps. For 8-bit elements K is twice that.
_DECODE_SIZES = [(8, 128, 8), *product([16], [128], (8, 16, 5)), (32, 64, 8)]
_DECODE = [*product([16], _DECODE_SIZES)]
_DECODE_FP8 = [*product([16], _DECODE_SIZES[:3]), *product([8], _DECODE_SIZES)]  # The others spill with 16 rows.
_DECODE_CODES = {
    4: [*product((16, 8), [(16, 256, 16), (16, 256, 8), (16, 512, 8), (32, 256, 8)])],
    8: [*product((16, 8), [(16, 128, 16), (32, 128, 8)]), (8, (16, 128, 8))],
}
_RDNA_CODES = 32 * 256
"""Of int4 in a tile. RDNA's 32 lanes hold all of A's tile too, and spill if there is more to decode."""
_ANY = Config()


@lru_cache(maxsize=256)
def candidates(desc: GemmDesc, given: Config = _ANY) -> list[GemmConfig]:
    """Those of the best schedule that has any which agree with what is `given`. `launches` completes them."""
    errors: list[ValueError] = []
    for schedule in _schedules(desc, given):
        options = (_tiled if schedule == "tiled" else _persistent)(desc, given)
        if found := _buildable(schedule, options, desc, given, errors):
            return _with_decode_and_splits(desc, found)
    too_large = [error for error in errors if isinstance(error, SharedMemoryError)]
    raise _explained(min(too_large, key=lambda error: error.kernel.shared_bytes), given) if too_large else errors[0]


def _with_decode_and_splits(desc: GemmDesc, configs: list[GemmConfig]) -> list[GemmConfig]:
    """K is split by clusters, or else with a second kernel, whose workspace needs a shape at run time."""
    decoding = [
        GemmConfig("decode", (m, n, k * 2 // desc.dtype.itemsize), (1, 1), warps)
        for m, (n, k, warps) in (_decode(desc) if desc.b_preshuffle and not desc.shape else [])
    ]
    if desc.grouping:  # Experts give the SMs enough tiles.
        return [*configs, *_valid(desc, decoding)]
    by_clusters = [config for config in configs if kernel_type(desc, config.schedule).has_clusters]
    splittable = by_clusters if by_clusters or desc.shape else [*configs, *decoding]
    return [*configs, *_valid(desc, [*decoding, *(replace(each, splits=2) for each in splittable)])]


def _valid(desc: GemmDesc, configs: list[GemmConfig]) -> Iterator[GemmConfig]:
    for config in configs:
        with suppress(ValueError):
            gemm_kernel(desc, config)
            yield config


def _buildable(
    schedule: Schedule, options: list[_Option], desc: GemmDesc, given: Config, errors: list[ValueError]
) -> list[GemmConfig]:
    """Each with as many stages as fit."""
    rest = {name: value for name in ("panel", "blocks", "fast_accum") if (value := getattr(given, name))}
    found, kind, pair = [], kernel_type(desc, schedule), 2 * desc.format.gated or 1
    for tile, warps, most in dict.fromkeys(
        (given.tile or (m, n + -n % pair, size // desc.dtype.itemsize), given.warps or warps, given.stages or stages)
        for (m, n, size), warps, stages in options
    ):
        try:
            gemm_kernel(desc, config := GemmConfig(schedule, tile, warps, given.stages or 2, **rest))
        except ValueError as error:
            errors.append(error)
            continue
        deeper = (replace(config, stages=stages) for stages in range(most, 1, -1))
        found.append(next(each for each in deeper if kind(desc, each).shared_bytes <= desc.target.shared_bytes))
    return found


def _schedules(desc: GemmDesc, given: Config) -> list[Schedule]:
    """Those to try, in order."""
    if desc.resident_k and given.panel:
        raise ValueError("panel is for streamed and direct operands; a resident one decides the blocks' order")
    needs_persistent = given.blocks and not desc.resident_k
    if given.schedule == "tiled" and needs_persistent:
        raise ValueError("blocks is for the persistent schedule or a resident operand, not for the tiled one alone")
    if given.schedule or needs_persistent:
        return [given.schedule or "persistent"]
    return ["tiled"] if obstacle(desc) else ["persistent", "tiled"]


def _decode(desc: GemmDesc) -> list[tuple[int, tuple[int, int, int]]]:
    if not desc.format.decodes:
        return _DECODE_FP8 if desc.dtype in FP8 else _DECODE
    is_rdna = desc.target.is_amd and desc.target.warp_size == 32
    most = _RDNA_CODES / desc.format.decoding_cost if is_rdna else inf
    return [(m, (n, k, warps)) for m, (n, k, warps) in _DECODE_CODES[desc.format.bits] if n * k <= most]


def _persistent(desc: GemmDesc, given: Config) -> list[_Option]:
    if "tcgen05" in desc.target.features:
        return _grid(_PERSISTENT_TILES, [(4, 1)], 12)
    general = _grid(_PERSISTENT_TILES, [(8, 1), (4, 1), (4, 2)], 12)
    if given.tile or given.warps or desc.resident_k or "tma" not in desc.target.features:
        return general
    if desc.grouping:
        kind = f"codes of {desc.format.bits}" if desc.format.decodes else "promoted" if desc.dtype in FP8 else "plain"
        return [each for each in _HOPPER_GROUPED[kind] if desc.grouping != "gathered" or each.tile[0] <= _MOST_GATHERED]
    if desc.format.decodes:
        return _HOPPER_CODES[desc.format.bits]
    usual = _HOPPER + _HOPPER_WIDE
    if desc.dtype in FP8 and not given.fast_accum:
        usual = _HOPPER_PROMOTED + (_HOPPER_SCALED_WIDE if desc.format.group else _HOPPER_PROMOTED_WIDE)
    if desc.accum is INT32:  # With scales, it spills.
        usual = [option for option in usual if option.tile[:2] != (256, 112)]
    return usual + general if given.stages else usual  # Only the smallest tiles have room for many stages.


def _tiled(desc: GemmDesc, given: Config) -> list[_Option]:
    tiles = [*product([256], (256, 128), (128, 64)), *_TILED_TILES] if desc.target.is_amd else _TILED_TILES
    if desc.format.decodes:  # A tile is as deep as a block.
        depth = max(128, 2 * desc.format.layout_on(desc.target, str(desc.dtype))[1].cols)
        tiles = [(m, n, depth) for m, n, size in tiles if size == 128]
    if desc.resident_k:
        tiles = [*tiles, *product((128, 64, 32, 16), [16], (128, 64))]
    return _grid(tiles, _TILED_WARPS, 2 if desc.target.is_amd else 4)  # AMD's loads wait in registers, not in stages.


def _explained(error: SharedMemoryError, given: Config) -> ValueError:
    kernel, config = error.kernel, error.kernel.config
    if not (resident := " and ".join(operand.name for operand in kernel.operands_on("resident"))):
        return ValueError(str(error))
    allowed = " that the config allows" * bool(given.schedule or given.warps)
    which = f"the tile {config.tile}" if given.tile else f"even the smallest tile{allowed}, {config.tile},"
    remedy = "stream an operand" + ", or take a smaller tile" * bool(given.tile)
    remedy += f", or fewer than {config.stages} stages" * (config.stages > 2 and kernel.stage_bytes > 0)
    return ValueError(f"with {resident} resident at K = {kernel.desc.resident_k}, {which} needs {error.room}; {remedy}")
