"""Hands the stages of a ring from its producers to its consumers and back."""

import tilelang.language as T

from ..intrinsics.emit import Expr, macro_method, named

WARP, WARPGROUP = 32, 128


class Pipeline:
    """A `full` and an `empty` barrier for each stage, which count these many arrivals.

    Every thread counts its own way around the ring.
    """

    def __init__(self, name: str, stages: int, *, producers: int, consumers: int) -> None:
        self.stages = stages
        self._full = named(f"{name}_full", T.alloc_barrier([producers] * stages))
        self._empty = named(f"{name}_empty", T.alloc_barrier([consumers] * stages))
        self._stage = named(f"{name}_stage", T.alloc_var("int32", init=0))
        self._phase = named(f"{name}_phase", T.alloc_var("int32", init=0))

    @property
    def stage(self) -> Expr:
        return self._stage[0]

    @property
    def full(self) -> Expr:
        return self._full[self.stage]

    @property
    def empty(self) -> Expr:
        return self._empty[self.stage]

    def acquire(self) -> None:
        """For a producer: waits until the stage is empty."""
        T.evaluate(T.mbarrier_wait_parity(self.empty, self._phase[0] ^ 1))

    def wait(self) -> None:
        """For a consumer: waits until the stage is full."""
        T.evaluate(T.mbarrier_wait_parity(self.full, self._phase[0]))

    @macro_method
    def release_previous(self) -> None:
        """For a consumer: one arrival, which says that its warp has done with the stage before this one."""
        if T.get_thread_binding() % WARP == 0:
            T.mbarrier_arrive(self._empty[T.Select(self.stage == 0, self.stages, self.stage) - 1])

    @macro_method
    def advance(self) -> None:
        self._stage[0] += 1
        if self.stage == self.stages:
            self._stage[0] = 0
            self._phase[0] ^= 1
