"""Cuts a packed weight into equal shards, without requantising it."""

from dataclasses import replace

import torch

from ..schemes import BLOCK
from .encoding import Parts, decoded, encoded
from .header import INT4, QuantisedHeader, parse
from .packed import PackedWeight
from .quantised import arranged_int4


def shard(weight: PackedWeight, axis: int, rank: int, ranks: int) -> PackedWeight:
    """A run of the rows for axis 0, or of the columns for axis 1, in the same layout."""
    header, extent = parse(weight._header), weight.shape[axis]
    size = extent // ranks
    run = slice(rank * size, (rank + 1) * size)
    cut = (slice(None),) * axis + (run,)
    if not isinstance(header, QuantisedHeader):
        _require_even(extent, axis, ranks, 1)
        return weight._like(weight.unpack()[cut])
    parts = decoded(weight._data, header)
    _require_even(extent, axis, ranks, _unit(parts, header, axis))
    if header.stored == INT4 and axis:
        parts, header = _int4_columns(parts, header, run)
    else:
        if header.stored != INT4 and header.group:
            scales = parts.scales[(*cut[:-1], slice(run.start // BLOCK, -(-run.stop // BLOCK)))]
        else:
            scales = parts.scales[cut[0]]
        parts = Parts(parts.values[cut], scales, None if parts.zeros is None else parts.zeros[cut], parts.columns)
        header = replace(header, k=size) if axis else replace(header, n=size)
    return PackedWeight(encoded(parts, header), header.text)


def _unit(parts: Parts, header: QuantisedHeader, axis: int) -> int:
    """What a shard is a multiple of. Act-order's groups are scattered over K, and a whole row's has no edge in it."""
    if header.stored != INT4:
        return header.group or 1
    return header.group if axis and not header.columns and not _is_one_group(parts) else 1


def _is_one_group(parts: Parts) -> bool:
    fields = (field for field in (parts.scales, parts.zeros) if field is not None)
    return not parts.scales.is_meta and all((field == field[:, :1]).all() for field in fields)


def _require_even(extent: int, axis: int, ranks: int, unit: int) -> None:
    step, name = ranks * unit, "NK"[axis]
    if ranks > 1 and extent % step:
        counts = [count for count in range(1, 2 * ranks + 1) if count == 1 or extent % (count * unit) == 0]
        sizes = [size for size in (extent - extent % step, extent + -extent % step) if size]
        raise ValueError(
            f"{name} = {extent} does not split into {ranks} equal shards{f' of whole groups of {unit}' * (unit > 1)}; "
            f"make the ranks {' or '.join(map(str, counts))}, or {name} {' or '.join(map(str, sizes))}"
        )


def _int4_columns(parts: Parts, header: QuantisedHeader, run: slice) -> tuple[Parts, QuantisedHeader]:
    places = torch.arange(header.k, device="cpu") if parts.columns is None else parts.columns.argsort().cpu()
    places = places[len(places) - header.k :][run]  # The padding sorts first.
    groups = places * 0 if _is_one_group(parts) else places // header.group
    parts, new = arranged_int4(parts.values[:, places], parts.scales, parts.zeros, groups)
    return parts, replace(new, layout=header.layout)
