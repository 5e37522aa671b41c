"""Instruction rows and target limits, and how to look them up. No TileLang here."""

from . import nvidia
from .dtypes import FP32, DType
from .rows import MatrixCopy, Mma, Unit
from .targets import TARGETS, Target

MMAS = nvidia.MMAS
COPIES = nvidia.COPIES


def find_mma(target: Target, unit: Unit, dtype: DType, accum: DType | None = None, name: str | None = None) -> Mma:
    """The first row that fits, or an error that says what would."""
    if dtype is FP32:
        raise ValueError(
            "tensor cores do not multiply float32 at full precision; "
            'ask for "tf32" to multiply float32 tensors with 10 bits of their mantissas'
        )
    of_unit = [row for row in MMAS if row.unit == unit]
    here = [row for row in of_unit if row.exists_on(target)]
    found = [row for row in here if row.dtype is dtype]
    if not found:
        others = [t.name for t in TARGETS.values() if any(r.dtype is dtype and r.exists_on(t) for r in of_unit)]
        remedies = [f"it has {', '.join(dict.fromkeys(str(row.dtype) for row in here))}"] if here else []
        remedies += [f"targets that have one: {', '.join(others)}"] if others else []
        raise ValueError("; ".join([f"{target} has no {unit}-level instruction for {dtype}", *remedies]))
    summing = [row for row in found if accum in (None, row.accum)]
    if not summing:
        raise ValueError(f"{dtype} accumulates in {' or '.join(str(row.accum) for row in found)}, not in {accum}")
    named = [row for row in summing if name in (None, row.name)]
    if not named:
        raise ValueError(
            f"no instruction {name!r} for these dtypes on {target}; use {' or '.join(r.name for r in summing)}"
        )
    return named[0]


def matrix_copies(target: Target, *, stores: bool) -> tuple[MatrixCopy, ...]:
    """A target's ldmatrix or stmatrix rows, widest first."""
    return tuple(row for row in COPIES if row.stores == stores and row.exists_on(target))
