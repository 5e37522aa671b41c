"""Warpgroups that take turns at the tensor cores. Left alone, they may fall into step, and all pause at once."""

from dataclasses import dataclass

import tilelang.language as T

from ._tilelang import Expr, macro_method, meet

_FIRST_BARRIER = 12
"""There is one for each, above the epilogue's."""
_THREADS = 256
"""Of one that waits, and of the one before it."""


@dataclass(frozen=True, eq=False)
class PingPong:
    """For one of `count` warpgroups. A single one has nothing to do."""

    warpgroup: Expr
    count: int

    @macro_method
    def start(self) -> None:
        """Once in a kernel, by all of them."""
        if self.warpgroup == self.count - 1 if self.count > 1 else False:
            T.named_barrier_arrive(_FIRST_BARRIER, _THREADS)

    def wait(self) -> None:
        if self.count > 1:
            T.evaluate(meet(_FIRST_BARRIER + self.warpgroup, _THREADS))

    def pass_on(self) -> None:
        if self.count > 1:
            following = 1 - self.warpgroup if self.count == 2 else (self.warpgroup + 1) % self.count
            T.evaluate(T.named_barrier_arrive(_FIRST_BARRIER + following, _THREADS))
