"""Checks the tensors of a checkpoint. Each error names the tensor as the checkpoint does."""

from collections.abc import Sequence

import torch

from ..intrinsics.layout import ceil_div
from .dense import require_dense

Tensor = torch.Tensor
_HALVES = torch.float16, torch.bfloat16
_INDICES = torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8


def tensors(required: dict[str, Tensor], **optional: Tensor | None) -> None:
    """They are dense, hold data, and lie on one device."""
    given = required | {name: tensor for name, tensor in optional.items() if tensor is not None}
    first = next(iter(given))
    for name, tensor in given.items():
        require_dense(tensor, name)
        if tensor.is_meta or not tensor.numel():
            raise ValueError(f"{name} holds no data, being {list(tensor.shape)} on {tensor.device}; load it first")
        if tensor.device != (device := given[first].device):
            raise ValueError(f"{name} is on {tensor.device} and {first} on {device}; move them to one device")


def unshuffled(**given: Tensor) -> None:
    for name, tensor in given.items():
        if getattr(tensor, "is_shuffled", False):
            raise ValueError(f"{name}.is_shuffled is True; tl_ext.from_aiter takes a shuffled weight and plain scales")


def uncast(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    _dtype(name, tensor, dtypes, "pass it uncast, and check that this is the importer for its format")


def matrix(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    uncast(name, tensor, dtypes)
    if tensor.dim() != 2:
        raise ValueError(f"{name} must have 2 axes, not the shape {list(tensor.shape)}; import one layer at a time")


def _dtype(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], remedy: str) -> None:
    if tensor.dtype not in dtypes:
        wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must be {wanted}, not {tensor.dtype}; {remedy}")


def shape(name: str, tensor: Tensor, wanted: Sequence[int], meaning: str) -> None:
    if list(tensor.shape) != list(wanted):
        raise ValueError(
            f"{name} is {list(tensor.shape)}, but should be {list(wanted)}: {meaning}; "
            "check that the tensors come from one layer, and that this is the importer for their format"
        )


def bit_widths(
    name: str, words: Tensor, values: tuple[int, int], among: Sequence[int], *, axis: int, source: str
) -> list[int]:
    """Those at which the words hold a matrix of `values` along `axis`. The tensor `source` gave its shape."""

    def packed(bits: int) -> list[int]:
        return [ceil_div(extent * bits, 32) if index == axis else extent for index, extent in enumerate(values)]

    found, wanted = list(words.shape), " or ".join(f"{bits}-bit" for bits in among)
    if not (widths := [bits for bits in among if found == packed(bits)]):
        for bits in (8, 4, 2, 3, 6, 5, 7, 1):
            if found == packed(bits):
                raise ValueError(
                    f"{name} is {found}, which beside {source} means {bits}-bit values; only {wanted} ones are "
                    "imported here, so dequantise this layer and call tl_ext.quantize"
                )
        shape(name, words, packed(among[0]), f"by {source}, it holds {list(values)} values, at {among[0]} bits")
    return widths


def half_scales(name: str, scales: Tensor) -> None:
    _dtype(name, scales, _HALVES, "cast it to the activations' dtype, which may round it")
    matrix(name, scales, _HALVES)
    _finite(name, scales)


def fp32_scales(name: str, scales: Tensor) -> Tensor:
    """Widened, which is exact."""
    _dtype(name, scales, (torch.float32, *_HALVES, torch.float8_e8m0fnu), "convert it to float32 factors")
    _finite(name, widened := scales.detach().float())
    return widened


def one_scale(name: str, scale: Tensor) -> Tensor:
    """An fp32 scalar."""
    if scale.numel() != 1:
        shape(name, scale, (), "one number")
    return fp32_scales(name, scale).reshape(())


def divisor(name: str, scale: Tensor) -> Tensor:
    """An fp32 scalar whose reciprocal is finite too."""
    if (number := one_scale(name, scale)) < torch.finfo(torch.float32).smallest_normal:
        raise ValueError(f"{name} is {number:g}, and must be at least 2^-126; calibrate or quantise the layer again")
    return number


def _finite(name: str, scales: Tensor) -> None:
    if len(places := (~scales.isfinite()).nonzero()):
        raise ValueError(f"{name} is not finite at {places[0].tolist()}; load or quantise the layer again")


def no_nan(name: str, tensor: Tensor) -> None:
    """In 8-bit floats, where one often means that e4m3fn's bytes were taken for e4m3fnuz's."""
    if not tensor.is_floating_point() or tensor.itemsize > 1:
        return
    if (tensor.view(torch.uint8) == 0xFF if tensor.dtype == torch.float8_e8m0fnu else tensor != tensor).any():
        raise ValueError(f"{name} holds a NaN; check that its bytes are {tensor.dtype}, or quantise the layer again")


def group_count(k: int, size: int) -> int:
    return 1 if size == -1 else ceil_div(k, size)


def groups(
    name: str, scales: Tensor, count: int, k: int, size: int | None, index_name: str = "", index: Tensor | None = None
) -> Tensor:
    """Each column's group, of the `count` that the scales have. An `index` is [K]."""
    if size is not None:
        if type(size) is not int:
            raise TypeError(f"group_size must be an int or None, not {size!r}")
        if size < 1 and size != -1:
            raise ValueError(f"group_size must be positive, or -1 for a whole row, not {size}")
        if (needed := group_count(k, size)) != count:
            raise ValueError(
                f"{name} has {count} groups, but group_size={size} makes {needed} of K = {k}; "
                "pass the group_size of the checkpoint's config"
            )
    if index is None:
        size = k if count == 1 else size or _group_size(name, count, k)
        return torch.arange(k, device=scales.device) // size
    _dtype(index_name, index, _INDICES, "pass it uncast")
    if (low := int(index.min())) < 0 or int(index.max()) >= count:
        raise ValueError(
            f"{index_name} runs from {low} to {int(index.max())}, but {name} has the groups 0 to {count - 1}; "
            "check that the tensors come from one layer"
        )
    if size is not None and size > 0 and (most := int(index.long().bincount().max())) > size:
        raise ValueError(f"{index_name} puts {most} columns in one group, but group_size={size}")
    return index.long()


def _group_size(name: str, count: int, k: int) -> int:
    """The one size that makes `count` groups, among K / G and the multiples of 32. The last group may be partial."""
    multiples = range(32 * ceil_div(k, 32 * count), ceil_div(k, count - 1), 32)
    sizes = sorted({*multiples[:4], *([] if k % count else [k // count])})
    if len(sizes) == 1:
        return sizes[0]
    if sizes:
        others = " or ".join(map(str, sizes[1:4]))
        doubt = f"of K = {k} may have {sizes[0]} columns each, or {others} with a partial last one"
    else:
        doubt = f"do not divide K = {k}"
    raise ValueError(f"the {count} groups in {name} {doubt}; pass the group_size of the checkpoint's config")
