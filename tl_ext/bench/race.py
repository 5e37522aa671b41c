"""Times a kernel beside its peer. docs/benchmarks.md has the method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch

from .case import Case

Call = Callable[[], object]

_ROTATED_BYTES = 400_000_000
_MOST_COPIES = 2048
_ROUNDS = 16


def race(entrants: Mapping[str, Sequence[Call]], rounds: int = _ROUNDS) -> dict[str, float]:
    """The median microseconds of a call. Each entrant's calls are one CUDA graph, and they take turns to go first."""
    graphs = []
    for name, calls in entrants.items():
        calls[0]()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
        graphs.append((name, graph))
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for turn in range(rounds):
        first = turn % len(graphs)
        for name, graph in graphs[first:] + graphs[:first]:
            start, end = torch.Event("cuda", enable_timing=True), torch.Event("cuda", enable_timing=True)
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(1000 * start.elapsed_time(end) / len(entrants[name]))
    return {name: median(samples) for name, samples in times.items()}


def copies(weight: Any) -> list[Any]:
    """So many that L2 never holds the one in use. It may be a tuple of tensors."""
    size = sum(part.nbytes for part in weight) if isinstance(weight, tuple) else weight.nbytes
    return [deepcopy(weight) for _ in range(min(max(3, -(-_ROTATED_BYTES // size)), _MOST_COPIES))]


@contextmanager
def _tf32_allowed() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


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


def time_beside_peer(case: Case, kernel: Callable[..., object]) -> Timing:
    (a, b), peer = case.operands(), case.peer
    left, weight, c = case.arguments(a, b)
    entrants: dict[str, Sequence[Call]] = {"ours": [partial(kernel, left, w, c) for w in copies(weight)]}
    refusal = None
    with _tf32_allowed():
        try:
            entry = peer.enter(a if isinstance(left, torch.Tensor) else left, b, c)
            for multiply in entry.settings:
                multiply(entry.weight)
        except (RuntimeError, ValueError, AssertionError, ImportError) as error:
            refusal = (str(error) or repr(error)).splitlines()[0]
        else:
            weights = copies(entry.weight)
            entrants |= {f"{i}": [partial(multiply, w) for w in weights] for i, multiply in enumerate(entry.settings)}
        times = race(entrants)
    return Timing(times.pop("ours"), peer.name, min(times.values(), default=None), refusal)
