"""The few programs that serve one weight at every M."""

import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch

from ..intrinsics.device import EMULATED, card
from ..intrinsics.isa.dtypes import as_dtype
from ..intrinsics.layout.banks import VECTOR_BYTES
from ..intrinsics.layout.bits import ceil_div
from ..kernels import tuning
from ..kernels.choose import Choice, fastest, menu, splits_for
from ..kernels.plan import Plan
from ..kernels.planner import make_plan
from ..kernels.problem import Shape
from ..kernels.select import general_plans
from ..schemes import Format
from ..weights.header import Header, parse
from ..weights.packed import PackedWeight
from .build import build_all
from .launch import Launch, Program, Strides
from .place import Place, place_of
from .scaling import operand_of, preparation_of, require_dtypes, require_fit
from .tensors import output_dtype, problem_for


class Layer:
    def __init__(
        self, place: Place, dtype: str, out: torch.dtype, n: int, k: int, format: Format | None = None
    ) -> None:
        """`dtype` is the one that tensor cores multiply."""
        self.problem = problem_for(place, as_dtype(dtype), out, b_preshuffle=True, format=format)
        self.place, self._n, self._k = place, n, k
        self.key = tuning.Layer(place.name, f"{dtype} {format}" if format else dtype, str(self.problem.out), n, k)
        measured = {}
        for winner in tuning.winners_for(self.key):
            try:
                plan = make_plan(self.problem, winner.recipe)
            except ValueError as error:
                warnings.warn(f"ignoring a winner in {tuning.location()}: {error}", stacklevel=1)
            else:
                measured[winner.m] = Choice(plan, splits_for(plan.tiles(Shape(1, n, k))[2], winner.splits))
        self._plans = menu(general_plans(self.problem), n, k, measured)
        recipes = {plan.recipe for plan in self._plans}
        self._measured = {m: choice for m, choice in measured.items() if choice.plan.recipe in recipes}

    @property
    def programs(self) -> list[Program]:
        return list(map(self.program, self._plans))

    def program(self, plan: Plan[Any]) -> Program:
        return Program.of(self.problem, plan.recipe, self._n)

    def launch(self, choice: Choice, m: int, row: int) -> Launch:
        """For an x whose rows are this far apart, once padded."""
        strides = Strides(row=ceil_div(row * self.problem.dtype.itemsize, VECTOR_BYTES))
        return Launch.of(choice, Shape(m, self._n, self._k), strides, Strides(), self.place)

    def choose(self, m: int) -> Choice:
        """A winner serves its own M, and those down to half of it."""
        winner = next((choice for most, choice in self._measured.items() if most // 2 < m <= most), None)
        return winner or fastest(self._plans, Shape(m, self._n, self._k))


layer_for = cache(Layer)


def layer_of(header: Header, place: Place, x_dtype: torch.dtype, out: torch.dtype) -> Layer:
    return layer_for(place, str(operand_of(header, place, x_dtype)), out, header.n, header.depth, header.format)


def warmup(weights: object, *, x_dtype: object = None, out_dtype: object = None) -> None:
    """Builds all that `linear` can need for these weights, at any M, and repacks those that came from another target.

    `weights` is a packed weight, a module that holds some, or a list or dict of those.
    """
    found, jobs = list(_packed_in(weights)), []
    if not found and isinstance(weights, torch.nn.Module):
        raise ValueError(f"this {type(weights).__name__} holds no packed weight")
    for weight, wanted in found:
        dtype = weight.dtype if weight.dtype != torch.float32 else torch.bfloat16
        if x_dtype is not None:
            dtype = getattr(torch, as_dtype(x_dtype).storage)
        if not weight.scheme and dtype != weight.dtype:
            raise TypeError(f"a {weight.dtype} weight takes x of that dtype, not {x_dtype}")
        device, emulated = weight.device, EMULATED.get()
        if device.type != "cuda" and emulated is None and card():
            device = torch.device("cuda", torch.cuda.current_device())
        place = place_of(device, emulated)
        out = output_dtype(dtype, wanted or out_dtype, weight.dtype if weight.scheme else None)
        weight._repack(place.target)
        header = parse(weight._header)
        require_dtypes(header, dtype, out)
        require_fit(header, dtype)
        if weight.shape.numel():
            programs = *layer_of(header, place, dtype, out).programs, preparation_of(header, place, dtype)
            jobs += [(program, place) for program in programs if program]
    build_all(jobs)


def _packed_in(value: object) -> Iterable[tuple[PackedWeight, torch.dtype | None]]:
    """Each with the output that its module always asks for, if any."""
    if isinstance(value, PackedWeight):
        return [(value, None)]
    if isinstance(value, torch.nn.Module):
        held = ((module, child) for module in value.modules() for child in module.children())
        return ((w, getattr(module, "_warm_out_dtype", None)) for module, w in held if isinstance(w, PackedWeight))
    if isinstance(value, torch.Tensor | str) or not isinstance(value, Iterable):
        raise TypeError(f"warmup takes packed weights, not a {type(value).__name__}; see tl_ext.pack")
    if isinstance(value, Mapping):  # `load` gives biases beside the weights.
        value = [each for each in value.values() if not isinstance(each, torch.Tensor)]
    return (found for each in value for found in _packed_in(each))
