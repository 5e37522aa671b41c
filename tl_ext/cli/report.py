"""How the commands word what they found."""

import logging

from ..bench.case import Case
from ..bench.race import Timing
from ..intrinsics.device import resolve_target
from ..runtime.assembly import Resources


def quiet_tilelang() -> None:
    """It logs each build to stdout, where the commands print their results."""
    logging.getLogger("tilelang").setLevel(logging.ERROR)


def shape(case: Case) -> str:
    return f"{case.m}x{case.n}x{case.k}"


def title(case: Case) -> str:
    dtype, out, _ = case.dtypes
    weight = ", preshuffled" if case.b_preshuffle else ""
    return f"{shape(case)}, {dtype} to {out}{weight}, for {resolve_target(case.target)}"


def resources(used: Resources) -> str:
    return f"{used.registers} registers, {used.shared_bytes} bytes of shared memory, {used.spill_bytes} bytes spilled"


def tera_ops(case: Case, microseconds: float) -> float:
    return 2 * case.m * case.n * case.k / microseconds / 1e6


def tera_bytes(case: Case, microseconds: float) -> float:
    return case.bytes / microseconds / 1e6


def speed(case: Case, timing: Timing) -> str:
    ours = f"{timing.ours:.1f} us, {tera_ops(case, timing.ours):.0f} Tops/s"
    if timing.theirs is None:
        return f"{ours}; {timing.peer} cannot compute this product: {timing.refusal}"
    return f"{ours}; {timing.peer} takes {timing.theirs:.1f} us, so ours is {timing.speed_up:.2f}x as fast"
