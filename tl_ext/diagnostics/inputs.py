"""Makes the arguments that a user leaves out."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch

from ..emulator.checks import MOST_ELEMENTS
from ..runtime._tilelang.ir import Parameter, PrimFunc

Inputs = Sequence[Any] | Mapping[str, Any] | None
_SIZE = 128


def completed(program: PrimFunc, parameters: Sequence[Parameter], inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, and the numbers that were assumed for them. A mapping may also give the shapes' symbols."""
    if isinstance(inputs, str | torch.Tensor) or not isinstance(inputs, Sequence | Mapping | None):
        raise TypeError(
            f"inputs must be a list of the kernel's arguments, or a dict of some, not {type(inputs).__name__}"
        )
    if isinstance(inputs, Sequence):
        return list(inputs), {}
    given = dict(inputs or {})
    symbols = [size for each in parameters for size in each.shape or () if isinstance(size, str)]
    names = list(dict.fromkeys([each.name for each in parameters] + symbols))
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"the kernel has no {unknown[0]!r}; inputs may name {', '.join(names)}")
    for each in parameters:
        if isinstance(tensor := given.get(each.name), torch.Tensor):
            given = {
                s: size for s, size in zip(each.shape or (), tensor.shape, strict=False) if isinstance(s, str)
            } | given
    scalars = {v.name: 1.0 if "float" in v.dtype else _SIZE for v in program.params if v not in program.buffer_map}
    assumed = {name: value for name, value in (dict.fromkeys(symbols, _SIZE) | scalars).items() if name not in given}
    given |= assumed
    shapes = {each: _shape(each, given) for each in parameters if each.name not in given}
    require_few_elements(sum(map(prod, shapes.values())))
    extents = [size for each in parameters if each.shape for size in _shape(each, given) if size > 1]
    generator = torch.Generator().manual_seed(0)
    given |= {each.name: _tensor(each, shape, min(extents, default=1), generator) for each, shape in shapes.items()}
    return [given[each.name] for each in parameters], assumed


def require_few_elements(count: int) -> None:
    if count > MOST_ELEMENTS:
        raise ValueError(f"check takes tensors of {MOST_ELEMENTS} elements in all, not {count}; take a smaller shape")


def _shape(parameter: Parameter, given: Mapping[str, Any]) -> tuple[int, ...]:
    if parameter.shape is None:
        raise ValueError(f"the emulator does not take {parameter.name}, whose elements are narrower than a byte")
    if any(isinstance(size, str) and not size.isidentifier() for size in parameter.shape):
        raise ValueError(f"cannot make {parameter.name}, of the shape {list(parameter.shape)}; give it in inputs")
    shape = tuple(given[size] if isinstance(size, str) else size for size in parameter.shape)
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"the extents of {parameter.name} must be whole numbers, not {list(shape)}")
    return shape


def _tensor(
    parameter: Parameter, shape: tuple[int, ...], least_extent: int, generator: torch.Generator
) -> torch.Tensor:
    """Wide integers may be indices, so they count up, and stay inside every axis."""
    assert parameter.dtype is not None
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
