"""The order of a gated weight's rows: a `run` of the gate's (half 0), as many of up's (half 1), and so on."""

import torch

from ..intrinsics.emit import Expr
from .preshuffle import as_integers


def half_of(row: Expr, run: int) -> Expr:
    return row // run % 2


def row_in_half(row: Expr, run: int) -> Expr:
    return row // (2 * run) * run + row % run


def stored_row(half: int, row: Expr, run: int) -> Expr:
    """The reverse of those two."""
    return row // run * 2 * run + half * run + row % run


def interleaved(first: torch.Tensor, second: torch.Tensor, run: int) -> torch.Tensor:
    """Zeros fill the last run of each."""
    (n, k), runs = first.shape, -(-len(first) // run)
    padded = (torch.nn.functional.pad(as_integers(x), (0, 0, 0, -n % run)) for x in (first, second))
    return torch.stack([x.reshape(runs, run, k) for x in padded], 1).flatten(0, 2).view(first.dtype)


def every_other(rows: torch.Tensor, run: int, which: int) -> torch.Tensor:
    """One of those two, with its zeros."""
    return rows.reshape(len(rows) // (2 * run), 2, run, rows.shape[1])[:, which].flatten(0, 1)
