"""Between a weight's values and its packed bytes, in any format."""

import torch
from torch import Tensor

from ..formats import Header, Parts
from ..formats.ranges import has_values
from ..formats.rounding import chunk_rows


def to_bytes(weight: Tensor, header: Header) -> Tensor:
    """Of one that is not quantised."""
    return header.format.encode(Parts(weight, weight.new_empty(0, dtype=torch.float32)), header)


def unpacked(data: Tensor, header: Header, dtype: torch.dtype | None = None) -> Tensor:
    """Some rows at a time, so that it needs little more memory than its result."""
    parts, dtype = header.format.decode(data, header), dtype or getattr(torch, header.dtype)
    if not header.format.scheme:
        return parts.values.contiguous().to(dtype)
    weight, count = data.new_empty((header.n, header.k), dtype=dtype), chunk_rows(header.k)
    for rows in (slice(top, top + count) for top in range(0, header.n, count)):
        weight[rows] = header.format.dequantize(parts, header, rows)
    return weight


def repacked(data: Tensor, old: Header, new: Header) -> Tensor:
    """In another target's layout, or another 16-bit dtype."""
    return new.format.encode(old.format.decode(data, old), new)


def require_intact(data: Tensor, header: Header) -> None:
    """A kernel takes the columns as addresses."""
    if header.columns and has_values(data):
        columns = data[header.sections[2]].view(torch.int32).sort().values
        expected = torch.arange(header.k - header.columns, header.k, device=data.device).clamp(min=-1)
        if not torch.equal(columns, expected):
            raise ValueError("the packed weight's order of columns is damaged")
