"""Turns what the emulator saw into findings."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from ..emulator.checks import Event, Pattern
from .findings import Finding, Kind
from .indices import coverage, runs

_WARNINGS = {
    "guard": "out_of_bounds",
    "unfenced_copy": "missing_fence",
    "early": "missing_wait",
    "unnamed_lane": "absent_lane",
    "bank_conflict": "bank_conflict",
}
"""The events that may do no harm, and their kinds."""


@dataclass(frozen=True)
class Wording:
    source: Sequence[str]
    """Its lines."""
    tensors: Mapping[str, torch.Tensor]

    def event(self, event: Event) -> Finding:
        indices, words, line, lines = event.indices, event.words, event.line, event.lines
        if event.kind == "guard":  # It is reported ahead of the guard's own lines.
            line, lines = self._next_use(event.buffer, line), tuple({self._next_use(event.buffer, at) for at in lines})
            words = words.replace(f"line {event.line},", f"line {line},")
        elif event.buffer in self.tensors and indices:
            indices = _unravelled(indices[0], self.tensors[event.buffer])
        words = words.replace("{}", f"{event.buffer}{list(indices)}")
        words += "" if event.kind == "deadlock" else _repeats(event.threads, lines)
        return self._finding(
            event.kind, event.buffer, words, line, indices=indices, threads=event.threads, count=event.count
        )

    def unwritten(self, writers: Mapping[str, torch.Tensor], untouched: Collection[str]) -> Iterator[Finding]:
        """Of the outputs: those that have `writers`, and those that were meant to."""
        for name, tensor in self.tensors.items():
            if name in writers:
                lines = writers[name].as_strided(tensor.shape, tensor.stride())
            else:
                lines = torch.zeros(tensor.shape if name in untouched else 0, device="cpu")
            if count := int((lines == 0).sum()):
                first, line = tuple((lines == 0).nonzero()[0].tolist()), int(lines.max())
                words = f"{coverage(lines != 0)}; {name}{list(first)} is the first of {count} that no thread writes"
                words += f", and line {line} writes others" * bool(line)
                yield self._finding("unwritten", name, words, line, indices=first, threads=(), count=count)

    def conflicts(self, costs: Mapping[Pattern, tuple[int, int]], warp_size: int) -> Iterator[Finding]:
        """Given the passes that each pattern needs, and the fewest that it could."""
        ratios = {each: needed / ideal for each, (needed, ideal) in costs.items() if needed > ideal}
        for buffer in dict.fromkeys(each.buffer for each in ratios):
            own = [each for each in ratios if each.buffer == buffer]
            worst = min(own, key=lambda each: (-ratios[each], each.line, each.warp, each.element))
            (needed, ideal), threads = costs[worst], tuple(worst.warp * warp_size + lane for lane, _ in worst.addresses)
            access = f"{'write' if worst.writes else 'read'} {worst.size} bytes each, from {buffer}[{worst.element}]"
            words = (
                f"threads {runs(threads)}, at line {worst.line}, {access}, in {needed} passes where {ideal} would do"
            )
            words += _repeats((), {each.line for each in own})
            fields = {"indices": (worst.element,), "threads": threads, "count": sum(each.count for each in own)}
            yield self._finding("bank_conflict", buffer, words, worst.line, **fields)

    def _finding(self, kind: str, buffer: str, words: str, line: int, **fields: Any) -> Finding:
        is_fault, kind = kind not in _WARNINGS, _WARNINGS.get(kind, kind)
        code = self.source[line - 1].strip() if line else ""
        return Finding(cast(Kind, kind), buffer, words, is_fault, line=line, code=code, **fields)

    def _next_use(self, buffer: str, line: int) -> int:
        later = range(line, len(self.source) + 1)
        return next(
            (number for number in later if re.search(rf"\b{re.escape(buffer)}\b", self.source[number - 1])), line
        )


def _repeats(threads: Collection[int], lines: Collection[int]) -> str:
    parts = [f"by threads {runs(threads)}"] * (len(threads) > 1) + [f"at lines {runs(lines)}"] * (len(lines) > 1)
    return f" (likewise {', '.join(parts)})" * bool(parts)


def _unravelled(offset: int, tensor: torch.Tensor) -> tuple[int, ...]:
    indices = [0] * tensor.dim()
    for axis in sorted(range(tensor.dim()), key=tensor.stride, reverse=True):
        if tensor.shape[axis] > 1 and tensor.stride(axis):
            indices[axis], offset = divmod(offset, tensor.stride(axis))
    return tuple(indices)
