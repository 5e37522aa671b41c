"""Cuts a packed weight into equal shards, without requantising it."""

from .header import parse
from .packed import PackedWeight


def shard(weight: PackedWeight, axis: int, rank: int, ranks: int) -> PackedWeight:
    """A run of the rows for axis 0, or of the columns for axis 1, in the same layout."""
    header, size = parse(weight._header), weight.shape[axis] // ranks
    parts = header.format.decode(weight._data, header)
    _require_even(weight.shape[axis], axis, ranks, header.format.slice_unit(parts, header, axis))
    parts, header = header.format.sliced(parts, header, axis, slice(rank * size, (rank + 1) * size))
    return PackedWeight(header.format.encode(parts, header), header.text)


def _require_even(extent: int, axis: int, ranks: int, unit: int) -> None:
    step, name = ranks * unit, "NK"[axis]
    if ranks > 1 and extent % step:
        counts = [count for count in range(1, 2 * ranks + 1) if count == 1 or extent % (count * unit) == 0]
        sizes = [size for size in (extent - extent % step, extent + -extent % step) if size]
        raise ValueError(
            f"{name} = {extent} does not split into {ranks} equal shards{f' of whole groups of {unit}' * (unit > 1)}; "
            f"make the ranks {' or '.join(map(str, counts))}, or {name} {' or '.join(map(str, sizes))}"
        )
