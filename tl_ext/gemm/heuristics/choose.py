"""Picks among candidates by the cost model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...intrinsics.layout import ceil_div
from ..config import GemmConfig
from ..desc import GemmDesc, Shape
from ..kernels import gemm_kernel
from .cost import cycles

MOST_KERNELS = 7
"""For one weight. The one that adds up split K's partials is the eighth."""
MOST_WINNERS = MOST_KERNELS - 1
"""The rest is for values of M that were not measured."""

_MOST_SPLITS = 32
_USUAL_ROWS = 1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 2**20
"""The last makes sure of a kernel that is not split."""


def with_splits(config: GemmConfig, shape: Shape, most: int) -> GemmConfig:
    """As many as there can be, if all but the last are equal and none is empty."""
    k_tiles = config.tile_counts(shape)[2]
    return replace(config, splits=int(ceil_div(k_tiles, ceil_div(k_tiles, most))))


def ranked(desc: GemmDesc, configs: Iterable[GemmConfig], shape: Shape) -> list[GemmConfig]:
    """The fastest first."""
    found = sorted((each for config in configs for each in _timed(desc, config, shape)), key=lambda each: each[0])
    return [config for _, config in found]


def fastest(desc: GemmDesc, configs: Iterable[GemmConfig], shape: Shape) -> GemmConfig:
    if not (found := ranked(desc, configs, shape)):
        raise ValueError("the output has more tiles than a launch has blocks; take a larger tile or a smaller shape")
    return found[0]


def shortlist(
    desc: GemmDesc, configs: list[GemmConfig], n: int, k: int, winners: Iterable[GemmConfig]
) -> list[GemmConfig]:
    """A few that serve every M between them: the measured `winners`, and then whichever would gain most."""

    def times(config: GemmConfig) -> list[float]:
        return [min((time for time, _ in _timed(desc, config, Shape(m, n, k))), default=1e30) for m in _USUAL_ROWS]

    chosen = list(dict.fromkeys(winner.built for winner in winners))[:MOST_WINNERS]
    table = {config: times(config) for config in (*chosen, *configs)}
    ideal = [min(column) for column in zip(*table.values(), strict=True)]

    def loss(some: Sequence[GemmConfig]) -> float:
        columns = zip(*(table[config] for config in some), strict=True)
        return sum(min(column) / best for column, best in zip(columns, ideal, strict=True))

    fixed = len(chosen)
    while len(chosen) < MOST_KERNELS:
        chosen.append(min(configs, key=lambda config: loss([*chosen, config])))
    for place in range(fixed, MOST_KERNELS):  # The first picks were compromises, which later ones may make needless.
        others = chosen[:place] + chosen[place + 1 :]
        chosen[place] = min((*others, *configs), key=lambda config: loss([*others, config]))
    return list(dict.fromkeys(chosen))


def _timed(desc: GemmDesc, config: GemmConfig, shape: Shape) -> Iterator[tuple[float, GemmConfig]]:
    """K is split only where the tiles would leave SMs idle, and into as many parts as fill them."""
    kernel, (rows, cols, _) = gemm_kernel(desc, config), config.tile_counts(shape)
    tiles = rows * cols * shape.batches
    if config.splits == 1:
        if tiles <= desc.target.max_blocks:
            yield cycles(kernel, shape), config
    elif shape.batches == 1 and tiles < kernel.blocks:
        splits = {with_splits(config, shape, min(waves * kernel.blocks // tiles, _MOST_SPLITS)) for waves in (1, 2)}
        yield from ((cycles(kernel, shape, each.splits), each) for each in sorted(splits) if each.splits > 1)
