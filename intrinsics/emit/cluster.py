"""Thread block clusters, whose blocks reach each other's shared memory."""

from math import prod
from typing import NamedTuple, final

import tilelang.language as T

from ..isa.targets import MAX_CLUSTER
from ..layout import VECTOR_BYTES, ceil_div
from ..layout.partition import Partition
from ._tilelang import (
    Buffer,
    Expr,
    alloc_barriers,
    call,
    cluster_size,
    constant,
    divide,
    held,
    import_source,
    in_a_branch,
    in_a_loop,
    is_at_most,
    is_buffer,
    is_multiple,
    itemsize,
    least,
    macro_method,
    named,
    quotient,
)
from .instruction import import_header
from .warpgroup import WarpgroupEmitter

_LOAD_VECTOR = """\
#ifndef TL_EXT_LOAD_VECTOR
#define TL_EXT_LOAD_VECTOR
TL_DEVICE void load_vector(void* to, const void* from) { *(uint4*)to = *(const uint4*)from; }
#endif"""
_WORDS = 4


@T.macro
def await_cluster(blocks: Expr) -> None:
    """For all of a block's threads, at its start: waits until the cluster's mbarriers are all initialised."""
    if blocks > 1:
        T.cluster_arrive_relaxed()
        T.cluster_wait()


def arrive_at(barrier: Expr, rank: Expr) -> None:
    """At the mbarrier of any block of the cluster."""
    call("ptx_arrive_cluster_barrier", barrier, rank)


class Rows(NamedTuple):
    """A run of a tile's rows."""

    first: Expr
    number: Expr


