"""The kernels that tell a grouped GEMM its tiles, from expert ids or from offsets."""

from collections.abc import Iterator
from dataclasses import dataclass

import tilelang.language as T

from ..gemm.grouping import ENTRY, PANEL
from ..gemm.pdl import follow_predecessor
from ..gemm.scheduler import share
from ..intrinsics.emit import (
    MAX_BOX,
    Buffer,
    Expr,
    View,
    branches,
    divide,
    each,
    held,
    named,
    python_range,
    quotient,
    store_vector,
)
from ..intrinsics.isa import Target
from ..intrinsics.layout import CORE_ROWS, ceil_div, powers
from ..runtime import Kernel
from ..runtime._tilelang.tracing import buffer_at

MOST_EXPERTS = 1024
"""Each has a thread."""
MOST_ROWS = 2**27
_MOST_BLOCKS, _AT_ONCE = 32, 8
_TABLES = 2
ELSEWHERE, STRAY = -1, -2
"""In place of a slot: for another rank's expert, and for an id that means nothing."""
_WIDTHS = MAX_BOX // CORE_ROWS
"""That a tile may have."""
_TABLE = {"Tiles": "*int32", "height": "int32", "entries": "int32"}
_COMMON = _TABLE | {"Owners": "*int32", "wants_owners": "int32", "m": "int32", "experts": "int32"}
"""`Owners` gets the expert of each of the `m` rows."""


@dataclass(frozen=True)
class SortKernel(Kernel):
    """Sorts the `m` pairs of a token and an expert into slots, by expert, and writes the tables of two GEMMs.

    Every block counts all the ids. The first two then write a table each, and the others place a share of the pairs.
    No result depends on the order within an expert's slots.
    """

    target: Target
    threads: int

    name, outputs = "sort_by_expert", ("Tiles", "DownTiles", "Owners", "Tokens", "Slots")

    @property
    def signature(self) -> dict[str, str]:
        down = {"DownTiles": "*int32", "down_height": "int32", "down_entries": "int32"}
        ids = {"Ids": "*int32", "id_words": "int32", "top_k": "int32"}
        return _COMMON | down | ids | {"Tokens": "*int32", "Slots": "*int32"}

    def body(self, **args: Expr) -> None:
        _sort(self.target, self.threads, args)


def threads_for(experts: int, m: int) -> int:
    """Of a block that sorts. Idle warps would take the issue slots that a few ids need."""
    fewest = max(128, 2 ** (experts - 1).bit_length())
    return fewest if m <= _AT_ONCE * fewest else MOST_EXPERTS


@dataclass(frozen=True)
class OffsetsKernel(Kernel):
    """Writes the table for rows that end at `Offs`, and zeros in C's other rows, of so many 16-bit `words`.

    If the offsets fall, or leave the rows, no expert has any, and C gets ones in all its bits: a NaN.
    """

    target: Target
    threads: int

    name, outputs = "tiles_from_offsets", ("Tiles", "Owners", "C")

    @property
    def signature(self) -> dict[str, str]:
        return _COMMON | {"Offs": "*int32", "C": "*int16", "words": "int64"}

    def body(self, **args: Expr) -> None:
        _from_offsets(self.target, self.threads, args)


