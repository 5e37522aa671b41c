"""`tl-ext layout`."""

import re
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Argument, Context, Exit, FileText, Option, Typer

from ..diagnostics import layouts
from ..diagnostics.debugger import MOST_CHARACTERS
from ..diagnostics.fragments import decode_fragment
from ..diagnostics.grid import Grid
from ..diagnostics.instructions import instruction_named, instructions_on, product_named
from ..diagnostics.picture import save_picture
from ..intrinsics import TmemEmitter, WarpEmitter, WarpgroupEmitter
from ..intrinsics.device import resolve_target
from ..intrinsics.emit import Emitter
from ..intrinsics.isa import Mma, as_dtype, find_mma, weight_order
from . import options

Instruction = Annotated[str | None, Option(help="A name from the list.", show_default="the first for --dtype")]
Operand = Annotated[str, Option(help="A [M, K], B [N, K] or the accumulator C [M, N].")]
Tile = Annotated[str | None, Option(help="The block's MxNxK, such as 64x64x32.", show_default="a small one")]
Warps = Annotated[str | None, Option(help="Along M and N, such as 2x2.", show_default="four")]
Output = Annotated[Path | None, Option("--output", "-o", help="Draw into this .svg or .png file.")]

_EMITTERS: dict[str, type[Emitter]] = {"warp": WarpEmitter, "warpgroup": WarpgroupEmitter, "tmem": TmemEmitter}

layout = Typer()


@layout.callback(invoke_without_command=True)
def instructions(context: Context, target: options.Target = None) -> None:
    """List a target's instructions, draw its layouts, or decode registers. Needs no GPU, given a target."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"target": target}}
        return
    rows = instructions_on(resolve_target(target))
    table = Table("instruction", "MxNxK", "A, B", "C", box=None, pad_edge=False)
    for row in rows:
        if isinstance(row, Mma):
            (m, n, k), inputs = row.shape, dict.fromkeys([row.dtype.spelling, row.b_dtype.spelling])
            widths = f"({n}-{row.widths[-1]})" if row.widths else n
            table.add_row(row.name, f"{m}x{widths}x{k}", ", ".join(inputs), row.accum.spelling)
        else:
            table.add_row(row.name)
    Console().print(table)
    print(f"\nTo draw one: tl-ext layout lanes --instruction {rows[0].name}" + f" --target {target}" * bool(target))


@layout.command()
def lanes(
    target: options.Target = None,
    instruction: Instruction = None,
    dtype: options.DType = "fp16",
    operand: Operand = "C",
    output: Output = None,
) -> None:
    """Draw which lane and register hold each element of an instruction's operand."""
    if instruction:
        row = instruction_named(instruction, resolve_target(target) if target else None)
    else:
        row = find_mma(resolve_target(target), "warp", as_dtype(dtype))
    _show(layouts.lane_grid(row, operand), output)


@layout.command()
def swizzle(
    target: options.Target = None,
    instruction: Instruction = None,
    dtype: options.DType = "fp16",
    operand: Annotated[str, Option(help="A or B.")] = "A",
    tile: Tile = None,
    warps: Warps = None,
    k_major: Annotated[bool, Option("--k-major/--mn-major", help="Which axis is contiguous.")] = True,
    output: Output = None,
) -> None:
    """Draw the banks of an operand's swizzled shared tile, and count its conflicts."""
    _show(layouts.swizzle_grid(_emitter(target, instruction, dtype, tile, warps, k_major), operand), output)


@layout.command()
def preshuffle(
    target: options.Target = None,
    dtype: options.DType = "fp16",
    n: Annotated[int | None, Option("-n", help="The weight's N.", show_default="two blocks")] = None,
    k: Annotated[int | None, Option("-k", help="The weight's K.", show_default="two blocks")] = None,
    k_pack: Annotated[int, Option(min=1, max=2, help="As for shuffle_weight.")] = 1,
    k_major: Annotated[bool, Option("--k-major/--mn-major", help="Whether the weight is [N, K] or [K, N].")] = True,
    output: Output = None,
) -> None:
    """Draw where shuffle_weight puts each element of a weight."""
    order = weight_order(resolve_target(target), dtype, k_pack, k_major)
    extents = 2 * order.rows if n is None else n, 2 * order.cols if k is None else k
    _show(layouts.preshuffle_grid(order, as_dtype(dtype), *extents), output)


@layout.command()
def partition(
    target: options.Target = None,
    instruction: Instruction = None,
    dtype: options.DType = "fp16",
    tile: Tile = None,
    warps: Warps = None,
    output: Output = None,
) -> None:
    """Draw which thread brings each element of a block's accumulator to the epilogue."""
    _show(layouts.partition_grid(_emitter(target, instruction, dtype, tile, warps)), output)


@layout.command()
def decode(
    file: Annotated[FileText, Argument(help="A debugger's output; - reads stdin.", errors="replace")],
    instruction: Annotated[str, Option(help="A name from the list.")],
    operand: Operand,
    target: Annotated[str | None, Option(help="For a name that differs between targets.")] = None,
) -> None:
    """Show 32-bit register words as an operand's matrix. Fails if lanes that hold one element disagree."""
    decoded = decode_fragment(file.read(MOST_CHARACTERS + 1), instruction, operand, target=target)
    Console().print(decoded)
    if decoded.disagreements:
        raise Exit(1)


def _emitter(
    target: str | None, instruction: str | None, dtype: str, tile: str | None, warps: str | None, k_major: bool = True
) -> Emitter:
    """The default tile gives each warp one instruction, with an N of at least 32 and 128 bytes of K."""
    chosen = resolve_target(target)
    row = product_named(instruction, chosen) if instruction else find_mma(chosen, "warp", as_dtype(dtype))
    down, across = _sizes(warps or ("2x2" if row.unit == "warp" else "4x1"), "--warps", "2x2")
    least = row.shape[0] * down // row.c.size("warp"), max(row.shape[1] * across, 32), 128 // row.dtype.itemsize
    return _EMITTERS[row.unit](
        row.dtype,
        row.accum,
        tile=_sizes(tile, "--tile", "64x64x32") if tile else least,
        warps=(down, across),
        target=chosen,
        a_transposed=not k_major,
        b_transposed=k_major,
        instruction=row.name,
    )


def _sizes(text: str, option: str, example: str) -> Any:
    if not re.fullmatch("x".join(["[1-9][0-9]{0,5}"] * len(example.split("x"))), text):
        raise ValueError(f"{option} takes positive sizes such as {example}, not {text!r}")
    return tuple(map(int, text.split("x")))


def _show(grid: Grid, output: Path | None) -> None:
    if output:
        save_picture(grid, output)
    else:
        Console().print(grid)