@final
class ClusterReduction:
    """Adds up the accumulators of a cluster's `ranks` blocks, which have each multiplied a part of K.

    Every thread of the block makes it, at the kernel's start. It serves once.

    `unchecked` is for a kernel whose launches make sure of what its source cannot show: that `ranks` is 1 or the
    cluster's size, that the partials fit, and that a block reduces once.
    """

    def __init__(self, emitter: WarpgroupEmitter, ranks: Expr, *, unchecked: bool = False) -> None:
        if not isinstance(emitter, WarpgroupEmitter):
            raise TypeError(f"a cluster adds up the sums of a WarpgroupEmitter, not of a {type(emitter).__name__}")
        layouts = "warps (M / 16, 1), or swap_operands and warps (1, n)"
        emitter.require(self.serves(emitter), f"a cluster adds up 32-bit sums, with {layouts}")
        if (count := constant(ranks)) is not None and not 1 <= count <= MAX_CLUSTER:
            raise ValueError(f"a cluster has from 1 to {MAX_CLUSTER} blocks, not {ranks}")
        if not unchecked and count != cluster_size():
            raise ValueError(f"ranks must be the size of the kernel's cluster_dims, {cluster_size()}, not {ranks}")
        if in_a_loop() or in_a_branch():
            raise ValueError("every thread makes a ClusterReduction, outside the kernel's loops and conditions")
        self.emitter, self.ranks = emitter, ranks if count is None else count
        self._is_checked, self._is_spent = not unchecked, False
        self._group = emitter.partition.row_group
        if constant(ranks) != 1:
            import_header(emitter.target)
            import_source(_LOAD_VECTOR)
            warps = emitter.threads // emitter.partition.lanes
            self._ready = named("partials_ready", alloc_barriers([ranks * warps]))
            self._landed = named("partials_landed", alloc_barriers([1]))
            await_cluster(ranks)

    @staticmethod
    def serves(emitter: WarpgroupEmitter) -> bool:
        """Either every warp has a part of each group of rows, or each has one whole group."""
        in_groups = emitter.tile[0] // emitter.partition.row_group, 1
        is_laid_out = emitter.warps[0] == 1 if emitter.swaps else emitter.warps == in_groups
        return is_laid_out and emitter.instruction.accum.itemsize == 4

    @staticmethod
    def scratch_bytes(emitter: WarpgroupEmitter, ranks: Expr, rows: Expr) -> Expr:
        """Room for every rank's partials of one rank's rows."""
        group = emitter.partition.row_group
        return ranks * ceil_div(rows // group, ranks) * group * emitter.tile[1] * 4

    def reduce(self, acc: Buffer, scratch: Buffer, rows: Expr | None = None, *, has_met: bool = False) -> Rows:
        """Shares the tile's first `rows` among the ranks. This one's totals end up as the first rows of `acc`.

        `scratch` is a shared buffer that the block has done with, such as an operand's stages.
        `has_met` says that each warp's lanes have met since they last used it, as they do in the emitter's `wait`.
        """
        self.emitter._check_acc(acc)
        height = self.emitter.tile[0]
        rows = height if rows is None else least(_require_whole_groups(rows, self.emitter.partition), height)
        if not is_buffer(scratch) or not scratch.scope().startswith("shared"):
            raise TypeError(f"scratch must be a whole shared buffer, not {scratch!r}")
        if self._is_spent or (self._is_checked and in_a_loop()):
            raise ValueError("a ClusterReduction serves once; make one for each reduce, which must not be in a loop")
        if constant(self.ranks) == 1:
            return Rows(0, rows)
        if self._is_checked:
            self._require_room(
                scratch, next(most for most in range(0, height + 1, self._group) if is_at_most(rows, most))
            )
        self._is_spent, run = True, named("own_groups", T.alloc_local((2,), "int32"))
        if not has_met:
            T.evaluate(T.sync_warp())
        self._reduce(acc, scratch, rows, run)
        return Rows(run[0] * self._group, run[1] * self._group)

    def _require_room(self, scratch: Buffer, rows: int) -> None:
        needed, size = self.scratch_bytes(self.emitter, self.ranks, rows), int(prod(scratch.shape)) * itemsize(scratch)
        if needed > size:
            raise ValueError(
                f"up to {rows} rows on {self.ranks} ranks need {needed} bytes of scratch, and {scratch.name} has {size}"
            )

    @macro_method
    def _reduce(self, acc: Buffer, scratch: Buffer, rows: Expr, run: Buffer) -> None:
        """It counts rows in groups, of which each rank owns a `share`."""
        run[0], run[1] = 0, rows // self._group
        if self.ranks > 1:
            thread, rank = T.get_thread_binding(), held("rank", T.block_rank_in_cluster())
            if thread % self.emitter.partition.lanes < self.ranks:  # This warp has done with the scratch.
                arrive_at(self._ready[0], thread % self.emitter.partition.lanes)
            groups = held("groups", rows // self._group)
            share = held("share", quotient(groups + self.ranks - 1, self.ranks))
            own = held("own", T.max(0, least(share, groups - rank * share)))
            if thread == 0:
                T.mbarrier_arrive_expect_tx(self._landed[0], own * self.ranks * self._group * self.emitter.tile[1] * 4)
            T.mbarrier_wait_parity(self._ready[0], 0)
            self._send(acc, scratch, groups, share, rank)
            T.mbarrier_wait_parity(self._landed[0], 0)
            self._add(acc, scratch, own, share)
            run[0], run[1] = rank * share, own

    @macro_method
    def _send(self, acc: Buffer, scratch: Buffer, groups: Expr, share: Expr, rank: Expr) -> None:
        first_owner, first_place = divide(self._first, T.max(1, share)) if self.emitter.warps[0] > 1 else (0, 0)
        owner, place = T.alloc_var("int32", init=first_owner), T.alloc_var("int32", init=first_place)
        words = T.alloc_local((_WORDS,), acc.dtype)
        for group in T.unroll(self.emitter.partition.repeats[0]):
            if self._first + group < groups:
                for repeat in T.unroll(self.emitter.partition.repeats[1]):
                    for i in T.unroll(_WORDS):
                        words[i] = acc[self._element(group, repeat, i)]
                    to, sent = self._slot(scratch, rank * share + place, repeat), T.access_ptr(words, "r")
                    T.call_extern("handle", "tl_ext::store_remote", to, owner, self._landed[0], sent)
            place += 1
            owner += T.Select(place == share, 1, 0)
            place = T.Select(place == share, 0, place)

    @macro_method
    def _add(self, acc: Buffer, scratch: Buffer, own: Expr, share: Expr) -> None:
        """In the order of the ranks, so that results repeat bit for bit."""
        words = T.alloc_local((_WORDS,), acc.dtype)
        T.clear(acc)
        for rank in T.unroll(self.ranks, unroll_factor=1):
            for group in T.unroll(ceil_div(self.emitter.partition.repeats[0], 2)):
                if self._first + group < own:
                    for repeat in T.unroll(self.emitter.partition.repeats[1]):
                        source = self._slot(scratch, rank * share + self._first + group, repeat)
                        T.call_extern("handle", "load_vector", T.access_ptr(words, "w"), source)
                        for i in T.unroll(_WORDS):
                            acc[self._element(group, repeat, i)] += words[i]

    @property
    def _first(self) -> Expr:
        """The first of the thread's groups."""
        return T.get_thread_binding() // self._holders if self.emitter.warps[0] > 1 else 0

    @property
    def _holders(self) -> int:
        """The threads that share a group."""
        return self.emitter.threads // self.emitter.warps[0]

    def _element(self, group: Expr, repeat: Expr, i: Expr) -> tuple[Expr, Expr]:
        partition = self.emitter.partition
        return partition.element(T.get_thread_binding(), partition.register(group, repeat) + i)

    def _slot(self, scratch: Buffer, group: Expr, repeat: Expr) -> Expr:
        """Each thread has a vector for each repeat, beside its neighbours'."""
        thread = T.get_thread_binding() % self._holders
        vector = (group * self.emitter.partition.repeats[1] + repeat) * self._holders + thread
        return T.handle_add_byte_offset(T.access_ptr(scratch, "rw"), vector * VECTOR_BYTES)


def _require_whole_groups(rows: Expr, partition: Partition) -> Expr:
    """Gives them back."""
    if not is_multiple(rows, group := partition.row_group):
        example = f"T.ceildiv(rows, {group}) * {group}"
        raise ValueError(f"rows must be seen to be a multiple of {group}, as {example} is, and not be {rows}")
    return rows
