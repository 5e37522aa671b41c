"""Times calls against each other. docs/benchmarks.md has the method."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple, TypeVar

import torch

from .case import Case

Call = Callable[[], object]
Name = TypeVar("Name")

_ROTATED_BYTES = 400_000_000
_MOST_COPIES = 2048
_MOST_ROUNDS, _LEAST_ROUNDS = 16, 3
_ENOUGH_MILLISECONDS = 250


def race(entrants: Mapping[Name, Sequence[Call]], most_rounds: int = _MOST_ROUNDS) -> dict[Name, float]:
    """The median microseconds of a call. Each entrant's calls are one CUDA graph, and they take turns to go first.

    Long calls get fewer rounds, and then each entrant has gone first equally often.
    """
    graphs = []
    for name, calls in entrants.items():
        calls[0]()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
        graphs.append((name, graph))
    times: dict[Name, list[float]] = {name: [] for name in entrants}
    spent = 0.0
    for turn in range(most_rounds):
        first = turn % len(graphs)
        if not first and turn >= _LEAST_ROUNDS and spent >= _ENOUGH_MILLISECONDS:
            break
        for name, graph in graphs[first:] + graphs[:first]:
            start, end = torch.Event("cuda", enable_timing=True), torch.Event("cuda", enable_timing=True)
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            milliseconds = start.elapsed_time(end)
            times[name].append(1000 * milliseconds / len(entrants[name]))
            spent += 2 * milliseconds
    return {name: median(samples) for name, samples in times.items()}


def copies(weight: Any) -> list[Any]:
    """So many that L2 never holds the one in use. It may be a tuple of tensors."""
    size = sum(part.nbytes for part in weight) if isinstance(weight, tuple) else weight.nbytes
    return [deepcopy(weight) for _ in range(min(max(3, -(-_ROTATED_BYTES // size)), _MOST_COPIES))]


@dataclass(frozen=True)
class Timing:
    """In microseconds. If the peer cannot compute the product, `theirs` is None and `refusal` says why."""

    ours: float
    peer: str
    theirs: float | None
    refusal: str | None

    @property
    def speed_up(self) -> float | None:
        return self.theirs and self.theirs / self.ours


class Limits(NamedTuple):
    """The most that torch gets from the GPU."""

    tera_bytes: float
    """Read in a second."""
    tera_ops: float
    """In a second, in bf16."""

    @classmethod
    def measure(cls, device: torch.device, elements: int = 2**29, side: int = 8192) -> "Limits":
        values = torch.randn(elements, device=device)
        a, b, c = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
        reading = race({"": [values.sum] * 2})[""]
        multiplying = race({"": [lambda: torch.mm(a, b.T, out=c)] * 2})[""]
        return cls(values.nbytes / reading / 1e6, 2 * side**3 / multiplying / 1e6)

    def share(self, case: Case, microseconds: float) -> float:
        """Of the limit that binds this case. Tensor cores are taken to be twice as fast on half the bits."""
        operations = 2 * case.m * case.n * case.k * case.multiplied.itemsize / 2
        return max(case.bytes / self.tera_bytes, operations / self.tera_ops) / 1e6 / microseconds
