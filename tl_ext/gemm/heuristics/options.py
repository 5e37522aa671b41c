"""The tiles, warps and stages that are worth trying, for each schedule."""

from collections.abc import Iterable
from itertools import product
from math import prod
from typing import NamedTuple

from ...intrinsics.isa import FP8, INT32
from ..config import Config
from ..desc import GemmDesc


class Option(NamedTuple):
    """What is tried where the configuration is silent."""

    tile: tuple[int, int, int]
    """M, N, and the bytes along K."""
    warps: tuple[int, int]
    most_stages: int


def _grid(tiles: Iterable[tuple[int, int, int]], warps: list[tuple[int, int]], stages: int) -> list[Option]:
    return [Option(tile, each, stages) for tile, each in product(tiles, warps)]


def _swapped(*options: tuple[int, int, int, int, int]) -> list[Option]:
    """From M, N, the bytes along K, the warpgroups and the stages. Few stages let two blocks share an SM."""
    return [Option((m, n, size), (1, 4 * groups), stages) for m, n, size, groups, stages in options]


def _by_warps(*options: tuple[int, int, int, int, int, int]) -> list[Option]:
    """From M, N, the bytes along K, the warps along M and N, and the stages."""
    return [Option((m, n, size), (down, across), stages) for m, n, size, down, across, stages in options]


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
        Option((64, 256, 128), (4, 2), 10),
        Option((64, 128, 256), (4, 1), 10),
    ],
}
_MOST_GATHERED = 128
"""A tile's tokens. Gathering more was slower on the H200 than taking more of the weight."""
_PERSISTENT_TILES = [
    *product([128], (256, 224, 192, 176, 160, 144, 128, 112, 96, 80, 64, 48, 32), [128]),
    *product((256, 192, 64), (128, 96, 64), [128]),
    *product([64], (112, 64, 48, 32, 16), [256]),
]
# For mma.sync, where each load and copy takes time from the tensor cores.
_AMPERE = _by_warps(
    *[(128, 256, 128, 2, 4, 3), (128, 192, 128, 2, 4, 4), (128, 128, 128, 2, 2, 3), (112, 128, 128, 2, 2, 3)],
    *[(64, 256, 128, 1, 8, 4), (64, 128, 128, 1, 4, 4), (64, 96, 256, 2, 2, 4), (64, 64, 256, 2, 2, 4)],
    *[(64, 48, 256, 2, 2, 4), (32, 128, 128, 1, 4, 4), (32, 64, 256, 1, 4, 4), (32, 48, 512, 2, 2, 4)],
    *[(32, 32, 512, 2, 2, 4), (16, 32, 512, 1, 2, 4)],
    # For less shared memory.
    *[(128, 256, 64, 2, 4, 4), (128, 128, 64, 2, 2, 4), (64, 128, 128, 1, 4, 3), (32, 32, 512, 2, 2, 3)],
)
# Warps lie side by side, so that each weight is decoded once.
_SMALL_CODES = _by_warps(
    (64, 128, 256, 1, 4, 4), (64, 64, 512, 2, 4, 3), (32, 128, 256, 1, 4, 5), (32, 64, 512, 1, 4, 4)
)
# Each of these is as large as its registers allow. The cheapest decode is int4's, and Blackwell's ptxas takes more.
_LARGE_CODES = {
    "cheapest": _by_warps(
        *[(144, 256, 256, 1, 8, 3), (128, 256, 256, 1, 8, 3), (128, 128, 256, 1, 4, 2), (80, 256, 128, 1, 4, 4)],
        (64, 256, 256, 1, 4, 3),
    ),
    "usual": _by_warps((128, 256, 256, 1, 8, 3), (128, 128, 256, 1, 4, 2)),
    "8 bits on Blackwell": _by_warps((96, 256, 256, 1, 8, 3), (96, 128, 256, 1, 4, 2)),
    "grouped": _by_warps((64, 256, 256, 1, 8, 4)),  # A gathered tile has addresses too.
}
# Blackwell's ptxas spills a thread's integer sums past 96, in all but the shallowest tiles.
_BLACKWELL_INT8 = [each for each in _AMPERE if prod(each.tile[:2]) <= 96 * 32 * prod(each.warps) or each.tile[2] == 64]
# Each SIMD has a warp. In the large tiles that takes at least 64 by 64, so that its products outnumber all else.
_CDNA = _by_warps(
    *[(256, 256, 64, 2, 4, 2), (256, 128, 128, 4, 2, 2), (128, 256, 128, 2, 4, 2), (256, 128, 64, 4, 2, 2)],
    *[(128, 256, 64, 2, 4, 2), (128, 128, 128, 2, 2, 2), (128, 128, 64, 2, 2, 2), (128, 64, 128, 2, 2, 2)],
    *[(64, 128, 128, 2, 2, 2), (64, 64, 128, 2, 2, 2), (32, 128, 128, 1, 4, 2), (32, 64, 128, 1, 4, 2)],
)
_CDNA_CODES = [
    *_grid([*product((128, 64, 32), (128, 64), [256]), (80, 128, 256)], [(1, 4)], 2),
    *_grid(product((128, 64), [256], [256]), [(1, 8)], 2),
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
_RDNA_DEPTHS = {"rdna3": 128, "rdna4": 256}
"""The most of a tile of codes. The 32 lanes hold all of A's tile too, and on RDNA 3 they hold it twice."""


def decode_options(desc: GemmDesc) -> list[tuple[int, tuple[int, int, int]]]:
    if not desc.format.decodes:
        return _DECODE_FP8 if desc.dtype in FP8 else _DECODE
    most = min((depth for name, depth in _RDNA_DEPTHS.items() if name in desc.target.features), default=512)
    return list(dict.fromkeys((m, (n, min(k, most), warps)) for m, (n, k, warps) in _DECODE_CODES[desc.format.bits]))


def persistent_options(desc: GemmDesc, given: Config) -> list[Option]:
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


def tiled_options(desc: GemmDesc, given: Config) -> list[Option]:
    is_usual = desc.staging == ("streamed", "streamed") and desc.rows_are_aligned and not desc.a_transposed
    is_usual &= (desc.b_transposed or desc.b_preshuffle) and not (given.tile or given.warps or given.stages)
    if is_usual and not desc.target.is_amd and desc.dtype not in FP8:
        return _mma_options(desc)
    if is_usual and desc.target.is_amd and not desc.target.is_rdna:
        return _CDNA_CODES if desc.format.decodes else _CDNA
    tiles = [*product([256], (256, 128), (128, 64)), *_TILED_TILES] if desc.target.is_amd else _TILED_TILES
    if desc.format.decodes:  # A tile is as deep as a block.
        depth = max(128, 2 * desc.format.layout_on(desc.target, str(desc.dtype))[1].cols)
        tiles = [(m, n, depth) for m, n, size in tiles if size == 128]
    if desc.resident_k:
        tiles = [*tiles, *product((128, 64, 32, 16), [16], (128, 64))]
    return _grid(tiles, _TILED_WARPS, 2 if desc.target.is_amd else 4)  # AMD's loads wait in registers, not in stages.


def _mma_options(desc: GemmDesc) -> list[Option]:
    is_blackwell = "tma" in desc.target.features and "wgmma" not in desc.target.features
    if not desc.format.decodes:
        return _BLACKWELL_INT8 if is_blackwell and desc.accum is INT32 else _AMPERE
    if desc.grouping:
        kind = "grouped"
    elif is_blackwell:
        kind = "8 bits on Blackwell" if desc.format.bits == 8 else "usual"
    else:
        kind = "cheapest" if desc.format.bits == 4 and desc.format.decoding_cost <= 1 else "usual"
    return _LARGE_CODES[kind] + _SMALL_CODES
