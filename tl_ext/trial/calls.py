"""`linear` and `matmul`, in the form that cases check and races time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..intrinsics.device import EMULATED
from ..intrinsics.isa.dtypes import BF16, FP16, FP32, DType
from ..kernels.problem import Shape
from ..ops.build import build_all
from ..ops.layer import Layer, layer_for
from ..ops.linear import linear
from ..ops.matmul import matmul
from ..ops.place import Place, place_of
from ..schemes import BLOCK, GROUPS, Format, operand_on, require_scheme
from ..weights.header import operand_dtype
from ..weights.packed import PackedWeight, pack
from ..weights.quantised import quantize, to_8bit
from .case import Case, torch_dtype
from .peers import SCHEME_PEERS, Peer
from .reference import Verdict, compare


@dataclass(frozen=True)
class PackedCase(Case):
    def arguments(self, a: torch.Tensor, b: torch.Tensor) -> tuple[Any, Any, torch.Tensor]:
        a, b, c = super().arguments(a, b)
        return a, pack(b), c

    @property
    def layer(self) -> Layer:
        dtype, out, _ = self.dtypes
        return layer_for(_here(), str(operand_dtype(dtype, "the weight")), torch_dtype(out), self.n, self.k, None)


@dataclass(frozen=True, kw_only=True)
class QuantisedCase(PackedCase):
    """`dtype` is the plain weight's. A w8a8 scheme gets its activation quantised already, with its scales."""

    scheme: str

    def __post_init__(self) -> None:
        require_scheme(self.scheme)
        if self.dtypes[0] not in (FP16, BF16):
            raise ValueError(f"a scheme quantises fp16 or bf16, not {self.dtype}")

    @property
    def name(self) -> str:
        return self.scheme

    @property
    def peer(self) -> Peer:
        return SCHEME_PEERS[self.scheme]

    @property
    def bytes(self) -> float:
        x, w = (2, 0.5) if self._format.bits == 4 else (1, 1)
        return (self.m * x + self.n * w) * self.k + self.m * self.n * self.dtypes[1].itemsize

    @property
    def layer(self) -> Layer:
        return layer_for(_here(), str(self._operand), torch_dtype(self.dtypes[1]), self.n, self.k, self._format)

    def arguments(self, a: torch.Tensor, b: torch.Tensor) -> tuple[Any, Any, torch.Tensor]:
        a, b, c = Case.arguments(self, a, b)
        if self._format.bits == 4:
            return a, quantize(b, self.scheme), c
        x, scales = to_8bit(a, (1, self._format.group or self.k), torch_dtype(self._operand))
        return (x, scales.T.contiguous().T), quantize(b, self.scheme), c  # Column-major, as our kernel writes them.

    def verdict(self, a: torch.Tensor, b: torch.Tensor, arguments: tuple[Any, ...], whole: bool = False) -> Verdict:
        x, w, c = arguments
        if self._format.bits == 4:
            return compare(c, x, w.unpack().T, self._operand, FP32)
        x = x[0].double() * x[1].repeat_interleave(self._format.group or self.k, 1)[:, : self.k]
        return compare(c, x, w.unpack(torch.float32).T, self._operand, FP32, scaled=True)

    @property
    def _format(self) -> Format:
        """That of `quantize` by default."""
        if self.scheme == "w4a16":
            return Format(self.scheme, GROUPS[0], False, self.dtypes[0])
        return Format(self.scheme, BLOCK * self.scheme.endswith("block"))

    @property
    def _operand(self) -> DType:
        return self.dtypes[0] if self._format.bits == 4 else operand_on(_here().target, self.scheme)


def linear_case(shape: Shape, dtype: str, out: str | None, scheme: str | None) -> PackedCase:
    return QuantisedCase(*shape[:3], dtype, out, scheme=scheme) if scheme else PackedCase(*shape[:3], dtype, out)


def _here() -> Place:
    """The current GPU, or the enclosing emulation."""
    emulated = EMULATED.get()
    return place_of(torch.device("cpu") if emulated else torch.device("cuda", torch.cuda.current_device()), emulated)


def run_linear(x: torch.Tensor | tuple[torch.Tensor, torch.Tensor], w: PackedWeight, out: torch.Tensor) -> None:
    values, scale = x if isinstance(x, tuple) else (x, None)
    linear(values, w, x_scale=scale, out_dtype=out.dtype, out=out)


def run_matmul(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    """`b` is [N, K]."""
    matmul(a, b.T, out_dtype=out.dtype, out=out)


def build_for(cases: Iterable[Any]) -> None:
    """In parallel, what `linear` needs for these packed cases."""
    build_all((case.layer.program(case.layer.choose(case.m).plan), case.layer.place) for case in cases)
