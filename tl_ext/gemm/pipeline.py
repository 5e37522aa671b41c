"""Hands the stages of a ring from its producers to its consumers and back."""

import tilelang.language as T

from ..intrinsics.emit import Expr, alloc_barriers, arrive_at, await_cluster, held, macro_method, named, select

WARP, WARPGROUP = 32, 128


class Pipeline:
    """A `full` and an `empty` barrier for each stage, which count these many arrivals.

    Every thread counts its own way around the ring. With several `peers`, a cluster's blocks fill each other's
    stages, so a stage is empty only once the consumers of all have left it. If cp.async fills them for the tensor
    cores, the consumers must `fence`.
    """

    def __init__(
        self, name: str, stages: int, *, producers: int, consumers: int, peers: Expr = 1, fence: bool = False
    ) -> None:
        self.stages, self.peers, self._fences = stages, peers, fence
        self._full = named(f"{name}_full", T.alloc_barrier([producers] * stages))
        self._empty = named(f"{name}_empty", alloc_barriers([consumers * peers] * stages))
        self._stage = named(f"{name}_stage", T.alloc_var("int32", init=0))
        self._phase = named(f"{name}_phase", T.alloc_var("int32", init=0))
        self._first_peer = None
        if not isinstance(peers, int) or peers > 1:
            self._first_peer = held("first_peer", select(peers > 1, 0, T.block_rank_in_cluster()))
            await_cluster(peers)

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
        if self._fences:
            T.evaluate(T.fence_proxy_async())

    @macro_method
    def release(self, back: int = 0) -> None:
        """For a consumer: one arrival, which says that its warp has done with this stage, or with that 1 `back`."""
        lane = T.get_thread_binding() % WARP
        stage = T.Select(self.stage == 0, self.stages, self.stage) - 1 if back > 0 else self.stage
        if lane < self.peers:
            if self._first_peer is None:
                T.mbarrier_arrive(self._empty[stage])
            else:
                arrive_at(self._empty[stage], self._first_peer + lane)

    @macro_method
    def drain(self) -> None:
        """For a producer, at its end: the block must outlast its peers' arrivals."""
        if self.peers > 1:
            for _ in T.unroll(self.stages, unroll_factor=1):
                self.acquire()
                self.advance()

    @macro_method
    def advance(self) -> None:
        self._stage[0] += 1
        if self.stage == self.stages:
            self._phase[0] ^= 1
            self._stage[0] = 0  # Last, since TileLang 0.1.12 may test the condition again before each statement.
