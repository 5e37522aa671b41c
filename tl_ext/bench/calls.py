"""`linear` and `matmul`, in the form that cases check and races time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..formats import Header, WeightFormat, format_named
from ..formats.rounding import to_8bit
from ..gemm import gemm_kernel
from ..intrinsics.device import EMULATED
from ..intrinsics.isa import BF16, FP16, FP32
from ..ops.layer import Layer, layer_of
from ..ops.linear import linear
from ..ops.matmul import matmul
from ..runtime import DeviceContext, build_all, context_of
from ..weights.header import operand_dtype
from ..weights.packed import PackedWeight, pack
from ..weights.quantize import quantize
from .case import Case, torch_dtype
from .peers import Peer, quantised_peer
from .reference import Verdict, compare


@dataclass(frozen=True)
class PackedCase(Case):
    """`dtype` is the plain weight's. A scheme that quantises x gets it quantised already, with its scales."""

    scheme: str | None = None

    def __post_init__(self) -> None:
        if self.scheme and format_named(self.scheme) and self.dtypes[0] not in (FP16, BF16):
            raise ValueError(f"a scheme quantises fp16 or bf16, not {self.dtype}")

    @property
    def format(self) -> WeightFormat:
        """That of `quantize` by default."""
        kind = format_named(self.scheme) if self.scheme else WeightFormat
        return kind.of(str(self.dtypes[0]), kind.groups[0])

    @property
    def name(self) -> str:
        return self.scheme or super().name

    @property
    def peer(self) -> Peer:
        return quantised_peer(self.format) if self.scheme else super().peer

    @property
    def bytes(self) -> float:
        x, w, out = 1 if self.format.quantizes_x else 2, self.format.bits / 8, self.dtypes[1].itemsize
        return (self.m * x + self.n * w) * self.k + self.m * self.n * out if self.scheme else super().bytes

    @property
    def layer(self) -> Layer:
        dtype, out, _ = self.dtypes
        header = Header(self.format, self.n, self.k, str(operand_dtype(dtype, "the weight")))
        return layer_of(header, _here(), torch_dtype(dtype), torch_dtype(out))

    def arguments(self, a: torch.Tensor, b: torch.Tensor) -> tuple[Any, Any, torch.Tensor]:
        x, b, c = super().arguments(a, b)
        if self.format.quantizes_x:
            values, scales = to_8bit(x, (1, self.format.group or self.k), torch_dtype(self.layer.desc.dtype))
            x = values, scales.T.contiguous().T  # Column-major, as our kernel writes them.
        return x, quantize(b, self.scheme) if self.scheme else pack(b), c

    def verdict(self, a: torch.Tensor, b: torch.Tensor, arguments: tuple[Any, ...], whole: bool = False) -> Verdict:
        x, w, c = arguments
        if not self.format.quantizes_x:
            return super().verdict(a, w.unpack().T if self.scheme else b, arguments, whole and not self.scheme)
        x = x[0].double() * x[1].repeat_interleave(self.format.group or self.k, 1)[:, : self.k]
        return compare(c, x, w.unpack(torch.float32).T, self.layer.desc.dtype, FP32, scaled=True)


def _here() -> DeviceContext:
    """The current GPU, or the enclosing emulation."""
    emulated = EMULATED.get()
    return context_of(torch.device("cpu") if emulated else torch.device("cuda", torch.cuda.current_device()), emulated)


def run_linear(x: torch.Tensor | tuple[torch.Tensor, torch.Tensor], w: PackedWeight, out: torch.Tensor) -> None:
    values, scale = x if isinstance(x, tuple) else (x, None)
    linear(values, w, x_scale=scale, out_dtype=out.dtype, out=out)


def run_matmul(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    """`b` is [N, K]."""
    matmul(a, b.T, out_dtype=out.dtype, out=out)


def build_for(cases: Iterable[Any]) -> None:
    """In parallel, what `linear` needs for these packed cases."""
    build_all((gemm_kernel(case.layer.desc, case.layer.choose(case.m)), case.layer.context) for case in cases)
