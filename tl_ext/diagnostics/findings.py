"""What `check` gives."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal[
    "race",
    "missing_fence",
    "missing_wait",
    "absent_lane",
    "out_of_bounds",
    "uninitialised",
    "unwritten",
    "overwritten",
    "bank_conflict",
    "deadlock",
    "lifetime",
]
_WIDEST_CODE = 200


@dataclass(frozen=True)
class Finding:
    """All of one kind in one buffer. The message, `indices` and `line` tell of the first, or the worst conflict."""

    kind: Kind
    buffer: str
    message: str
    is_fault: bool
    """Or else a warning."""
    indices: tuple[int, ...]
    """A tensor's own, or one offset into a shared buffer or an array of registers, as the source counts it."""
    threads: tuple[int, ...]
    line: int
    """In the report's source, from 1. It is 0 if no line is to blame."""
    code: str
    count: int

    def __str__(self) -> str:
        code = self.code if len(self.code) <= _WIDEST_CODE else self.code[:_WIDEST_CODE] + "…"
        head = f"{'fault' if self.is_fault else 'warning'}: {self.kind}" + f" in {self.buffer}" * bool(self.buffer)
        return f"{head}: {self.message}" + f"\n  {self.line} | {code}" * bool(self.line)


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    """The faults come first."""
    target: str
    wavefronts: int
    """The passes through shared memory that the threads' accesses take, in all blocks."""
    notes: list[str]
    """What was assumed, or not reached."""
    source: str = field(repr=False)

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_fault]

    def __str__(self) -> str:
        counts = {"fault": len(self.faults), "warning": len(self.findings) - len(self.faults)}
        totals = " and ".join(f"{count or 'no'} {name}{'s' * (count != 1)}" for name, count in counts.items())
        return "\n".join([*map(str, self.findings), *self.notes, f"Emulated for {self.target}: {totals}."])
