"""Between a weight's values and its packed bytes, in any format.

Its `Parts` are those of each expert in turn, and of a gated one those of the gate and then of up.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..formats import Header, Parts
from ..formats.ranges import has_values
from ..formats.rounding import chunk_rows


def encoded(parts: Iterable[Parts], header: Header) -> Tensor:
    format = header.format
    found = (format.converted(each, header.part) for each in parts)
    matrices = map(format.interleaved, found, found) if format.gated else found
    return _gathered((format.encode(each, header.matrix) for each in matrices), header)


def decoded(data: Tensor, header: Header) -> Iterator[Parts]:
    format = header.format
    for parts in (format.decode(each, header.matrix) for each in matrices_in(data, header)):
        yield from (format.half(parts, header.outputs, which) for which in (0, 1)) if format.gated else [parts]


def matrices_in(data: Tensor, header: Header) -> Sequence[Tensor]:
    """Views of each expert's bytes."""
    size = header.matrix.nbytes
    return [data.narrow(0, expert * header.stride, size) for expert in range(header.experts)] or [data]


def _gathered(matrices: Iterable[Tensor], header: Header) -> Tensor:
    """The reverse, which holds only one of them at a time."""
    first = next(matrices := iter(matrices))
    if not header.experts:
        return first
    data = first.new_zeros(header.nbytes)
    for index, place in enumerate(matrices_in(data, header)):
        place.copy_(next(matrices) if index else first)
    return data


def to_bytes(weight: Tensor, header: Header) -> Tensor:
    """Of one that is not quantised."""
    experts, none = weight if header.experts else [weight], weight.new_empty(0, dtype=torch.float32)
    return encoded((Parts(x, none) for each in experts for x in each.tensor_split(header.format.halves)), header)


def unpacked(data: Tensor, header: Header, dtype: torch.dtype | None = None) -> Tensor:
    """Some rows at a time, so that it needs little more memory than its result."""
    part, dtype, count = header.part, dtype or getattr(torch, header.dtype), chunk_rows(header.k)
    if not part.format.scheme and part == header:
        return next(decoded(data, header)).values.contiguous().to(dtype)
    weight = data.new_empty(header.shape, dtype=dtype)
    places = weight.view((header.experts or 1) * header.format.halves, *part.shape)
    for place, parts in zip(places, decoded(data, header), strict=True):
        for rows in (slice(top, top + count) for top in range(0, part.n, count)):
            place[rows] = part.format.dequantize(parts, part, rows) if part.format.scheme else parts.values[rows]
    return weight


def repacked(data: Tensor, old: Header, new: Header) -> Tensor:
    """In another target's layout, in another 16-bit dtype, or with other columns and groups that cover its own."""
    return encoded((_widened(parts, old, new) for parts in decoded(data, old)), new)


def _widened(parts: Parts, old: Header, new: Header) -> Parts:
    """The same codes, in smaller groups or with more padding."""
    if (old.columns, old.format.group) == (new.columns, new.format.group):
        return parts
    places = torch.arange(new.depth, device=parts.values.device)
    kept, columns = places.clamp(max=old.depth - 1), None
    if new.columns:
        columns = (kept.int() if parts.columns is None else parts.columns[kept]).masked_fill(places > kept, -1)
    groups = kept[:: new.format.group] // old.format.group
    scales = {name: x[:, groups] for name, x in parts.by_row().items() if name != "values"}
    return parts._replace(values=parts.values[:, kept], columns=columns, **scales)


def stacked(matrices: Iterable[tuple[Tensor, Header]], count: int) -> tuple[Tensor, Header]:
    """So many experts of one scheme, as the first one lies. It holds only one of them at a time."""
    for index, (matrix, own) in enumerate(matrices):
        if not index:
            data = matrix.new_zeros((header := replace(own, experts=count)).nbytes)
        if data.is_meta:
            break
        if (wider := _covering(header, own)) != header:
            data = repacked(data, header, wider)
        header = replace(wider, excess=min(filter(None, (header.excess, own.excess)), default=""))
        if (one := replace(header, experts=0, excess=own.excess)) != own:
            matrix = repacked(matrix, own, one)
        data.narrow(0, index * header.stride, len(matrix)).copy_(matrix)
    return data, header


def _covering(header: Header, other: Header) -> Header:
    """With zero points and act-order's columns if either has them, and the smaller groups."""
    ours, theirs = header.format, other.format
    format = replace(ours, zeros=ours.zeros or theirs.zeros, group=min(ours.group, theirs.group))
    return replace(header, format=format, columns=max(header.columns, other.columns))


def examined(data: Tensor, header: Header) -> tuple[Tensor, Header]:
    """As the format's `examined`, for all its matrices."""
    given = matrices_in(data, header)
    found = [header.format.examined(each, header.matrix) for each in given]
    if all(new is old for (new, _), old in zip(found, given, strict=True)):
        return data, replace(header, excess=min(filter(None, (new.excess for _, new in found)), default=""))
    found = [(each, replace(new, n=header.n)) for each, new in found]
    return stacked(found, header.experts) if header.experts else found[0]


def require_intact(data: Tensor, header: Header) -> None:
    """A kernel takes the columns as addresses."""
    for each in matrices_in(data, header) if header.columns and has_values(data) else ():
        columns = each[header.sections.columns].view(torch.int32).sort().values
        expected = torch.arange(header.k - header.columns, header.k, device=data.device).clamp(min=-1)
        if not torch.equal(columns, expected):
            raise ValueError("the packed weight's order of columns is damaged")
