"""The four bands of M that figures are reported in, and the Ms that a sweep draws from them."""

from random import Random
from typing import NamedTuple

PER_BAND, MOST_PER_BAND = 3, 16


class Band(NamedTuple):
    low: int
    high: int
    """The largest M that is drawn. The last band also holds any larger one."""

    @property
    def name(self) -> str:
        return f"above {self.low - 1}" if self == BANDS[-1] else f"{self.low}-{self.high}"

    def holds(self, m: int) -> bool:
        return self.low <= m and (m <= self.high or self == BANDS[-1])

    def draw(self, count: int, random: Random) -> list[int]:
        """One from each of `count` equal parts of a logarithmic axis. They differ, and several are not all 2^n."""
        found: list[int] = []
        for part in range(count):
            m = int(self.low * ((self.high + 1) / self.low) ** ((part + random.random()) / count))
            found.append(max(m, found[-1] + 1) if found else m)
        return self.draw(count, random) if count > 1 and all(m.bit_count() == 1 for m in found) else found


BANDS = Band(1, 16), Band(17, 128), Band(129, 1024), Band(1025, 8192)


def draw_ms(n: int, k: int, seed: int = 0, per_band: int = PER_BAND) -> list[int]:
    """For one layer, whatever others are swept with it."""
    random = Random(f"{seed} {n} {k}")
    return [m for band in BANDS for m in band.draw(per_band, random)]