class _Runs:
    """A block's shared memory for the experts' runs of rows."""

    def __init__(self, target: Target, threads: int) -> None:
        self.lanes, self.threads = target.warp_size, threads
        self.ends = named("ends", T.alloc_shared((threads,), "int32"))
        self.of_warps = named("of_warps", T.alloc_shared((threads // self.lanes,), "int32"))
        self.by_width = named("by_width", T.alloc_shared((_WIDTHS,), "int32"))

    @property
    def total(self) -> Expr:
        return self.ends[self.threads - 1]

    def running_sum(self, value: Expr, lanes: int) -> Expr:
        """Over so many neighbouring lanes, up to and with this one."""
        for by in powers(lanes):
            below = held("below", T.shfl_up(value, by, lanes))
            value = held("sum", value + T.Select(T.get_thread_binding() % lanes >= by, below, 0))
        return value

    def sums(self, values: Buffer, index: Expr) -> tuple[Expr, Expr]:
        """Of those before an index, and of all, in a shared array that has at most one for each lane."""
        count = int(values.shape[0])
        running = self.running_sum(own := held("own", values[T.get_thread_binding() % count]), count)
        return held("before", T.shfl_sync(running - own, index, count)), held(
            "all", T.shfl_sync(running, count - 1, count)
        )


@T.macro
def _sort(target: Target, threads: int, args: dict[str, Expr]) -> None:
    m, experts, blocks = args["m"], args["experts"], _blocks(args["m"], threads)
    with T.Kernel(_TABLES + blocks, threads=threads) as block:
        thread, runs, (first, end) = (
            T.get_thread_binding(),
            _Runs(target, threads),
            _rows_of(block - _TABLES, blocks, m),
        )
        counts = T.alloc_shared((2, threads), "int32")  # Before the block's share, and from it on.
        counts[0, thread] = 0
        counts[1, thread] = 0
        T.sync_threads()
        follow_predecessor(target, holds_next=True)
        for at_once in branches(ceil_div(m, threads), (1, _AT_ONCE)):
            for turn in _rolled(0, ceil_div(m, at_once * threads)):
                found = T.alloc_local((at_once,), "int32")
                for i in T.unroll(at_once):
                    at = (turn * at_once + i) * threads + thread
                    found[i] = _expert_id(args["Ids"], args["id_words"], T.min(at, m - 1))
                for i in T.unroll(at_once):
                    at = (turn * at_once + i) * threads + thread
                    if at < m and _is_local(found[i], experts):
                        T.atomic_add(counts[T.Select(at < first, 0, 1), found[i]], 1)
        T.sync_threads()
        count = held("count", counts[0, thread] + counts[1, thread])
        start = _lay_out(runs, count)
        if block == 0:
            _write_table(runs, start, count, args["Tiles"], args["height"], args["entries"])
        elif block == 1:
            _write_table(runs, start, count, args["DownTiles"], args["down_height"], args["down_entries"])
        else:
            counts[0, thread] += start
            T.sync_threads()
            _place(runs, counts, args, first, end)
            _write_owners(runs, args, first, end)


@T.macro
def _place(runs: _Runs, next_slots: Buffer, args: dict[str, Expr], first: Expr, end: Expr) -> None:
    """Slots that no pair takes get the first token."""
    tokens, slots = buffer_at(args["Tokens"], (args["m"],)), buffer_at(args["Slots"], (args["m"],))
    for at in _rolled(first + T.get_thread_binding(), end, runs.threads):
        expert = _expert_id(args["Ids"], args["id_words"], at)
        if _is_local(expert, args["experts"]):
            slot = held("slot", T.atomic_add(next_slots[0, expert], 1, return_prev=True))
            slots[at] = slot
            tokens[slot] = quotient(at, args["top_k"])
        else:
            slots[at] = T.Select(T.Or(expert == -1, expert == args["experts"]), ELSEWHERE, STRAY)
        if at >= runs.total:
            tokens[at] = 0


@T.macro
def _from_offsets(target: Target, threads: int, args: dict[str, Expr]) -> None:
    m, last, words = args["m"], args["experts"] - 1, args["words"]
    offs, c = buffer_at(args["Offs"], (last + 1,)), buffer_at(args["C"], (m, words), (words, 1))
    blocks = _blocks(m, threads)
    with T.Kernel(blocks, threads=threads) as block:
        thread, runs, (first, end) = T.get_thread_binding(), _Runs(target, threads), _rows_of(block, blocks, m)
        faults = T.alloc_shared((1,), "int32")
        if thread == 0:
            faults[0] = 0
        T.sync_threads()
        follow_predecessor(target)
        top = held("top", T.Select(thread == 0, 0, offs[T.min(T.max(thread - 1, 0), last)]))
        bottom = held("bottom", offs[T.min(thread, last)])
        if bottom < top or bottom > m:
            T.atomic_add(faults[0], 1)
        T.sync_threads()
        count = held("count", T.if_then_else(faults[0] > 0, 0, bottom - top))
        start = _lay_out(runs, count)
        T.sync_threads()
        for row in _rolled(runs.total + block, m, blocks):
            for col in _rolled(T.cast(thread, "int64"), words, threads):
                c[row, col] = T.cast(T.Select(faults[0] > 0, -1, 0), "int16")
        _write_owners(runs, args, first, end)
        if block == 0:
            _write_table(runs, start, count, args["Tiles"], args["height"], args["entries"])


def _expert_id(ids: Expr, words: Expr, at: Expr) -> Expr:
    """From int32s, or from the two words of int64s. One that an int32 cannot hold becomes the least that it can."""
    buffer = buffer_at(ids, ((at + 1) * words,))
    low, high = held("id", buffer[at * words]), buffer[at * words + words - 1]
    return held("expert", T.Select(T.Or(words == 1, high == low >> 31), low, T.min_value("int32")))


def _is_local(expert: Expr, experts: Expr) -> Expr:
    return T.And(expert >= 0, expert < experts)


def _rolled(start: Expr, end: Expr, step: Expr = 1) -> Iterator[Expr]:
    """A loop that nvcc leaves short. The kernel runs once, and waits for each of its instructions to be fetched."""
    turns = T.unroll(quotient(T.max(0, end - start) + step - 1, step), unroll_factor=1)
    return (start + turn * step for turn in each(turns))


def _blocks(m: Expr, threads: int) -> Expr:
    return T.min(ceil_div(m, threads), _MOST_BLOCKS)


def _rows_of(block: Expr, blocks: Expr, m: Expr) -> tuple[Expr, Expr]:
    first, count = share(m, blocks, block)
    return first, first + count


@T.macro
def _lay_out(runs: _Runs, count: Expr) -> Expr:
    """Gives the first row of the thread's expert. All the `ends` can be read after a barrier."""
    thread, within = T.get_thread_binding(), runs.running_sum(count, runs.lanes)
    if thread % runs.lanes == runs.lanes - 1:
        runs.of_warps[thread // runs.lanes] = within
    if thread < _WIDTHS:
        runs.by_width[thread] = 0
    T.sync_threads()
    end = held("end", runs.sums(runs.of_warps, thread // runs.lanes)[0] + within)
    runs.ends[thread] = end
    return end - count


@T.macro
def _write_owners(runs: _Runs, args: dict[str, Expr], first: Expr, end: Expr) -> None:
    """By bisection. Rows of no expert get the last."""
    owners = buffer_at(args["Owners"], (args["m"],))
    if args["wants_owners"] != 0:
        for row in _rolled(first + T.get_thread_binding(), end, runs.threads):
            owner = T.alloc_var("int32", init=0)
            for step in powers(runs.threads)[::-1]:
                owner += T.Select(runs.ends[owner + step - 1] <= row, step, 0)
            owners[row] = T.min(owner, args["experts"] - 1)


@T.macro
def _write_table(runs: _Runs, start: Expr, count: Expr, address: Expr, height: Expr, entries: Expr) -> None:
    """Experts take their places by how wide their tiles are."""
    thread, table = T.get_thread_binding(), View(buffer_at(address, (1 + entries, ENTRY)), (0, 0), (1, ENTRY))
    groups, tiles = ceil_div(count, CORE_ROWS), held("tiles", quotient(count + height - 1, height))
    (fewest, longer), place = divide(groups, T.max(tiles, 1)), T.alloc_var("int32", init=0)
    rank = held("rank", _WIDTHS - T.max(1, fewest + T.min(longer, 1)))
    if tiles > 0:
        place = T.atomic_add(runs.by_width[rank], tiles, return_prev=True)
    T.sync_threads()
    wider, total = runs.sums(runs.by_width, rank)
    place += wider
    for tile in _rolled(0, tiles):
        first, end = tile // PANEL * PANEL, T.min(tile // PANEL * PANEL + PANEL, tiles)
        top, bottom = [CORE_ROWS * (x * fewest + T.min(x, longer)) for x in (first, end)]
        fields = thread, start + top, T.min(bottom, count) - top, PANEL * (place + first) + end - first - 1
        _write_entry(table, 1 + place + tile, fields)
    for rest in _rolled(total + thread, entries, runs.threads):
        _write_entry(table, 1 + rest, (0,) * ENTRY)
    if thread == 0:
        _write_entry(table, 0, (total,) * ENTRY)


@T.macro
def _write_entry(table: View, row: Expr, fields: tuple[Expr, ...]) -> None:
    entry = T.alloc_local((ENTRY,), "int32")
    for i in python_range(ENTRY):
        entry[i] = fields[i]
    store_vector(entry, 0, table, (row, 0), ENTRY)
