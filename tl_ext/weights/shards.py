"""Cuts a packed weight into equal shards, without requantising it."""

from ..formats import Header, Parts
from .encoding import decoded, encoded
from .header import parse
from .joining import cat, stack_of
from .packed import PackedWeight


def shard(weight: PackedWeight, axis: int, rank: int, ranks: int) -> PackedWeight:
    """A run of the rows for axis 0, or of the columns for axis 1, in the same layout. Gate and up each give one.

    Experts are each cut so.
    """
    header = parse(weight._header)
    if header.experts:
        return stack_of(header.experts, (shard(weight[each], axis, rank, ranks) for each in range(header.experts)))
    part, cuts = header.part, []
    size = part.shape[axis] // ranks
    for parts in decoded(weight._data, header):
        require_even("NK"[axis], part.shape[axis], ranks, part.format.slice_unit(parts, part, axis))
        cuts.append(_cut(parts, part, axis, slice(rank * size, (rank + 1) * size)))
    return cat(cuts, gated=True) if header.format.gated else cuts[0]


def columns(weight: PackedWeight, run: slice) -> PackedWeight:
    """Of one matrix of integers, whose groups may be cut anywhere."""
    header = parse(weight._header)
    return _cut(next(decoded(weight._data, header)), header, 1, run)


def _cut(parts: Parts, header: Header, axis: int, run: slice) -> PackedWeight:
    parts, cut = header.format.sliced(parts, header, axis, run)
    return PackedWeight(encoded([parts], cut), cut.text)


def require_even(name: str, extent: int, ranks: int, unit: int = 1) -> None:
    step = ranks * unit
    if ranks > 1 and extent % step:
        counts = [count for count in range(1, 2 * ranks + 1) if count == 1 or extent % (count * unit) == 0]
        sizes = [size for size in (extent - extent % step, extent + -extent % step) if size]
        raise ValueError(
            f"{name} = {extent} does not split into {ranks} equal shards{f' of whole groups of {unit}' * (unit > 1)}; "
            f"make the ranks {' or '.join(map(str, counts))}, or {name} {' or '.join(map(str, sizes))}"
        )
