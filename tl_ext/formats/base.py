"""The interface of a weight format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..intrinsics.emit import Buffer, Emitter, Expr, Operand, View
from ..intrinsics.isa import TARGETS, Target, Unit, find_mma, mmas_on, require_native, weight_order
from ..intrinsics.isa.dtypes import BF16, FP8, FP16, FP32, INT8, DType, as_dtype
from ..intrinsics.layout import Preshuffle
from .header import Header
from .preshuffle import shuffled, unshuffled

Tile = tuple[int, int, int]
ScaleTile = tuple[tuple[int, ...], int]
"""Its shape, and the operand's rows for each index on its first axis."""


class Parts(NamedTuple):
    """A weight in no target's layout."""

    values: Tensor
    """[N, depth]. A 4-bit code takes a uint8."""
    scales: Tensor
    """[N], [N, groups], or one for each block. A plain weight's are empty."""
    zeros: Tensor | None = None
    """As the scales."""
    columns: Tensor | None = None
    """For each stored column, the one of K that it is, or -1."""


class MainloopStep:
    """Multiplies for one work tile, and holds the registers that its format needs. This one takes B as it is."""

    gain = 1
    """What its accumulators must be multiplied by."""
    pending = 1
    """The calls of `wgmma` that may still be running as the next tile's starts."""

    def __init__(self, emitter: Any, format: Any, start: Expr, n: Expr) -> None:
        """`start` is the tile's first row of the weight's `n`."""
        self.emitter, self.format, self.start = emitter, format, start

    def load_scales(self, tiles: Sequence[View]) -> None:
        """For a warp: brings those of a tile of K to registers, before its steps."""

    def mma(self, a: Buffer, b: Buffer, acc: Buffer, step: int) -> None:
        """For a warp: one step, from registers."""
        self.emitter.mma(a, b, acc)

    def wgmma(self, a: View, b: View, scales: Sequence[View], acc: Buffer, release: Callable[[], None]) -> None:
        """For a warpgroup: starts a whole tile, from shared memory, and can then `release` the one `pending` back."""
        self.emitter.mma(a, b, acc)
        self.emitter.wait(acc, pending=self.pending)
        release()


