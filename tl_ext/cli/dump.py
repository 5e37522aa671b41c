"""`tl-ext dump`."""

from enum import StrEnum
from typing import Annotated

from typer import Option

from ..bench.case import Case
from ..gemm import Config
from ..runtime.compile import compile
from . import options


class Emit(StrEnum):
    source = "source"
    tir = "tir"
    assembly = "assembly"


def dump(
    target: options.Target = None,
    m: options.M = 4096,
    n: options.N = 4096,
    k: options.K = 4096,
    dtype: options.DType = "bf16",
    preshuffle: options.Preshuffle = False,
    fast_accum: options.FastAccum = False,
    emit: Annotated[Emit, Option(help="What to print.")] = Emit.source,
) -> None:
    """Print a matmul's source, TIR or assembly. Needs no GPU, given a target."""
    program = Case(
        m, n, k, dtype, b_preshuffle=preshuffle, target=target, config=Config(fast_accum=fast_accum)
    ).program()
    if emit is Emit.tir:
        print(program.script())
    elif emit is Emit.source:
        print(compile(program).get_kernel_source())
    else:
        print(compile(program).get_assembly())
