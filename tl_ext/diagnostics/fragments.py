"""From dumped registers to the matrix that they hold."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from ..intrinsics.device import resolve_target
from ..intrinsics.emit.dump import AnyEmitter
from .debugger import read_words
from .grid import Grid
from .holding import Holding, held_by_emitter, held_by_instruction
from .instructions import product_named

# Elements move as integers, which keep each NaN's bits.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_WORDS = torch.int32, torch.uint32
_DIGITS = {1: 3, 2: 4, 4: 6}
_MOST_SHOWN = 8


class Disagreement(NamedTuple):
    """Two places, each a (lane, register), that should hold the same (row, col) and have different bits."""

    element: tuple[int, int]
    first: tuple[int, int]
    other: tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class Decoded:
    """`registers` is lanes × elements. Where several lanes hold an element, `matrix` has the first one's."""

    registers: torch.Tensor
    matrix: torch.Tensor
    disagreements: list[Disagreement]
    _holding: Holding

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        held = self._holding
        yield Grid(f"{held.name}, {held.dtype}: the registers", (held.holder, "reg"), _labels(self.registers))
        yield Text()
        yield Grid(f"{held.name}, {held.dtype}: the matrix", held.axes, _labels(self.matrix))
        if self.disagreements:
            yield Text(f"\nCopies of an element that disagree: {len(self.disagreements)}", "bold red")
        for element, *places in self.disagreements[:_MOST_SHOWN]:
            copies = (f"{self.registers[at].item():g} in {held.holder} {at[0]}, register {at[1]}" for at in places)
            yield Text(f"{list(element)} is {', but '.join(copies)}")

    def __repr__(self) -> str:
        Console(file=(text := io.StringIO()), width=80, color_system=None, force_jupyter=False).print(self)
        return text.getvalue().rstrip()


def decode_fragment(
    dump: torch.Tensor | str, instruction: str | AnyEmitter, operand: str, *, target: str | None = None
) -> Decoded:
    """The `registers` and the `matrix` of operand "A" [M, K], "B" [N, K] or "C" [M, N], on the CPU.

    `dump` is what `dump_fragment` wrote, a tensor of 32-bit words with a row for each lane, or a
    debugger's text. `instruction` is a name, or an emitter for its whole step or accumulator.
    `target` is needed only for a name that differs between targets.
    """
    if not isinstance(dump, torch.Tensor | str):
        raise TypeError(f"a dump is a torch tensor or a debugger's text, not {type(dump).__name__}")
    if isinstance(dump, torch.Tensor) and dump.dim() != 2:
        raise ValueError(f"a dump has a row of registers for each lane, not the shape {list(dump.shape)}")
    if isinstance(instruction, str):
        row = product_named(instruction, None if target is None else resolve_target(target))
        forms = [held_by_instruction(row, operand, n // row.shape[1]) for n in row.widths or [row.shape[1]]]
    else:
        forms = [held_by_emitter(instruction, operand)]
    threads = forms[0].threads
    if isinstance(dump, str):
        dump = torch.tensor(read_words(dump, threads, [form.words for form in forms]), dtype=torch.uint32, device="cpu")
    if not isinstance(instruction, str):
        dump = dump[:threads]  # A block may have more threads than its emitter.
    row_bytes = dump.shape[1] * dump.itemsize
    holding = min(forms, key=lambda form: abs(4 * form.words - row_bytes))
    return _decoded(_bits(dump.detach().cpu(), holding), holding)


def _bits(dump: torch.Tensor, holding: Holding) -> torch.Tensor:
    """Each element as an integer."""
    dtype = getattr(torch, holding.dtype.storage)
    if dump.dtype not in (dtype, *_WORDS):
        raise TypeError(f"{holding.name} is {dtype}, so its dump is that or int32 words, not {dump.dtype}")
    shape = holding.threads, holding.registers if dump.dtype == dtype else holding.words
    if dump.shape not in (shape, (holding.threads, 4 * holding.words // dump.itemsize)):
        raise ValueError(
            f"a {dump.dtype} dump of {holding.name} has the shape {list(shape)}, not {list(dump.shape)}; "
            "slice out one warp's registers for one instruction, or pass the emitter that loaded them"
        )
    bits = dump.clone(memory_format=torch.contiguous_format).view(_INTEGERS[dtype.itemsize])
    return bits[:, :: bits.shape[1] // holding.registers].contiguous()


def _decoded(bits: torch.Tensor, holding: Holding) -> Decoded:
    slots, dtype = holding.slots(), getattr(torch, holding.dtype.storage)
    copies = bits.flatten()[slots]

    def place(row: int, col: int, copy: int) -> tuple[int, int]:
        return divmod(int(slots[row, col, copy]), holding.registers)

    differing = (copies != copies[..., :1]).nonzero().tolist()
    disagreements = [Disagreement((row, col), place(row, col, 0), place(row, col, i)) for row, col, i in differing]
    return Decoded(bits.view(dtype), copies[..., 0].contiguous().view(dtype), disagreements, holding)


def _labels(values: torch.Tensor) -> list[list[str]]:
    style = f".{_DIGITS[values.itemsize]}g" if values.is_floating_point() else "d"
    return [[format(value, style) for value in row] for row in values.tolist()]
