"""Lane maps, partitions, swizzles and preshuffled orders, each as a grid."""

from collections.abc import Sequence
from math import gcd

import torch

from ..intrinsics.emit import Emitter, WarpEmitter
from ..intrinsics.emit.dump import operand_named
from ..intrinsics.isa import FP16, DType, Mma
from ..intrinsics.layout import VECTOR_BYTES, Access, Preshuffle, powers, row_major_copy, rows
from .grid import Grid, span
from .holding import Holding, held_by_emitter, held_by_instruction, held_by_lanes
from .instructions import Instruction

MOST_ALONG_A_SIDE = 256
MOST_ELEMENTS = 128 * 256
_WORD = 4


def lane_grid(row: Instruction, operand: str) -> Grid:
    if isinstance(row, Mma):
        holding = held_by_instruction(row, operand)
        notes = ["Wider forms repeat this along n, in further registers."] if row.widths else []
    else:
        holding = held_by_lanes(row.name, ("row", "col"), FP16, row.registers)
        notes = ["Row r is the 16 bytes at the address that lane r gives."]
    packed = _WORD // (holding.dtype.itemsize * holding.stride)
    key = f"Each cell is {holding.holder}:register."
    notes += [f"Registers count elements, {packed} to a 32-bit word."] * (packed > 1)
    title = f"{holding.name}, {holding.dtype}" if isinstance(row, Mma) else holding.name
    return _holders(holding, title, [key, *notes], longest=packed, together=1)


def partition_grid(emitter: Emitter) -> Grid:
    holding, lanes = held_by_emitter(emitter, "C"), emitter.target.warp_size
    title = f"C of {emitter.instruction.name} on {emitter.target}: {_by(holding.shape)}, {_by(emitter.warps)} warps"
    key = f"Each cell is thread:register. Each {lanes} threads are a warp."
    return _holders(holding, title, [key], longest=VECTOR_BYTES // holding.dtype.itemsize, together=lanes)


def swizzle_grid(emitter: Emitter, operand: str) -> Grid:
    if operand_named(operand) == "C":
        raise ValueError("a swizzle is of A's or B's shared tile; `partition` shows the accumulator")
    side, target = emitter.a if operand_named(operand) == "A" else emitter.b, emitter.target
    (height, width), size, banks = _limited(side.shape), side.dtype.itemsize, target.banks
    swizzle, run = emitter.swizzle_pattern(side, (height, width)), VECTOR_BYTES // size
    if width % run:
        raise ValueError(f"rows of {width * size} bytes are not swizzled; make them a multiple of {VECTOR_BYTES}")
    if isinstance(emitter, WarpEmitter):
        reader = emitter.moves(side, run, shared=True).access(size, writes=False)
    else:
        reader = Access(tuple(rows(target.warp_size)), VECTOR_BYTES)
    writer = row_major_copy(width, size, target.warp_size, writes=True)
    notes = [f"Each cell is {VECTOR_BYTES} bytes, and names their banks, of {banks.count}."]
    for what, access in (("Writing rows", writer), ("Reading the operand", reader)):
        plain = banks.passes([(row * width + col) * size for row, col in banks.served_together(access)], access)
        notes.append(f"{what}: {_conflicts(swizzle.passes(access, banks))} (row-major: {_conflicts(plain)}).")
    starts = [[swizzle.offset(row, col) * size % banks.line for col in range(0, width, run)] for row in range(height)]
    across = "m" if side.name == "A" else "n"
    return Grid(
        f"{side.name} of {emitter.instruction.name} on {target}: {height}x{width}, shared",
        (across, "k") if side.k_major else ("k", across),
        [[span(start // _WORD, VECTOR_BYTES // _WORD) for start in row] for row in starts],
        [[start // VECTOR_BYTES for start in row] for row in starts],
        run,
        notes,
    )


def preshuffle_grid(order: Preshuffle, dtype: DType, n: int, k: int) -> Grid:
    """The weight lies as it came: [N, K] or [K, N]."""
    shape = order.shape(*_limited((n, k)))
    offsets = torch.zeros(n, k, dtype=torch.long)
    for size, index in zip(shape, order.index(torch.arange(n)[:, None], torch.arange(k)), strict=True):
        offsets = offsets * size + index
    offsets = offsets if order.is_transpose else offsets.T
    run = _run(offsets, VECTOR_BYTES // dtype.itemsize)
    starts = offsets[:, ::run]
    return Grid(
        f"{dtype} {list(offsets.shape)}, preshuffled to {list(shape)}",
        ("n", "k") if order.is_transpose else ("k", "n"),
        [[span(start, run) for start in row] for row in starts.tolist()],
        (starts // run).tolist(),
        run,
        ["Each cell is offsets in the shuffled tensor.", f"Its blocks are {order.rows} of n by {order.cols} of k."],
    )


def _holders(holding: Holding, title: str, notes: Sequence[str], *, longest: int, together: int) -> Grid:
    """A cell has up to `longest` consecutive registers, and each `together` threads share a colour."""
    _limited(holding.shape)
    holders = holding.slots()
    run = _run(holders[..., 0], gcd(longest, holding.registers))

    def label(slots: list[int]) -> str:
        threads = ",".join(str(slot // holding.registers) for slot in slots)
        return f"{threads}:{span(slots[0] % holding.registers, run)}"

    labels = [list(map(label, row)) for row in holders[:, ::run].tolist()]
    return Grid(
        title, holding.axes, labels, (holders[:, ::run, 0] // holding.registers // together).tolist(), run, notes
    )


def _run(numbers: torch.Tensor, longest: int) -> int:
    """The longest power of two by which the rows fall into aligned runs of consecutive numbers."""

    def fits(run: int) -> bool:
        firsts = numbers[:, ::run, None] // run * run
        return numbers.equal((firsts + torch.arange(run)).flatten(1))

    return max(filter(fits, powers(2 * longest)))


def _limited(shape: Sequence[int]) -> Sequence[int]:
    if min(shape) < 1 or max(shape) > MOST_ALONG_A_SIDE or shape[0] * shape[1] > MOST_ELEMENTS:
        raise ValueError(
            f"a drawing has 1 to {MOST_ALONG_A_SIDE} elements along a side and at most {MOST_ELEMENTS} in all, "
            f"not {_by(shape)}; layouts repeat, so draw a smaller one"
        )
    return shape


def _conflicts(passes: int) -> str:
    return "no conflicts" if passes == 1 else f"{passes}-way conflicts"


def _by(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))
