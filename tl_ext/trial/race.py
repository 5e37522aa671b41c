"""Times a kernel beside its peer. docs/benchmarks.md has the method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch

from ..intrinsics.isa.dtypes import FP8, INT8
from .case import Case

Call = Callable[[], object]

BLAS = "torch.mm" if torch.version.hip else "cuBLAS"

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
    """So many that L2 never holds the one in use."""
    return [deepcopy(weight) for _ in range(min(max(3, -(-_ROTATED_BYTES // weight.nbytes)), _MOST_COPIES))]


def peer(case: Case, a: torch.Tensor, c: torch.Tensor) -> tuple[str, Callable[[torch.Tensor], object]]:
    """The name of torch's way to the same product, and that as a function of the [K, N] weight."""
    dtype = case.dtypes[0]
    if dtype is INT8:
        return "torch._int_mm", lambda b: torch._int_mm(a, b, out=c)
    if dtype in FP8:
        one, fast = torch.ones((), device=a.device), case.config.fast_accum
        return "torch._scaled_mm", lambda b: torch._scaled_mm(
            a, b, one, one, out_dtype=c.dtype, use_fast_accum=fast, out=c
        )
    if c.dtype != a.dtype:
        return BLAS, lambda b: torch.mm(a, b, c.dtype, out=c)
    return BLAS, lambda b: torch.mm(a, b, out=c)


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
    a, b = case.operands()
    left, weight, c = case.arguments(a, b)
    weights = copies(weight)
    entrants: dict[str, Sequence[Call]] = {"ours": [partial(kernel, left, w, c) for w in weights]}
    name, multiply = peer(case, a, c)
    refusal = None
    with _tf32_allowed():
        try:
            multiply(b)
        except (RuntimeError, ValueError) as error:
            refusal = str(error).splitlines()[0]
        else:
            entrants["theirs"] = [partial(multiply, w) for w in copies(b)]
        times = race(entrants)
    return Timing(times["ours"], name, times.get("theirs"), refusal)
