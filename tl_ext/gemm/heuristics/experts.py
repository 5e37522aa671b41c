"""What a grouped GEMM's tiles will probably be. The host never sees the routing."""

from functools import lru_cache
from math import exp, log, sqrt
from statistics import NormalDist, fmean

from ...intrinsics.isa import Target
from ...intrinsics.layout import CORE_ROWS, ceil_div

_SKEW = 0.4
"""The standard deviation of the logarithm of an expert's share."""
_QUANTILES = [NormalDist().inv_cdf((i + 0.5) / 24) for i in range(24)]
MANY_ROWS = 192
"""For each expert. They keep the tensor cores busy."""
_WIDE = 5120


def gathers_first(target: Target, rows: int, experts: int, n: int) -> bool:
    """Whether the kernel that quantises x should gather it too, so that the GEMM can load it by TMA.

    On the H200 that saves a tenth of a GEMM whose tensor cores are busy, and the copy's cost does not grow with N.
    """
    return "tma" in target.features and n >= _WIDE and rows >= MANY_ROWS * experts


@lru_cache(maxsize=2**14)
def expected_tiles(rows: int, experts: int, height: int) -> tuple[float, int, int]:
    """The experts that have any rows, the tiles along M, and the mean of the rows that one multiplies."""
    used = max(1, experts * (1 - fmean((1 - min(1, share / experts)) ** rows for share in _around(1, _SKEW**2))))
    chance = log(1 + used / rows * (1 - used / rows))
    counts = [max(1, round(count)) for count in _around(rows / used, _SKEW**2 + chance)]
    tiles = fmean(ceil_div(count, height) for count in counts)
    width = fmean(count + (-count % CORE_ROWS if count > CORE_ROWS else 0) for count in counts) / tiles
    return used, round(used * tiles), min(height, round(width))


def _around(mean: float, variance: float) -> list[float]:
    """A sample of a log-normal distribution, given the variance of its logarithm."""
    return [mean * exp(sqrt(variance) * z - variance / 2) for z in _QUANTILES]