@dataclass(frozen=True)
class WeightFormat:
    """As it stands, that of a plain weight. A quantised one overrides what differs. Its fields select a kernel."""

    scheme: ClassVar[str] = ""
    dtypes: ClassVar[tuple[DType, ...]] = FP16, BF16, INT8, *FP8
    """In which tensor cores may multiply it."""
    quantizes_x: ClassVar[bool] = False
    """Whether x is quantised to that dtype, with scales of its own. If not, it is x's dtype."""
    decodes: ClassVar[bool] = False
    """Whether a kernel loads words of codes, and makes the instruction's first operand of them in registers."""
    bits: ClassVar[int] = 0
    """Of a quantised element."""
    groups: ClassVar[tuple[int, ...]] = (0,)
    """The values that `group` may have, with the default first."""

    group: int = 0
    """The columns that share a scale, which the mainloop applies. With 0, the epilogue applies a row's."""
    zeros: bool = False
    """Whether each scale has a zero point beside it."""
    scale: DType = FP32

    @classmethod
    def of(cls, dtype: str, group: int = 0, zeros: bool = False) -> Self:
        """For a weight that had this dtype."""
        return cls(group, zeros)

    def __str__(self) -> str:
        """Tuning files hold it."""
        return self.scheme

    @property
    def has_fp32_scales(self) -> bool:
        """Then its values may lie outside its own dtype's range."""
        return bool(self.scheme) and self.scale is FP32

    @property
    def converts(self) -> bool:
        """Whether it takes x in either 16-bit dtype, because a kernel decodes the weight or quantises x."""
        return self.decodes or self.quantizes_x

    @classmethod
    def operand_on(cls, target: Target, x: DType) -> DType:
        """The dtype that the tensor cores get, with an x of this one."""
        if not cls.quantizes_x:
            return x
        native = {row.dtype for row in mmas_on(target, "warp")}
        if native.isdisjoint(cls.dtypes):
            able = ", ".join(scheme for scheme, each in FORMATS.items() if native & set(each.dtypes))
            raise ValueError(f"{target} has no instruction for {cls.scheme}; it has {able}")
        require_native(target, x)
        return next(dtype for dtype in cls.dtypes if dtype in native)

    # The values.

    @classmethod
    def quantize(cls, weight: Tensor, target: Target, group_size: int | None, symmetric: bool) -> tuple[Parts, Header]:
        """Rounds a finite [N, K] weight. The header has no layout yet."""
        raise NotImplementedError(f"{cls.__name__} has no quantiser")

    def dequantize(self, parts: Parts, header: Header, rows: slice) -> Tensor:
        """Some rows, in fp32."""
        return parts.values[rows].float() * parts.scales[rows, None]

    def slice_unit(self, parts: Parts, header: Header, axis: int) -> int:
        """What a slice along N (0) or K (1) starts at a multiple of."""
        return self.group if axis and self.group else 1

    def sliced(self, parts: Parts, header: Header, axis: int, run: slice) -> tuple[Parts, Header]:
        """Without requantising."""
        if axis and not self.group:
            return parts._replace(values=parts.values[:, run]), replace(header, k=run.stop - run.start)
        cut = (slice(None), run) if axis else (run,)
        groups = (slice(None), slice(run.start // self.group, -(-run.stop // self.group))) if axis else cut
        values, zeros = parts.values[cut], None if parts.zeros is None else parts.zeros[groups]
        header = replace(header, k=values.shape[1]) if axis else replace(header, n=len(values))
        return Parts(values, parts.scales[groups], zeros, parts.columns), header

    # The bytes.

    def layout_on(self, target: Target, stored: str) -> tuple[str, Preshuffle]:
        """Its name and its order. Refuses a dtype that the target cannot multiply."""
        find_mma(target, "warp", as_dtype(stored))
        order = weight_order(target, stored, 1, True)
        return f"{order.rows}x{order.cols}" + " swizzled" * bool(order.swizzle), order

    @cache  # noqa: B019 (there are few formats)
    def layouts(self, stored: str) -> dict[str, Preshuffle]:
        """Those of every target."""
        able = (t for t in TARGETS.values() if self.decodes or stored in (str(row.dtype) for row in mmas_on(t, "warp")))
        return dict(self.layout_on(target, stored) for target in able)

    def scales_shape(self, n: Expr, k: Expr) -> tuple[Expr, ...]:
        """As they are stored."""
        return (n if self.scheme else 0,)

    def allows(self, header: Header) -> bool:
        """Whether it could have written a header that was read from a file."""
        has_extras = self.zeros or header.columns or header.excess
        return header.stored in map(str, self.dtypes) and self.group in self.groups and not has_extras

    def encode(self, parts: Parts, header: Header) -> Tensor:
        values = shuffled(parts.values.to(getattr(torch, header.stored)), header.order)
        return joined(header, values, parts.scales, parts.columns)

    def decode(self, data: Tensor, header: Header) -> Parts:
        values, scales, columns = split(data, header)
        blocks = values.view(getattr(torch, header.stored)).view(header.order.shape(header.n, header.depth))
        return Parts(unshuffled(blocks, header.n, header.depth, header.order), scales, None, columns)

    def examined(self, data: Tensor, header: Header) -> tuple[Tensor, Header]:
        """The same values, stored so that kernels multiply them exactly, under a header that gives their `excess`."""
        return data, header

    # The kernel.

    def emitter_options(self, target: Target, dtype: DType, unit: Unit, tile: Tile) -> dict[str, Any]:
        """Those in which its emitter differs from a plain weight's."""
        return {}

    def operands(self, emitter: Emitter) -> tuple[Operand, Operand]:
        """The tiles of A and B, as they lie in memory."""
        return emitter.operands

    def scale_tiles(self, tile: Tile) -> dict[str, ScaleTile]:
        """The scales that the mainloop needs with a tile: of "A", of "B", or of both."""
        return {}

    def step(self, target: Target, dtype: DType) -> type[MainloopStep]:
        return MainloopStep


PLAIN = WeightFormat()
FORMATS: dict[str, type[WeightFormat]] = {}


def joined(header: Header, values: Tensor, scales: Tensor, columns: Tensor | None) -> Tensor:
    """The bytes of these sections."""
    if values.nbytes == header.nbytes:
        return values.view(torch.uint8).flatten()
    data = values.new_zeros(header.nbytes, dtype=torch.uint8)
    for section, tensor in zip(header.sections, (values.view(torch.uint8), scales, columns), strict=True):
        if tensor is not None:
            data[section].view(tensor.dtype).copy_(tensor.flatten())
    return data


def split(data: Tensor, header: Header) -> tuple[Tensor, Tensor, Tensor | None]:
    """Views of the values' bytes, the scales and the columns."""
    format, (values, scales, columns) = header.format, (data[section] for section in header.sections)
    scales = scales.view(getattr(torch, format.scale.storage)).view(format.scales_shape(header.n, header.depth))
    return values, scales, columns.view(torch.int32) if header.columns else None
