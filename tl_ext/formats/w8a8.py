"""int8 and fp8, with a scale for each row. x is quantised likewise, and the epilogue applies both scales."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..intrinsics.isa import E4M3, E4M3FNUZ, FP32, INT8, Target, as_dtype
from .base import Parts, WeightFormat
from .header import Header
from .ranges import largest_of, require_finite
from .rounding import SMALLEST_MAGNITUDE, by_chunks, to_8bit

MOST_INT8_COLUMNS = 2**17 - 1
"""Their sum cannot leave an int32."""
_SIGN = 0x80


class W8A8(WeightFormat):
    bits, quantizes_x = 8, True

    @classmethod
    def from_tensors(cls, values: Tensor, scales: Tensor, dtype: torch.dtype) -> tuple[Parts, Header]:
        """The scales are fp32. `dtype` is the weight's original one."""
        n, k = values.shape
        if values.dtype == torch.int8 and k > MOST_INT8_COLUMNS:
            raise ValueError(f"{cls.scheme} sums in int32, which takes a K of up to {MOST_INT8_COLUMNS}, not {k}")
        return Parts(values, scales), Header(cls(cls.groups[0]), n, k, str(as_dtype(dtype)))

    @classmethod
    def quantize(cls, weight: Tensor, target: Target, group_size: int | None, symmetric: bool) -> tuple[Parts, Header]:
        dtype, (n, k), (block,) = getattr(torch, cls.operand_on(target, FP32).storage), weight.shape, cls.groups
        if n * k and not weight.is_meta and 0 < float(largest_of(weight)) < SMALLEST_MAGNITUDE:
            raise ValueError(f"the weight underflows {cls.scheme}: all of it is under 2^-100; rescale it")
        if not symmetric or group_size not in ((block,) if block else (128, None, -1)):
            unit = f"block of {block} by {block}" if block else "row"
            raise ValueError(
                f"{cls.scheme} is symmetric, with a scale for each {unit}; leave out group_size and symmetric"
            )
        values, scales = by_chunks(partial(to_8bit, block=(block or 1, block or max(1, k)), dtype=dtype), weight)
        return cls.from_tensors(values, scales if block else scales[:, 0] if k else scales.new_ones(n), weight.dtype)

    def encode(self, parts: Parts, header: Header) -> Tensor:
        values, scales = _converted(parts.values, parts.scales, getattr(torch, header.stored), self.group)
        require_finite(scales, "a scale", "float32")
        return super().encode(Parts(values, scales), header)


class Int8(W8A8):
    scheme, dtypes = "w8a8_int8", (INT8,)


class Fp8(W8A8):
    scheme, dtypes = "w8a8_fp8", (E4M3, E4M3FNUZ)


def _converted(values: Tensor, scales: Tensor, dtype: torch.dtype, block: int) -> tuple[Tensor, Tensor]:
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
    rows, cols = block or 1, block or k
    blocks = functional.pad(full, (0, -k % cols, 0, -n % rows)).unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    by_value = blocks.any(3).any(1)
    exact = values.half() * (2 - by_value.half()).repeat_interleave(rows, 0).repeat_interleave(cols, 1)[:n, :k]
    if not torch.equal((rounded := exact.to(dtype)).half(), exact):
        raise ValueError(
            "this e4m3fnuz weight has both ±240 and odd multiples of 2^-10 under one scale, which e4m3fn cannot hold; "
            "import it with target='gfx942', and call tl_ext.quantize on its unpack(torch.float32) for this target"
        )
    return rounded, scales.where(by_value.view(scales.shape), scales / 2)
