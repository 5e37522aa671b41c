"""Makes the arguments that a user leaves out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import torch

from ..emulator.checks import MOST_ELEMENTS
from ..runtime._tilelang.ir import Analyzer, Parameter, PrimFunc, substituted, tir
from ..runtime.arguments import in_elements, packed

Inputs = Sequence[Any] | Mapping[str, Any] | None
_SIZE = 128


class Completed(NamedTuple):
    arguments: list[Any]
    given: list[str]
    assumed: dict[str, Any]
    """The numbers that were not given."""
    counted: list[str]
    """The tensors of wide integers that were not given."""


def completed(program: PrimFunc, parameters: Sequence[Parameter], inputs: Inputs, held: Mapping[str, Any]) -> Completed:
    """A mapping may also give the shapes' symbols, and a tensor as a list. It overrides the `held` ones."""
    if isinstance(inputs, str | torch.Tensor) or not isinstance(inputs, Sequence | Mapping | None):
        raise TypeError(
            f"inputs must be a list of the kernel's arguments, or a dict of some, not {type(inputs).__name__}"
        )
    if isinstance(inputs, Sequence):
        return Completed(list(inputs), [each.name for each in parameters], {}, [])
    given = {**held, **(inputs or {})}
    sizes = [size for buffer in program.buffer_map.values() for size in buffer.shape]
    symbols = [variable.name for size in sizes for variable in tir.analysis.undefined_vars(size)]
    names = list(dict.fromkeys([each.name for each in parameters] + symbols))
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"the kernel has no {unknown[0]!r}; inputs may name {', '.join(names)}")
    for each in parameters:
        if each.shape and isinstance(listed := given.get(each.name), list | tuple):
            given[each.name] = _from_list(each, listed)
        if isinstance(tensor := given.get(each.name), torch.Tensor):
            extents = zip(each.shape or (), in_elements(each, tensor)[0], strict=False)
            given = {s: size for s, size in extents if isinstance(s, str)} | given
    scalars = {v.name: 1.0 if "float" in v.dtype else _SIZE for v in program.params if v not in program.buffer_map}
    assumed = {name: value for name, value in (dict.fromkeys(symbols, _SIZE) | scalars).items() if name not in given}
    given |= assumed
    if wrong := [name for name in symbols if type(given[name]) is not int or given[name] < 0]:
        raise ValueError(f"extents must be whole numbers, and {wrong[0]} is {given[wrong[0]]!r}")
    given |= {str(size): int(Analyzer().simplify(substituted(size, given))) for size in sizes if str(size) not in given}
    shapes = {each: _shape(each, given) for each in parameters if each.name not in given}
    require_few_elements(sum(map(prod, shapes.values())))
    least = min((size for each in parameters if each.shape for size in _shape(each, given) if size > 1), default=1)
    generator = torch.Generator().manual_seed(0)
    given |= {each.name: _tensor(each, shape, least, generator) for each, shape in shapes.items()}
    counted = [each.name for each in shapes if _is_counted(each)]
    return Completed([given[each.name] for each in parameters], [*held, *(inputs or ())], assumed, counted)


def require_few_elements(count: int) -> None:
    if count > MOST_ELEMENTS:
        raise ValueError(f"check takes tensors of {MOST_ELEMENTS} elements in all, not {count}; take a smaller shape")


def _from_list(parameter: Parameter, values: Sequence[Any]) -> torch.Tensor:
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        tensor = torch.tensor(values, dtype=parameter.dtype, device="cpu")
        if tensor.is_floating_point() or torch.equal(tensor.double(), tensor.new_tensor(values, dtype=torch.float64)):
            return tensor
    raise ValueError(f"{parameter.name} must be a list of {parameter.dtype} values, or of such lists of one length")


def _shape(parameter: Parameter, given: Mapping[str, Any]) -> tuple[int, ...]:
    if parameter.shape is None:
        raise ValueError(f"the emulator does not take {parameter.name}, whose elements have six bits")
    return packed(parameter, [given[str(size)] for size in parameter.shape])


def _is_counted(parameter: Parameter) -> bool:
    return parameter.dtype is not None and not parameter.dtype.is_floating_point and parameter.dtype.itemsize > 1


def _tensor(
    parameter: Parameter, shape: tuple[int, ...], least_extent: int, generator: torch.Generator
) -> torch.Tensor:
    """Wide integers may be indices, so they count up, and stay inside every axis."""
    assert parameter.dtype is not None
    if parameter.per_byte > 1:
        return torch.randint(0, 256, shape, generator=generator, dtype=torch.uint8, device="cpu")
    if parameter.dtype.is_floating_point:
        values = torch.randn(shape, generator=generator, device="cpu")
    elif parameter.dtype.itemsize == 1:
        values = torch.randint(0, 2 if parameter.dtype is torch.bool else 256, shape, generator=generator, device="cpu")
    else:
        values = torch.arange(prod(shape), device="cpu").view(shape) % least_extent
    values = values.to(parameter.dtype)
    strides = [
        own if isinstance(own, int) else usual for own, usual in zip(parameter.strides, values.stride(), strict=False)
    ]
    if not strides or tuple(strides) == values.stride():
        return values
    memory = values.new_zeros(1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
    return memory.as_strided(shape, strides) if 0 in strides else memory.as_strided(shape, strides).copy_(values)
