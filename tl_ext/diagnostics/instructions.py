"""Finds an instruction by its name."""

from ..intrinsics.isa import COPIES, MMAS, TARGETS, MatrixCopy, Mma, Target

Instruction = Mma | MatrixCopy
_ALL: tuple[Instruction, ...] = (*MMAS, *COPIES)


def instructions_on(target: Target | None) -> list[Instruction]:
    return [row for row in _ALL if target is None or row.exists_on(target)]


def instruction_named(name: str, target: Target | None) -> Instruction:
    """A target is needed only where the name means different things on several."""
    known = instructions_on(target)
    found = [row for row in known if row.name == name]
    if not found:
        names = ", ".join(dict.fromkeys(row.name for row in known))
        raise ValueError(f"no instruction {name!r}{f' on {target}' if target else ''}; use one of {names}")
    if len({(row.dtype, row.b_dtype, row.a, row.b, row.c) for row in found if isinstance(row, Mma)}) > 1:
        targets = [each.name for each in TARGETS.values() if any(row.exists_on(each) for row in found)]
        raise ValueError(f"{name} differs between {' and '.join(targets)}, so name a target")
    return found[0]


def product_named(name: str, target: Target | None) -> Mma:
    row = instruction_named(name, target)
    if not isinstance(row, Mma):
        raise ValueError(f"{name} only copies; name the instruction that multiplies its registers")
    return row
