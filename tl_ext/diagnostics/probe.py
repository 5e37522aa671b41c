"""Finds which elements of its output a matmul writes, and where each one's value belongs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import torch

from ..intrinsics.device import can_run
from ..intrinsics.isa import Target
from ..intrinsics.layout import powers
from ..runtime._tilelang import ir
from ..runtime._tilelang.ir import Parameter, PrimFunc
from ..runtime.compile import compile
from ..runtime.frontend import KernelLike, resolve
from ..weights.shuffle import shuffle_weight
from .misplacements import misplacements

Tensor = torch.Tensor
_BASE = 8
"""An index goes through the kernel a digit at a time, plus 1. Every dtype holds those exactly."""
MOST_ELEMENTS = 2**26


@dataclass(frozen=True, eq=False)
class Probe:
    patterns: list[str]
    """What is wrong, in few words. There are none if every element holds its own value."""
    is_emulated: bool
    written: Tensor = field(repr=False)
    rows: Tensor = field(repr=False)
    """For each element of C, the row whose value it holds, or -1."""
    columns: Tensor = field(repr=False)

    def __str__(self) -> str:
        return "\n".join(self.patterns) or "every element is written, and holds its own value"


def probe(program: KernelLike, target: str | None = None) -> Probe:
    """Takes a matmul of (A, B, C) with fixed shapes. It runs on the current GPU if that can, and is else emulated.

    Either operand may be transposed, and B may be in `shuffle_weight`'s order for the target.
    """
    program, chosen_target = resolve(program, target)
    program = program.without_attr("tilelang_out_idx")
    a, b, c = _tensors_of(program)
    m, n = c.shape
    k = a.numel() // m
    if sorted(a.shape) != sorted((m, k)):
        raise ValueError(f"A must be [M, K] or [K, M] for a C of {[m, n]}, not {list(a.shape)}")
    as_b = _arrangement(b, n, k, chosen_target)
    kernel, device = compile(program, chosen_target.name), "cuda" if can_run(chosen_target) else "cpu"
    unset = torch.nan if c.is_floating_point() else torch.iinfo(c.dtype).max

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        operands = (left if left.shape == a.shape else left.T).to(a.dtype), as_b(right.to(b.dtype))
        out = (
            torch.full(c.shape, unset, device=device).to(c.dtype)
            if c.is_floating_point()
            else torch.full_like(c, unset, device=device)
        )
        (kernel if device == "cuda" else kernel.emulate)(*(x.contiguous().to(device) for x in operands), out)
        values = out.cpu().double()
        return values.where(values != unset, torch.nan)

    with torch.device("cpu"):
        rows, by_rows = _origins(m, k, lambda ramp: multiply(ramp, torch.ones(n, k)))
        columns, by_columns = _origins(n, k, lambda ramp: multiply(torch.ones(m, k), ramp))
        written = by_rows & by_columns
        return Probe(list(misplacements(written, rows, columns)), device == "cpu", written, rows, columns)


def _tensors_of(program: PrimFunc) -> list[Tensor]:
    """With no memory."""
    parameters, _ = ir.parameters(program)
    are_fixed = all(each.shape and all(isinstance(size, int) and size for size in each.shape) for each in parameters)
    if len(parameters) != 3 or not are_fixed or len(parameters[2].shape or ()) != 2:
        shown = ", ".join(f"{each.name}{list(each.shape or ())}" for each in parameters)
        raise ValueError(
            f"the probe takes a matmul of three tensors (A, B, C) of fixed shapes with a 2-D C, not ({shown})"
        )
    tensors = list(map(_empty, parameters))
    if (count := sum(tensor.numel() for tensor in tensors)) > MOST_ELEMENTS:
        raise ValueError(
            f"the probe takes tensors of {MOST_ELEMENTS} elements in all, not {count}; take a smaller shape"
        )
    return tensors


def _empty(parameter: Parameter) -> Tensor:
    return torch.empty(list(map(int, parameter.shape or ())), dtype=parameter.dtype, device="meta")


def _arrangement(b: Tensor, n: int, k: int, target: Target) -> Callable[[Tensor], Tensor]:
    """From an [N, K] matrix to the kernel's B."""

    def arranged(is_transpose: bool, k_pack: int, x: Tensor) -> Tensor:
        x = x if is_transpose else x.T
        return shuffle_weight(x, k_pack=k_pack, is_transpose=is_transpose, target=target.name) if k_pack else x

    plain = torch.empty(n, k, dtype=b.dtype, device="meta")
    for k_pack, is_transpose in product((0,) if b.dim() == 2 else (1, 2), (True, False)):
        if arranged(is_transpose, k_pack, plain).shape == b.shape:
            return partial(arranged, is_transpose, k_pack)
    raise ValueError(
        f"B must be {[n, k]} or {[k, n]}, or shuffle_weight's form of that for {target}, not {list(b.shape)}"
    )


def _origins(count: int, k: int, multiply: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The index that each element got, and whether it got a number at all.

    A ramp has one value in each row, on diagonals, so a square one is its own transpose.
    """
    index = torch.arange(count)
    origins, are_digits, are_numbers = torch.tensor(0), torch.tensor(True), torch.tensor(True)
    for unit in powers(max(count, 2))[::3]:
        ramp = torch.zeros(count, k)
        ramp[index, index % k] = (index // unit % _BASE + 1).float()
        digits = multiply(ramp) - 1
        are_numbers = are_numbers & ~digits.isnan()
        are_digits = are_digits & torch.isin(digits, torch.arange(_BASE).double())
        origins = origins + unit * digits.where(are_digits, 0).long()
    return origins.where(are_digits & (origins < count), -1), are_numbers
