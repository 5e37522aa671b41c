"""int8 and fp8, with a scale for each row. x is quantised likewise, and the epilogue applies both scales."""

import torch
from torch import Tensor

from ..intrinsics.isa import E4M3, E4M3FNUZ, FP32, INT8, Target, as_dtype
from . import e4m3
from .base import Parts, WeightFormat
from .header import Header
from .ranges import require_finite
from .rounding import require_options, weight_to_8bit

MOST_INT8_COLUMNS = 2**17 - 1
"""Their sum cannot leave an int32."""


class W8A8(WeightFormat):
    bits, quantizes_x = 8, True

    @classmethod
    def from_tensors(
        cls, values: Tensor, scales: Tensor, dtype: torch.dtype, input_scale: Tensor | None = None
    ) -> tuple[Parts, Header]:
        """The scales are fp32. `dtype` is the weight's original one."""
        n, k = values.shape
        if values.dtype == torch.int8 and k > MOST_INT8_COLUMNS:
            raise ValueError(f"{cls.scheme} sums in int32, which takes a K of up to {MOST_INT8_COLUMNS}, not {k}")
        header = Header(cls(cls.groups[0]), n, k, str(as_dtype(dtype)), static=input_scale is not None)
        return Parts(values, scales, input_scale=input_scale), header

    @classmethod
    def quantize(cls, weight: Tensor, target: Target, group_size: int | None, symmetric: bool) -> tuple[Parts, Header]:
        dtype, (block,) = getattr(torch, cls.operand_on(target, FP32).storage), cls.groups
        unit, sizes = (f"block of {block} by {block}", ()) if block else ("row", (None, -1))
        require_options(cls.scheme, group_size, symmetric, unit, *sizes)
        return cls.from_tensors(*weight_to_8bit(weight, block, dtype, cls.scheme), weight.dtype)

    def converted(self, parts: Parts, header: Header) -> Parts:
        values, scales = e4m3.converted(parts.values, parts.scales, getattr(torch, header.stored), self.group)
        require_finite(scales, "a scale", "float32")
        return parts._replace(values=values, scales=scales)


class Int8(W8A8):
    scheme, dtypes = "w8a8_int8", (INT8,)


class Fp8(W8A8):
    scheme, dtypes = "w8a8_fp8", (E4M3, E4M3FNUZ)
