"""Between a weight's tensors and its packed bytes."""

from typing import NamedTuple

import torch
from torch.nn import functional

from ..intrinsics.isa.dtypes import as_dtype
from ..intrinsics.layout.preshuffle import Preshuffle
from ..schemes import BLOCK, MAGIC
from .header import INT4, Header, QuantisedHeader
from .ranges import ROUNDING, has_values
from .shuffle import shuffled, unshuffled

Tensor = torch.Tensor
_SIGN = 0x80
_CHUNK_ELEMENTS = 2**24


class Parts(NamedTuple):
    """A quantised weight, in no target's layout."""

    values: Tensor
    """[N, depth]. An int4 code takes a uint8."""
    scales: Tensor
    """[N], [N, groups], or one for each block."""
    zeros: Tensor | None = None
    """As the scales, in uint8. None is 8 for int4."""
    columns: Tensor | None = None
    """For each stored column, the one of K that it is, or -1."""


def to_bytes(weight: Tensor, header: Header) -> Tensor:
    """Of one that is not quantised."""
    return shuffled(weight, header.order).view(torch.uint8).flatten()


def unpacked(data: Tensor, header: Header, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or getattr(torch, header.dtype)
    if isinstance(header, QuantisedHeader):
        return _dequantised(decoded(data, header), header, dtype)
    return _values(data, header, header.dtype).contiguous().to(dtype)


def repacked(data: Tensor, old: Header, new: Header) -> Tensor:
    """In another target's layout, or another 16-bit dtype."""
    if isinstance(old, QuantisedHeader) and isinstance(new, QuantisedHeader):
        return encoded(decoded(data, old), new)
    return to_bytes(unpacked(data, old, getattr(torch, new.dtype)), new)


def require_intact(data: Tensor, header: Header) -> None:
    """A kernel takes the columns as addresses."""
    if isinstance(header, QuantisedHeader) and header.columns and has_values(data):
        columns = data[header.sections[2]].view(torch.int32).sort().values
        if not torch.equal(
            columns, torch.arange(header.k - header.columns, header.k, device=data.device).clamp(min=-1)
        ):
            raise ValueError("the packed weight's order of columns is damaged")


def encoded(parts: Parts, header: QuantisedHeader) -> Tensor:
    if header.stored == INT4:
        nibbles = shuffled(parts.values, _in_nibbles(header)).flatten()
        values, scales = nibbles[::2] | nibbles[1::2] << 4, _int4_scales(parts, header)
    else:
        values, scales = _converted(parts.values, parts.scales, getattr(torch, header.stored))
        _require_finite(scales, "a scale", "float32")
        values = to_bytes(values, header)
    data = values.new_zeros(header.nbytes)
    for section, tensor in zip(header.sections, (values, scales, parts.columns), strict=True):
        if tensor is not None:
            data[section].view(tensor.dtype).copy_(tensor.flatten())
    return data


def decoded(data: Tensor, header: QuantisedHeader) -> Parts:
    (values, scales, columns), n = (data[section] for section in header.sections), header.n
    shape = header.format.scales_shape(n, header.depth)
    scales = scales.view(getattr(torch, header.format.scale.storage)).view(shape)
    if header.stored != INT4:
        return Parts(_values(values, header, header.stored), scales)
    order = _in_nibbles(header)
    nibbles = torch.stack([values & 15, values >> 4], -1).view(order.shape(n, header.depth))
    blocks, groups, width = shape
    rows = scales.view(blocks, groups, 8, 2, width // 16).permute(0, 3, 2, 1, 4).flatten(0, 2)[:n]
    zeros = (rows[..., 1] - MAGIC[header.format.scale][1]).to(torch.uint8) if header.zeros else None
    codes = unshuffled(nibbles, n, header.depth, order)
    return Parts(codes, rows[..., 0], zeros, columns.view(torch.int32) if header.columns else None)


def steps_of(parts: Parts, header: QuantisedHeader) -> Tensor:
    """Each int4 code less its zero point, as [N, groups, group]. Kernels pad the last group with the code 0."""
    codes = functional.pad(parts.values, (0, -header.depth % header.group)).view(torch.int8)
    zeros = 8 if parts.zeros is None else parts.zeros.to(torch.int8)[..., None]
    return codes.reshape(*parts.scales.shape, header.group) - zeros


def held_columns(parts: Parts, header: QuantisedHeader) -> Tensor:
    """Whether each of [groups, group] is a column of K, and not padding."""
    places = torch.arange(header.depth + -header.depth % header.group, device=parts.values.device)
    return (places < header.k if parts.columns is None else parts.columns >= 0).view(-1, header.group)


def _values(data: Tensor, header: Header, dtype: str) -> Tensor:
    blocks = data.view(getattr(torch, dtype)).view(header.order.shape(header.n, header.k))
    return unshuffled(blocks, header.n, header.k, header.order)


def _in_nibbles(header: Header) -> Preshuffle:
    return Preshuffle(**vars(header.order))


def _int4_scales(parts: Parts, header: QuantisedHeader) -> Tensor:
    """Rows 8 apart lie together, since one lane holds both. A zero point is the number that a kernel subtracts."""
    fields = [_cast_scales(parts, header)]
    # Any code may be decoded, as padding is. An infinity there would turn the zero beside it into a NaN.
    reach = 8 if parts.zeros is None else torch.maximum(parts.zeros, 15 - parts.zeros)
    _require_finite(fields[0] * reach, "a group's farthest code, once scaled,", header.dtype)
    if header.zeros:
        zeros = torch.full_like(fields[0], 8) if parts.zeros is None else parts.zeros.to(fields[0].dtype)
        fields.append(zeros + MAGIC[as_dtype(header.dtype)][1])
    rows: Tensor = functional.pad(torch.stack(fields, -1), (0, 0, 0, 0, 0, -header.n % 16))
    return rows.view(len(rows) // 16, 2, 8, *rows.shape[1:]).permute(0, 3, 2, 1, 4)


def _cast_scales(parts: Parts, header: QuantisedHeader) -> Tensor:
    """None loses more than bfloat16's rounding would, but for a group of zeros, where any scale will do."""
    exact, scales = parts.scales, parts.scales.to(getattr(torch, header.dtype))
    if exact.dtype == scales.dtype or not has_values(exact):
        return scales
    is_lost = (scales.float() - exact.float()).abs() > exact.float().abs() * ROUNDING
    if (is_lost | (scales * 15).isinf()).any():
        is_used = (steps_of(parts, header) * held_columns(parts, header)).any(-1)
        if (is_lost & is_used & scales.isfinite()).any():
            raise ValueError(f"the weight's scales are too small: one underflows {header.dtype}; keep it in bfloat16")
        return scales.where(is_used, 0)
    return scales


def _require_finite(numbers: Tensor, what: str, dtype: str) -> None:
    if not numbers.is_meta and not numbers.isfinite().all():
        raise ValueError(f"the weight's scales are too large: {what} overflows {dtype}")


def _converted(values: Tensor, scales: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The same bits mean half as much in e4m3fnuz as in e4m3fn, whose -0 is its NaN, and whose NaN is its largest."""
    if values.dtype == dtype:
        return values, scales
    bits = values.view(torch.uint8)
    if dtype == torch.float8_e4m3fnuz:
        return bits.masked_fill(bits == _SIGN, 0).view(dtype), scales * 2
    if bits.is_meta or not (bits | _SIGN == 0xFF).any():
        return bits.view(dtype), scales / 2
    # The rows or blocks that reach 240 keep their scales, and are converted by value.
    (n, k), full = values.shape, (bits | _SIGN == 0xFF)
    rows, cols = (1, k) if scales.dim() == 1 else (BLOCK, BLOCK)
    blocks = functional.pad(full, (0, -k % cols, 0, -n % rows)).unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    by_value = blocks.any(3).any(1)
    exact = values.half() * (2 - by_value.half()).repeat_interleave(rows, 0).repeat_interleave(cols, 1)[:n, :k]
    if not torch.equal((rounded := exact.to(dtype)).half(), exact):
        raise ValueError(
            "this e4m3fnuz weight has both ±240 and odd multiples of 2^-10 under one scale, which e4m3fn cannot hold; "
            "import it with target='gfx942', and call tl_ext.quantize on its unpack(torch.float32) for this target"
        )
    return rounded, scales.where(by_value.view(scales.shape), scales / 2)


def _dequantised(parts: Parts, header: QuantisedHeader, dtype: torch.dtype) -> Tensor:
    """Some rows at a time, so that it needs little more memory than its result."""
    values, scales, zeros, columns = parts
    weight, device = values.new_empty((header.n, header.k), dtype=dtype), values.device
    groups = torch.arange(header.depth, device=device) // header.group if header.group else None
    if columns is not None and groups is not None:
        places = columns.argsort()[header.depth - header.k :]  # The padding sorts first.
        values, groups = values[:, places], groups[places]
    step = max(1, _CHUNK_ELEMENTS // max(1, header.k))
    for top in range(0, header.n, step):
        rows = torch.arange(top, min(top + step, header.n), device=device)
        part = values[top : top + step].float()
        if header.stored == INT4:
            part -= 8 if zeros is None else zeros[rows][:, groups]
        weight[top : top + step] = part * scales[rows // BLOCK if header.scheme.endswith("block") else rows][:, groups]
    return weight
