"""Picks among candidates by the cost model."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import inf, log, prod
from operator import itemgetter

from ...intrinsics.layout import CORE_ROWS
from ..config import GemmConfig
from ..desc import GemmDesc, Shape
from ..kernels import built, gemm_kernel
from ..kernels.hopper import HopperKernel
from .candidates import candidates
from .cost import nanoseconds
from .demand import demand_of
from .launches import launches

MOST_KERNELS = 15
"""For one weight."""
MOST_WINNERS = 12
"""Of those. The rest is for values of M that were not measured."""

_WORTH_A_KERNEL = 0.002
"""The least that one must gain, added up over the usual rows."""
_USUAL_ROWS = 1, 8, *(round(16 * 2 ** (step / 4)) for step in range(37)), 2**20
"""The last makes sure of a kernel that is not split."""
_MOST_PER_EXPERT = 2048
_MODEL_ERROR = 1.1
"""A launch within this factor of the model's best may well be faster."""
_EXACT_ROWS = 128
"""Up to here, a few rows more or less can change which launch is fastest."""


def ranked(desc: GemmDesc, configs: Iterable[GemmConfig], shape: Shape) -> list[GemmConfig]:
    """Every launch of these candidates, with the fastest first."""
    return [config for _, config in _timed(desc, configs, _rounded(shape))]


def fastest(desc: GemmDesc, configs: Iterable[GemmConfig], shape: Shape) -> GemmConfig:
    return _fastest(desc, tuple(configs), _rounded(shape))


@lru_cache(maxsize=2**15)
def _fastest(desc: GemmDesc, configs: tuple[GemmConfig, ...], shape: Shape) -> GemmConfig:
    if not (found := ranked(desc, configs, shape)):
        raise ValueError("the output has more tiles than a launch has blocks; take a larger tile or a smaller shape")
    return found[0]


def shortlist(
    desc: GemmDesc, configs: list[GemmConfig], n: int, k: int, winners: Iterable[GemmConfig], experts: int = 1
) -> list[GemmConfig]:
    """A few kernels that serve every M between them: the measured `winners`, and then whichever would gain most."""
    chosen = list(dict.fromkeys(built(desc, winner) for winner in winners))[:MOST_WINNERS]
    kernels: dict[GemmConfig, list[GemmConfig]] = {config: [] for config in chosen}
    for config in configs:
        kernels.setdefault(built(desc, config), []).append(config)
    of_experts = (round(2 ** (step / 2)) for step in range(2, 2 * (_MOST_PER_EXPERT * experts).bit_length()))
    shapes = [Shape(m, n, k, experts) for m in (of_experts if desc.grouping else _USUAL_ROWS)]
    table = {
        kernel: [log(next((time for time, _ in _timed(desc, own, shape)), 1e300)) for shape in shapes]
        for kernel, own in kernels.items()
    }

    def loss(some: Sequence[GemmConfig]) -> float:
        return sum(map(min, zip(*(table[kernel] for kernel in some), strict=True))) if some else inf

    fixed = len(chosen)
    while len(chosen) < MOST_KERNELS:
        chosen.append(min(table, key=lambda kernel: loss([*chosen, kernel])))
    for place in reversed(range(fixed, MOST_KERNELS)):  # The first picks were compromises, and the last gain little.
        if loss(others := chosen[:place] + chosen[place + 1 :]) < loss(chosen) + _WORTH_A_KERNEL:
            chosen = others
    return chosen


def exists(desc: GemmDesc, config: GemmConfig, shape: Shape) -> bool:
    """Whether it can be built, and has a second kernel only if a candidate does.

    Hopper's must be a candidate, since others may spill, and the clusters of its split must all run at once.
    """
    try:
        kernel = gemm_kernel(desc, config)
    except ValueError:
        return False
    offered = [gemm_kernel(desc, each) for each in candidates(desc)]
    if not isinstance(kernel, HopperKernel):
        return not kernel.has_partials or any(each.has_partials for each in offered)
    is_one_wave = prod(config.tile_counts(shape)[:2]) <= kernel.clusters_at_once(config.splits)
    return kernel in offered and (config.splits == 1 or is_one_wave)


def nearest(desc: GemmDesc, config: GemmConfig, shape: Shape) -> GemmConfig:
    """Of the launches that may be fastest, the most like a configuration: in splitting K, and then in its tile.

    One with nearly the same tile can take a wave more.
    """

    def distance(other: GemmConfig) -> tuple[bool, float]:
        sides = zip(other.tile, config.tile, strict=True)
        return (other.splits > 1) != (config.splits > 1), sum(abs(log(a / b)) for a, b in sides)

    timed = _timed(desc, candidates(desc), shape)
    return min((other for time, other in timed if time <= _MODEL_ERROR * timed[0][0]), key=distance)


def _rounded(shape: Shape) -> Shape:
    """Tiles take whole groups of rows, so a group's values of M have the same launches, and can share a ranking."""
    return shape._replace(m=shape.m + -shape.m % CORE_ROWS) if shape.m > _EXACT_ROWS else shape


def _timed(desc: GemmDesc, configs: Iterable[GemmConfig], shape: Shape) -> list[tuple[float, GemmConfig]]:
    """With the fastest first."""
    timed = []
    for candidate in configs:
        kernel = gemm_kernel(desc, candidate)
        timed += [(nanoseconds(demand_of(kernel, each, shape)), each) for each in launches(kernel, candidate, shape)]
    return sorted(timed, key=itemgetter(0))
