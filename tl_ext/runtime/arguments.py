"""Refuses a call that the kernel would get wrong, before the launch."""

from collections.abc import Sequence
from math import gcd, prod

import torch
from torch import Tensor

from ..intrinsics.layout import VECTOR_BYTES
from ._tilelang.ir import Parameter
from .program import Stamp

Tensors = dict[str, Tensor]
Symbols = dict[str, int]


def check(parameters: Sequence[Parameter], arguments: Sequence[object], stamp: Stamp) -> tuple[Tensors, Symbols]:
    """Checks all but the device. Gives the tensors, and the values of their shapes' symbols, by name."""
    if len(arguments) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise TypeError(f"the kernel takes {len(parameters)} arguments ({names}), not {len(arguments)}")
    tensors: Tensors = {}
    symbols: Symbols = {}
    for parameter, argument in zip(parameters, arguments, strict=True):
        if parameter.shape is not None:
            tensors[parameter.name] = _checked(parameter, argument, symbols, stamp.hints.get(parameter.name))
    if stamp.output and not (out := tensors[stamp.output]).is_meta:
        others = {name: x for name, x in tensors.items() if name != stamp.output and x.device == out.device}
        refuse_overlap(out, stamp.output, **others)
    return tensors, symbols


def gpu_of(tensors: Tensors) -> torch.device | None:
    """The one GPU that the tensors are on."""
    for name, tensor in tensors.items():
        if not tensor.is_cuda:
            remedy = "move it with .cuda(), or call kernel.emulate"
            raise ValueError(f"{name} is on {tensor.device}, and the kernel takes GPU tensors; {remedy}")
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) > 1:
        places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise ValueError(f"the tensors must be on one GPU, not {places}")
    return next(iter(devices), None)


def require_on_cpu(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_cpu:
            raise ValueError(f"{name} is on {tensor.device}, and emulate takes CPU tensors; move it with .cpu()")


def scalars(parameters: Sequence[Parameter], arguments: Sequence[object]) -> dict[str, int | float]:
    found = {}
    for parameter, argument in zip(parameters, arguments, strict=True):
        if parameter.shape is None:
            if not isinstance(argument, int | float):
                raise TypeError(
                    f"the emulator takes {parameter.name} only as a number, not as {type(argument).__name__}"
                )
            found[parameter.name] = argument
    return found


def kind_of(result: Parameter, symbols: Symbols) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype of a tensor that the program returns."""
    unknown = [size for size in result.shape or () if isinstance(size, str) and size not in symbols]
    if unknown or result.shape is None or result.dtype is None:
        raise RuntimeError(f"the emulator cannot allocate {result.name}; make it a parameter of the kernel")
    return packed(result, [symbols[size] if isinstance(size, str) else size for size in result.shape]), result.dtype


def packed(parameter: Parameter, extents: Sequence[int]) -> tuple[int, ...]:
    """The shape of the torch tensor that holds a parameter of these extents."""
    return (*extents[:-1], *(-(-size // parameter.per_byte) for size in extents[-1:]))


def _checked(parameter: Parameter, tensor: object, symbols: Symbols, hint: str | None) -> Tensor:
    name, shape = parameter.name, parameter.shape or ()

    def fits(wanted: int | str, actual: int) -> bool:
        return (symbols.setdefault(wanted, actual) if isinstance(wanted, str) else wanted) == actual

    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    if tensor.dtype != parameter.dtype and parameter.per_byte == 1:
        raise TypeError(f"{name} must be {parameter.dtype}, not {tensor.dtype}")
    if tensor.layout != torch.strided or tensor.is_neg():
        raise ValueError(f"{name} must hold its values as they are: call .to_dense().resolve_neg() on it")
    extents, strides = in_elements(parameter, tensor)
    if len(extents) != len(shape) or not all(map(fits, shape, extents)):
        wanted = ", ".join(str(symbols.get(str(size), size)) for size in shape)
        hint = hint or f"a byte counts as {parameter.per_byte} elements" * (parameter.per_byte > 1)
        raise ValueError(f"{name} must have the shape [{wanted}], not {extents}" + (f"; {hint}" if hint else ""))
    if parameter.strides:
        axes = zip(parameter.strides, strides, extents, strict=True)
        right = tensor.numel() == 0 or all(size == 1 or fits(wanted, actual) for wanted, actual, size in axes)
    else:
        right = tensor.is_contiguous()
    if not right:
        wanted = f"have the strides {list(parameter.strides)}" if parameter.strides else "be contiguous"
        raise ValueError(f"{name} must {wanted}, and has the strides {list(tensor.stride())}; try .contiguous()")
    if tensor.data_ptr() % VECTOR_BYTES:
        raise ValueError(f"{name} must start at an address aligned to {VECTOR_BYTES} bytes; a .clone() of it does")
    return tensor


def in_elements(parameter: Parameter, tensor: Tensor) -> tuple[list[int], list[int]]:
    """Its extents and strides. As in TileLang, narrow elements may come in any dtype, and any shape of their size."""
    if parameter.per_byte == 1 or not tensor.dim():
        return list(tensor.shape), list(tensor.stride())
    factor, fixed = parameter.per_byte * tensor.itemsize, [s for s in parameter.shape or () if isinstance(s, int)]
    if tuple(fixed) == parameter.shape and prod(fixed) == tensor.numel() * factor and tensor.is_contiguous():
        return fixed, [prod(fixed[axis + 1 :]) for axis in range(len(fixed))]
    *outer, last = tensor.stride()
    return [*tensor.shape[:-1], tensor.shape[-1] * factor], [*(stride * factor for stride in outer), last]


def refuse_overlap(out: Tensor, called: str = "out", /, **inputs: Tensor | None) -> None:
    reach = 1
    axes = () if out.is_contiguous() else zip(out.stride(), out.shape, strict=True)
    for stride, size in sorted(axis for axis in axes if axis[1] > 1):
        if stride < reach and out.numel():
            raise ValueError(f"out overlaps itself, with the strides {list(out.stride())}; give a contiguous tensor")
        reach += stride * (size - 1)
    for name, tensor in inputs.items():
        if tensor is not None and _may_overlap(out, tensor):
            raise ValueError(f"{called} overlaps {name} in memory; give the output a tensor of its own")


def _may_overlap(left: Tensor, right: Tensor) -> bool:
    """Exact for separate ranges, and for separate columns of one matrix."""
    distance = right.data_ptr() - left.data_ptr()
    earlier = left if distance > 0 else right
    extent = earlier.nbytes if earlier.is_contiguous() else _reach(earlier, 0)
    if abs(distance) >= extent or not left.numel() * right.numel():
        return False
    pitch = gcd(*(stride * x.itemsize for x in (left, right) for stride in x.stride()[:-1]))
    return not pitch or not _reach(left, -1) <= distance % pitch <= pitch - _reach(right, -1)


def _reach(x: Tensor, axis: int) -> int:
    """The bytes that its axes span, from this one on."""
    axes = zip(x.stride()[axis:], x.shape[axis:], strict=True)
    return (1 + sum(stride * (size - 1) for stride, size in axes)) * x.itemsize
