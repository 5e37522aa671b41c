"""Builds a program that takes bare addresses, for a GPU or for the emulator."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from math import prod
from typing import Protocol

import torch

from ..compiler import _tilelang, library
from ..compiler.emulation import Emulation
from ..emulator.job import span
from ..intrinsics.isa.targets import Target
from ..kernels.problem import Shape
from ..progress import progress
from .place import Place

Run = Callable[..., object]
"""Takes the program's arguments after `Device`, with each tensor as `Place.address` gives it, or None."""
_TRACING = threading.Lock()


class Buildable(Hashable, Protocol):
    """Its repr tells it from every other."""

    @property
    def outputs(self) -> tuple[str, ...]: ...

    def trace(self) -> _tilelang.PrimFunc: ...


@cache
def built(program: Buildable, place: Place) -> Run:
    return _on_gpu(program, place) if place.device.type == "cuda" else _emulated(program, place.target)


def build_all(jobs: Iterable[tuple[Buildable, Place]]) -> None:
    """In parallel, with a progress bar on a terminal."""
    distinct = list(dict.fromkeys(jobs))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        done = pool.map(lambda job: built(*job), distinct)
        for _ in progress(done, "Building kernels", len(distinct)):
            pass


def _traced(program: Buildable) -> _tilelang.PrimFunc:
    """One at a time. TileLang parses Python as it traces, which in two threads at once can fail on Python 3.11."""
    with _TRACING:
        return program.trace()


def _on_gpu(program: Buildable, place: Place) -> Run:
    key = repr((program, place.target.processors))
    function = library.function("tl_matmul", key, partial(_traced, program), place.target)
    launch = partial(function, torch.empty(0, dtype=torch.uint8, device=place.device))

    def run(*arguments: object) -> object:
        if place.device.index == torch.cuda.current_device():
            return launch(*arguments)
        with torch.cuda.device(place.device):  # The launch makes its GPU the current one, and leaves it so.
            return launch(*arguments)

    return launch if place.is_current else run


@cache
def _emulated(program: Buildable, target: Target) -> Run:
    traced = _traced(program)
    emulation = Emulation(_tilelang.lower(traced, target), target)
    emulation.build()
    names = [parameter.name for parameter in traced.params[1:]]

    def run(*arguments: torch.Tensor | int | None) -> None:
        tensors, values = {}, {}
        for name, given in zip(names, arguments, strict=True):
            if isinstance(given, int):
                values[name] = given
            elif given is None:
                tensors[name] = torch.empty(0, dtype=torch.uint8)
            else:  # Inputs may overlap.
                tensors[name] = given if name in program.outputs else span(given).clone().view(given.dtype)
        emulation.run(tensors, values, least_work=prod(values.get(name, 1) for name in Shape._fields))

    return run
