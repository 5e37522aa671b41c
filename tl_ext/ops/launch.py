"""Starts a general program on torch tensors."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import track

from ..compiler import _tilelang, library
from ..compiler.emulation import Emulation
from ..emulator.job import span
from ..intrinsics.layout.banks import VECTOR_BYTES
from ..kernels.choose import Choice
from ..kernels.plan import Recipe
from ..kernels.problem import Problem, Shape
from ..kernels.programs import general
from ..kernels.select import make_plan
from ..kernels.sums import WIDTH
from .place import Place

Tensor = torch.Tensor
Run = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Sequence[int]], None]
"""Takes A, B, C, the shares, the bias, and the program's numbers."""


class Program(NamedTuple):
    """One build, which serves every shape."""

    problem: Problem
    recipe: Recipe
    c_is_aligned: bool

    @classmethod
    def of(cls, problem: Problem, recipe: Recipe, n: int) -> "Program":
        return cls(problem, recipe, n * problem.out.itemsize % VECTOR_BYTES == 0)

    def trace(self) -> _tilelang.PrimFunc:
        return general(make_plan(self.problem, self.recipe), self.c_is_aligned)


class Strides(NamedTuple):
    """Of an operand, in 16-byte vectors."""

    batches: int = 1
    batch: int = 1
    row: int = 1


@dataclass(frozen=True, eq=False)
class Launch:
    """A program with all its numbers. Nothing here checks the tensors."""

    run: Run
    place: Place
    numbers: tuple[int, ...]
    shares: tuple[int, torch.dtype] | None
    c_unit: int
    """C's address and its rows' stride are multiples of this many elements."""

    @classmethod
    def of(cls, choice: Choice, shape: Shape, a: Strides, b: Strides, place: Place) -> "Launch":
        problem, recipe, (m, n, _, _) = choice.plan.problem, choice.plan.recipe, shape
        program, shares = Program.of(problem, recipe, n), None
        if recipe.is_split:
            shares = choice.splits * m * (n + -n % WIDTH), getattr(torch, problem.accum.storage)
        unit = VECTOR_BYTES // problem.out.itemsize if program.c_is_aligned else 1
        return cls(built(program, place), place, (*shape, choice.splits, *a, *b), shares, unit)

    def __call__(
        self, a: Tensor, b: Tensor, c: Tensor, c_row: int, bias: Tensor | None = None, activation: int = 0
    ) -> None:
        # torch's allocator keeps each stream's memory, and each graph's, apart.
        shares = self.shares and self.place.empty((self.shares[0],), (1,), self.shares[1])
        which = 0 if bias is None else 1 if bias.dtype is c.dtype else 2
        self.run(a, b, c, shares, bias, (which, activation, *self.numbers, c_row // self.c_unit))


@cache
def built(program: Program, place: Place) -> Run:
    return _on_gpu(program, place) if place.device.type == "cuda" else _emulated(program)


def build_all(jobs: Iterable[tuple[Program, Place]]) -> None:
    """In parallel, with a progress bar on a terminal."""
    distinct, console = list(dict.fromkeys(jobs)), Console(stderr=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        done = pool.map(lambda job: built(*job), distinct)
        for _ in track(done, "Building kernels", len(distinct), console=console, disable=not console.is_terminal):
            pass


def _on_gpu(program: Program, place: Place) -> Run:
    target, index = place.target, place.device.index
    key = repr((program, target.processors))
    function = library.function("tl_matmul", key, program.trace, target)
    device = torch.empty(0, dtype=torch.uint8, device=place.device)

    def run(
        a: Tensor, b: Tensor, c: Tensor, shares: Tensor | None, bias: Tensor | None, numbers: Sequence[int]
    ) -> None:
        if not place.is_current and index != torch.cuda.current_device():
            with torch.cuda.device(index):  # The launch makes its GPU the current one, and leaves it so.
                return run(a, b, c, shares, bias, numbers)
        offsets = None if bias is None else c_void_p(bias.data_ptr())
        scratch = None if shares is None else c_void_p(shares.data_ptr())
        function(
            device,
            c_void_p(a.data_ptr()),
            c_void_p(b.data_ptr()),
            c_void_p(c.data_ptr()),
            scratch,
            offsets,
            offsets,
            *numbers,
        )
        return None

    return run


@cache
def _emulated(program: Program) -> Run:
    traced, target = program.trace(), program.problem.target
    emulation = Emulation(_tilelang.lower(traced, target), target)
    emulation.build()
    names = [parameter.name for parameter in traced.params[1:]]

    def run(
        a: Tensor, b: Tensor, c: Tensor, shares: Tensor | None, bias: Tensor | None, numbers: Sequence[int]
    ) -> None:
        absent = torch.empty(0, dtype=torch.uint8)
        a, b, bias = (absent if x is None else span(x).clone().view(x.dtype) for x in (a, b, bias))  # They may overlap.
        shares = absent if shares is None else shares.view(torch.int32).fill_(-1)
        tensors = dict(zip(names, (a, b, c, shares, bias, bias), strict=False))
        values = dict(zip(names[len(tensors) :], numbers, strict=True))
        emulation.run(tensors, values, least_work=prod(values[name] for name in Shape._fields))

    return run
