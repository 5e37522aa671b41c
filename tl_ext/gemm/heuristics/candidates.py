"""The configurations that could serve a GEMM."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from ...intrinsics.isa import FP8
from ..config import Config, GemmConfig, Schedule
from ..desc import GemmDesc
from ..kernels import gemm_kernel, kernel_type
from ..kernels.base import SharedMemoryError
from ..kernels.persistent import obstacle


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
_DEEP_TILES = [(128, 64, 256), (64, 128, 256), (64, 96, 256)]
_HOPPER_BLOCKS = replace(_HOPPER, tiles=_HOPPER.tiles + _DEEP_TILES, warps=[(8, 1), (4, 1)])
# wgmma's width runs along M there, and warpgroups lie side by side.
_HOPPER_CODES = _Space(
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
_DECODE = [(8, 128, 8), *product([16], [128], (8, 16, 5)), (24, 128, 8), (32, 64, 8), *product([32], [128], (8, 4))]
_DECODE_CODES = [*product((16, 32), [256], (16, 8, 5, 4)), (16, 512, 8), (48, 256, 8), (48, 128, 16)]
_DECODE_CODES += [(64, 128, 8), (64, 128, 4), (112, 128, 4)]
_ANY = Config()


@lru_cache(maxsize=256)
def candidates(desc: GemmDesc, given: Config = _ANY) -> list[GemmConfig]:
    """Those of the best schedule that has any which agree with what is `given`."""
    errors: list[ValueError] = []
    for space in _spaces(desc, given):
        if found := _candidates_in(space, desc, given, errors):
            return found if desc.shape else _with_decode_and_splits(desc, found)
    too_large = [error for error in errors if isinstance(error, SharedMemoryError)]
    raise _explained(min(too_large, key=lambda error: error.kernel.shared_bytes), given) if too_large else errors[0]


def _with_decode_and_splits(desc: GemmDesc, configs: list[GemmConfig]) -> list[GemmConfig]:
    """Only a kernel that takes its shape at run time has them."""
    sizes = _DECODE_CODES if desc.format.decodes else _DECODE if desc.b_preshuffle else []
    decoding = [
        GemmConfig("decode", (m, n, k * 2 // desc.dtype.itemsize), (1, 1), warps)
        for m, (n, k, warps) in product((16, 8) if desc.format.decodes or desc.dtype in FP8 else [16], sizes)
    ]
    for config in [*decoding, *(replace(each, splits=2) for each in (*configs, *decoding))]:
        with suppress(ValueError):
            configs.append(gemm_kernel(desc, config).config)
    return configs


def _candidates_in(space: _Space, desc: GemmDesc, given: Config, errors: list[ValueError]) -> list[GemmConfig]:
    """Each with as many stages as fit."""
    tiles = [given.tile] if given.tile else [(m, n, size // desc.dtype.itemsize) for m, n, size in space.tiles]
    rest = {name: value for name in ("panel", "blocks", "fast_accum") if (value := getattr(given, name))}
    found, kind = [], kernel_type(desc, space.schedule)
    for tile, warps in product(tiles, [given.warps] if given.warps else space.warps):
        config = GemmConfig(space.schedule, tile, warps, given.stages or 2, **rest)
        try:
            gemm_kernel(desc, config)
        except ValueError as error:
            errors.append(error)
            continue
        deeper = (replace(config, stages=stages) for stages in range(given.stages or space.most_stages, 1, -1))
        found.append(next(each for each in deeper if kind(desc, each).shared_bytes <= desc.target.shared_bytes))
    return found


def _spaces(desc: GemmDesc, given: Config) -> list[_Space]:
    """Those to try, in order."""
    tiled = _AMD if desc.target.is_amd else _TILED
    if desc.format.decodes:  # A tile is as deep as a block.
        depth = max(128, 2 * desc.format.layout_on(desc.target, str(desc.dtype))[1].cols)
        tiled = replace(tiled, tiles=[(m, n, depth) for m, n, size in tiled.tiles if size == 128])
    if desc.resident_k:
        if given.panel:
            raise ValueError("panel is for streamed and direct operands; a resident one decides the blocks' order")
        tiled = replace(tiled, tiles=[*tiled.tiles, *product((128, 64, 32, 16), [16], (128, 64))])
    needs_persistent = given.blocks and not desc.resident_k
    if given.schedule == "tiled":
        if needs_persistent:
            raise ValueError("blocks is for the persistent schedule or a resident operand, not for the tiled one alone")
        return [tiled]
    persistent = _BLACKWELL if "tcgen05" in desc.target.features else _HOPPER
    if desc.format.group:
        persistent = _HOPPER_CODES if desc.format.decodes else _HOPPER_BLOCKS
    if given.schedule == "persistent" or needs_persistent:
        return [persistent]
    return [tiled] if obstacle(desc) else [persistent, tiled]


def _explained(error: SharedMemoryError, given: Config) -> ValueError:
    kernel, config = error.kernel, error.kernel.config
    if not (resident := " and ".join(operand.name for operand in kernel.operands_on("resident"))):
        return ValueError(str(error))
    allowed = " that the config allows" * bool(given.schedule or given.warps)
    which = f"the tile {config.tile}" if given.tile else f"even the smallest tile{allowed}, {config.tile},"
    remedy = "stream an operand" + ", or take a smaller tile" * bool(given.tile)
    remedy += f", or fewer than {config.stages} stages" * (config.stages > 2 and kernel.stage_bytes > 0)
    return ValueError(f"with {resident} resident at K = {kernel.desc.resident_k}, {which} needs {error.room}; {remedy}")
