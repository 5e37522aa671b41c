"""Finds the groups of integers that a kernel would not multiply as they unpack. Of most it reads only scales."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from .base import Parts
from .header import Header
from .ranges import ROUNDING, has_values

LARGE_SCALE = 2**18
"""A weight with a scale this large stores its zero points even if it is symmetric, and so avoids `_FusedStep`."""
SMALL_SCALE = 2.0**-103
"""So does one with a smaller scale than this, in a group that is not all zeros."""
Fault = Literal["overflows", "underflows", "tiny", "padding"]
_FLOAT16 = torch.finfo(torch.float16)
_CHUNK_ELEMENTS = 2**22


def examined(data: Tensor, header: Header) -> tuple[Tensor, Header]:
    faults = faults_of(data, header)
    excess = min(faults & {"overflows", "underflows"}, default="")
    if "tiny" in faults or ("padding" in faults and not excess):
        parts, header = _rebased(header.format.decode(data, header), header), header.with_zeros()
        data = header.format.encode(header.format.converted(parts, header), header)
    return data, replace(header, excess=excess)


def faults_of(data: Tensor, header: Header) -> set[Fault]:
    """Values that leave float16, scales too tiny for the fused decoding, and padding that float16 makes infinite."""
    faults: set[Fault] = set()
    if header.dtype != "bfloat16" or not header.n * header.k or not has_values(data):
        return faults
    for parts in _doubtful_rows(data, header):
        sizes, steps = parts.scales.abs(), _steps(parts, header)
        doubtful = _is_doubtful(sizes, header)
        size, held = sizes[doubtful][:, None], _held_columns(parts, header).expand_as(steps)[doubtful]
        multiplied = steps[doubtful] * size
        values = multiplied.where(held, 0).float()
        largest, lost = values.abs().amax(1, keepdim=True), (values.half() - values).abs().amax(1, keepdim=True)
        found: dict[Fault, Tensor] = {
            "overflows": largest > _FLOAT16.max,
            "underflows": lost > largest * ROUNDING,
            "tiny": (size < SMALL_SCALE) & (largest > 0) & (not header.format.zeros),
            "padding": (multiplied.abs() > _FLOAT16.max) & ~held,
        }
        faults |= {fault for fault, groups in found.items() if groups.any()}
    return faults


def _is_doubtful(sizes: Tensor, header: Header) -> Tensor:
    """With any other scale, float16 holds the value of every code exactly."""
    return (sizes > 2.0 ** (16 - header.format.bits)) | (sizes < 2.0**-17) & (sizes > 0)


def _doubtful_rows(data: Tensor, header: Header) -> Iterator[Parts]:
    """Some blocks of 16 rows at a time."""
    values, scales, columns = (data[section] for section in header.sections[:3])
    values, scales = (section.view(-(-header.n // 16), -1) for section in (values, scales))
    sizes = scales.view(torch.bfloat16)[:, :: 1 + header.format.zeros].abs()
    doubtful = _is_doubtful(sizes, header).any(1).nonzero()[:, 0]
    for blocks in doubtful.split(max(1, _CHUNK_ELEMENTS // 16 // header.depth)) if len(doubtful) else ():
        some = torch.cat([values[blocks].flatten(), scales[blocks].flatten(), columns])
        yield header.format.decode(some, replace(header, n=16 * len(blocks)))


def _rebased(parts: Parts, header: Header) -> Parts:
    """With zero points, and such that the code 0, which is what padding holds, is a value of its group or else 0."""
    held = _held_columns(parts, header)
    steps = _steps(parts, header) * held
    zeros = -steps.amin(-1, keepdim=True).clamp(max=0)
    codes = (steps + zeros).flatten(1)[:, : header.depth].to(torch.uint8)
    return Parts(codes, parts.scales * steps.any(-1), zeros[..., 0].to(torch.uint8), parts.columns)


def cast_scales(parts: Parts, header: Header) -> Tensor:
    """None loses more than bfloat16's rounding would, but for a group of zeros, where any scale will do."""
    exact, scales = parts.scales, parts.scales.to(getattr(torch, header.dtype))
    if exact.dtype == scales.dtype or not has_values(exact):
        return scales
    is_lost = (scales.float() - exact.float()).abs() > exact.float().abs() * ROUNDING
    if (is_lost | (scales * (2**header.format.bits - 1)).isinf()).any():
        is_used = (_steps(parts, header) * _held_columns(parts, header)).any(-1)
        if (is_lost & is_used & scales.isfinite()).any():
            raise ValueError(f"the weight's scales are too small: one underflows {header.dtype}; keep it in bfloat16")
        return scales.where(is_used, 0)
    return scales


def _steps(parts: Parts, header: Header) -> Tensor:
    """Each code less its zero point, as [N, groups, group]. Kernels pad the last group with the code 0."""
    codes = functional.pad(parts.values, (0, -header.depth % header.format.group)).short()
    zeros = 2 ** (header.format.bits - 1) if parts.zeros is None else parts.zeros[..., None]
    return codes.reshape(*parts.scales.shape, header.format.group) - zeros


def _held_columns(parts: Parts, header: Header) -> Tensor:
    """Whether each of [groups, group] is a column of K, and not padding."""
    places = torch.arange(header.depth + -header.depth % header.format.group, device=parts.values.device)
    return (places < header.k if parts.columns is None else parts.columns >= 0).view(-1, header.format.group)
