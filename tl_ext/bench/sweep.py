"""Checks and times each layer's cases beside their peer. What does not depend on M is made once."""

import multiprocessing
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import torch

from ..intrinsics.device import EMULATED
from .calls import Run, cores, here
from .case import Case
from .peers import Entry, Settings
from .race import Timing, copies, race

REFUSALS = RuntimeError, ValueError, AssertionError, ImportError
_CASES_PER_WORKER = 4
"""Fewer would not repay its start."""


def by_layer(cases: Iterable[Case]) -> list[list[Case]]:
    """Grouped with those that differ only in M."""
    layers: dict[Case, list[Case]] = {}
    for case in cases:
        layers.setdefault(replace(case, m=1), []).append(case)
    return list(layers.values())


class _Operands:
    """One layer's weight, in each form as it is first needed, and the A for any of its cases."""

    def __init__(self, case: Case) -> None:
        self.case, self.device = case, here().device.type
        _, self.b = replace(case, m=1).operands(self.device, seed=1)

    def a(self, case: Case) -> torch.Tensor:
        return replace(case, n=1).operands(self.device)[0]

    @cached_property
    def entry(self) -> Entry:
        return self.case.peer.enter(self.b)

    @cached_property
    def peer_copies(self) -> list[Any]:
        return copies(self.entry.weight)

    def peer_settings(self, left: Any, c: torch.Tensor) -> Settings:
        """Each has run once, and so is compiled."""
        settings = self.entry.settings(left, c)
        for multiply in settings:
            multiply(self.entry.weight)
        return settings


def time_layer(runs: Mapping[Case, Run]) -> dict[Case, Timing]:
    """The cases differ only in M. All are checked first, since each capture gives torch's cached memory back."""
    first = next(iter(runs))
    operands = _Operands(first)
    weight = first.weight(operands.b)
    _check(runs, operands, weight)
    weights = copies(weight)
    with _tf32_allowed():
        return {case: _time(case, run, operands, weights) for case, run in runs.items()}


def _check(runs: Mapping[Case, Run], operands: _Operands, weight: Any) -> None:
    held = operands.case.held(operands.b, weight).double()
    for case, run in runs.items():
        a = operands.a(case)
        run(left := case.left(a), weight, c := case.output(a.device))
        if (verdict := case.compare(c, a, left, held)).wrong:
            raise RuntimeError(f"wrong result at {case.m}x{case.n}x{case.k}: {verdict}")


def _time(case: Case, run: Run, operands: _Operands, weights: Sequence[Any]) -> Timing:
    a = operands.a(case)
    left, c, refusal = case.left(a), case.output(a.device), None
    entrants = {"ours": [partial(run, left, w, c) for w in weights]}
    try:
        settings = operands.peer_settings(left.T if case.a_transposed else left, c)
    except REFUSALS as error:
        refusal = first_line(error)
    else:
        entrants |= {
            f"{i}": [partial(multiply, w) for w in operands.peer_copies] for i, multiply in enumerate(settings)
        }
    times = race(entrants)
    return Timing(times.pop("ours"), case.peer.name, min(times.values(), default=None), refusal)


@contextmanager
def _tf32_allowed() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextmanager
def peer_compiling(cases: Sequence[Case]) -> Iterator[None]:
    """While the block runs, other processes fill the peer's cache on disk. They have left the GPU when it ends.

    Threads would not do: DeepGEMM's compiler has no locks, and Humming's rewrites each kernel's PTX in Python.
    """
    peer, count = cases[0].peer, min(cores(), len(cases) // _CASES_PER_WORKER)
    if count < 2 or not peer.jit_package or not find_spec(peer.jit_package):
        yield
        return
    ordered = [case for layer in by_layer(cases) for case in layer]
    shares = [ordered[len(ordered) * i // count : len(ordered) * (i + 1) // count] for i in range(count)]
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_run_peer, share, EMULATED.get()) for share in shares]
        yield
    if errors := [error for job in jobs if (error := job.exception() or job.result())]:
        warnings.warn(f"{peer.name} could not compile every kernel ahead: {errors[0]}", stacklevel=1)


def _run_peer(cases: Sequence[Case], emulated: str | None) -> str | None:
    """Gives its first refusal."""
    EMULATED.set(emulated)
    refusal = None
    for layer in by_layer(cases):
        operands = _Operands(layer[0])
        for case in layer:
            try:
                a = operands.a(case)
                operands.peer_settings(case.left(a), case.output(a.device))
            except REFUSALS as error:
                refusal = refusal or first_line(error)
    return refusal


def first_line(error: Exception) -> str:
    return (str(error) or repr(error)).splitlines()[0]
