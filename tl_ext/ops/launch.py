"""Starts a general program on torch tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..compiler import _tilelang
from ..intrinsics.layout.banks import VECTOR_BYTES
from ..kernels.choose import Choice
from ..kernels.plan import Recipe
from ..kernels.planner import make_plan
from ..kernels.problem import Problem, Shape
from ..kernels.programs import general
from ..kernels.sums import WIDTH
from .build import Run, built
from .place import Place

Tensor = torch.Tensor


class Program(NamedTuple):
    """One build, which serves every shape."""

    problem: Problem
    recipe: Recipe
    c_is_aligned: bool

    @classmethod
    def of(cls, problem: Problem, recipe: Recipe, n: int) -> "Program":
        return cls(problem, recipe, n * problem.out.itemsize % VECTOR_BYTES == 0)

    @property
    def outputs(self) -> tuple[str, ...]:
        return "C", "Shares"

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
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        c_row: int,
        bias: Tensor | None = None,
        activation: int = 0,
        *scales: object,
    ) -> None:
        """`scales` are the program's last arguments."""
        # torch's allocator keeps each stream's memory, and each graph's, apart.
        address, shares = self.place.address, self.shares and self.place.empty((self.shares[0],), (1,), self.shares[1])
        which, offsets = (0, None) if bias is None else (1 if bias.dtype is c.dtype else 2, address(bias))
        tensors = address(a), address(b), address(c), None if shares is None else address(shares), offsets, offsets
        self.run(*tensors, which, activation, *self.numbers, c_row // self.c_unit, *scales)
