"""Finds the bfloat16 int4 groups that a kernel would not multiply as they unpack. Of most it reads only scales."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch

from ..schemes import SMALL_SCALE
from .encoding import Parts, decoded, encoded, held_columns, steps_of
from .header import INT4, Header, QuantisedHeader
from .ranges import ROUNDING, has_values

Tensor = torch.Tensor
Fault = Literal["overflows", "underflows", "tiny", "padding"]
_FLOAT16 = torch.finfo(torch.float16)
_LEAST, _MOST = 2.0**-17, 2.0**12
"""With a scale between them, float16 holds the value of every code exactly."""
_CHUNK_ELEMENTS = 2**22


def examined(data: Tensor, header: Header) -> tuple[Tensor, Header]:
    """The same values, stored so that kernels decode them exactly, under a header that says if float16 holds them."""
    if not isinstance(header, QuantisedHeader):
        return data, header
    faults = faults_of(data, header)
    excess = min(faults & {"overflows", "underflows"}, default="")
    if "tiny" in faults or ("padding" in faults and not excess):
        parts, header = _rebased(decoded(data, header), header), replace(header, zeros=True)
        data = encoded(parts, header)
    return data, replace(header, excess=excess)


def may_have_faults(header: Header) -> bool:
    return isinstance(header, QuantisedHeader) and (header.stored, header.dtype) == (INT4, "bfloat16")


def faults_of(data: Tensor, header: Header) -> set[Fault]:
    """Values that leave float16, scales too tiny for the fused decoding, and padding that float16 makes infinite."""
    faults: set[Fault] = set()
    if not (
        isinstance(header, QuantisedHeader) and may_have_faults(header) and header.n * header.k and has_values(data)
    ):
        return faults
    for parts in _doubtful_rows(data, header):
        sizes, steps = parts.scales.abs(), steps_of(parts, header)
        doubtful = _is_doubtful(sizes)
        size, held = sizes[doubtful][:, None], held_columns(parts, header).expand_as(steps)[doubtful]
        multiplied = steps[doubtful] * size
        values = multiplied.where(held, 0).float()
        largest, lost = values.abs().amax(1, keepdim=True), (values.half() - values).abs().amax(1, keepdim=True)
        found: dict[Fault, Tensor] = {
            "overflows": largest > _FLOAT16.max,
            "underflows": lost > largest * ROUNDING,
            "tiny": (size < SMALL_SCALE) & (largest > 0) & (not header.zeros),
            "padding": (multiplied.abs() > _FLOAT16.max) & ~held,
        }
        faults |= {fault for fault, groups in found.items() if groups.any()}
    return faults


def _is_doubtful(sizes: Tensor) -> Tensor:
    return (sizes > _MOST) | (sizes < _LEAST) & (sizes > 0)


def _doubtful_rows(data: Tensor, header: QuantisedHeader) -> Iterator[Parts]:
    """Some blocks of 16 rows at a time."""
    values, scales, columns = (data[section] for section in header.sections)
    values, scales = (section.view(-(-header.n // 16), -1) for section in (values, scales))
    sizes = scales.view(torch.bfloat16)[:, :: 1 + header.zeros].abs()
    doubtful = _is_doubtful(sizes).any(1).nonzero()[:, 0]
    for blocks in doubtful.split(max(1, _CHUNK_ELEMENTS // 16 // header.depth)) if len(doubtful) else ():
        some = torch.cat([values[blocks].flatten(), scales[blocks].flatten(), columns])
        yield decoded(some, replace(header, n=16 * len(blocks)))


def _rebased(parts: Parts, header: QuantisedHeader) -> Parts:
    """With zero points, and such that the code 0, which is what padding holds, is a value of its group or else 0."""
    held = held_columns(parts, header)
    steps = steps_of(parts, header) * held
    zeros = -steps.amin(-1, keepdim=True).clamp(max=0)
    codes = (steps + zeros).flatten(1)[:, : header.depth].to(torch.uint8)
    return Parts(codes, parts.scales * steps.any(-1), zeros[..., 0].to(torch.uint8), parts.columns)
