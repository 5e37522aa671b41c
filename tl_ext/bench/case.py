"""One call of `tl_matmul`, with data to try it on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..gemm import Config
from ..gemm.factory import tl_matmul
from ..intrinsics.isa import BF16, FP8, FP32, INT8, INT32, TF32, DType, as_dtype
from ..weights.shuffle import shuffle_weight
from .peers import Peer, dense_peer
from .reference import Verdict, compare

_DEFAULT_OUTPUTS = {INT8: INT32, TF32: FP32} | dict.fromkeys(FP8, BF16)


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.storage)
    return found


@dataclass(frozen=True)
class Case:
    """`out` and `accum` default to what torch uses for the dtype."""

    m: int
    n: int
    k: int
    dtype: str
    out: str | None = None
    accum: str | None = None
    a_transposed: bool = False
    b_transposed: bool = True
    k_pack: int = 1
    b_preshuffle: bool = False
    b_g2l_load: bool = False
    target: str | None = None
    config: Config = field(default_factory=Config)
    staging: str | tuple[str, str] | None = None

    @property
    def dtypes(self) -> tuple[DType, DType, DType]:
        """Of the inputs, the output and the accumulator."""
        dtype = as_dtype(self.dtype)
        out = self.out or _DEFAULT_OUTPUTS.get(dtype, dtype)
        return dtype, as_dtype(out), as_dtype(self.accum or (INT32 if dtype is INT8 else FP32))

    @property
    def name(self) -> str:
        """Of what is multiplied."""
        return str(self.dtypes[0])

    @property
    def multiplied(self) -> DType:
        """What the tensor cores get."""
        return self.dtypes[0]

    @property
    def peer(self) -> Peer:
        return dense_peer(self.dtypes[0], self.config.fast_accum)

    @property
    def bytes(self) -> float:
        """If each tensor moves once."""
        dtype, out, _ = self.dtypes
        return (self.m + self.n) * self.k * dtype.itemsize + self.m * self.n * out.itemsize

    def program(self) -> Any:
        flags = self.a_transposed, self.b_transposed, self.k_pack, self.b_preshuffle, self.b_g2l_load
        dtype, out, accum = self.dtypes
        options: dict[str, Any] = {"target": self.target, "staging": self.staging, "config": self.config}
        return tl_matmul(self.m, self.n, self.k, dtype, out, accum, *flags, **options)

    def operands(
        self, device: str = "cuda", *, whole: bool = False, seed: int = 0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Random, signed [M, K] and [K, N] matrices: views of contiguous tensors, transposed as the flags say.

        `whole` draws from -2 to 2, whose sums even the shortest accumulator holds exactly.
        """
        generator, dtype = torch.Generator(device).manual_seed(seed), torch_dtype(self.dtypes[0])

        def draw(rows: int, cols: int, transposed: bool) -> torch.Tensor:
            shape = (cols, rows) if transposed else (rows, cols)
            if whole or dtype == torch.int8:
                low, high = (-2, 3) if whole else (-128, 128)
                values = torch.randint(low, high, shape, generator=generator, device=device, dtype=torch.int8)
            else:
                values = torch.randn(shape, generator=generator, device=device)
            return values.to(dtype).T if transposed else values.to(dtype)

        return draw(self.m, self.k, self.a_transposed), draw(self.k, self.n, self.b_transposed)

    def left(self, a: torch.Tensor) -> Any:
        """The kernel's A."""
        return a.T if self.a_transposed else a

    def weight(self, b: torch.Tensor) -> Any:
        """The kernel's B, which serves every M."""
        b = b.T if self.b_transposed else b
        if self.b_preshuffle:
            return shuffle_weight(b, k_pack=self.k_pack, is_transpose=self.b_transposed, target=self.target)
        return b

    def output(self, device: torch.device) -> torch.Tensor:
        """Full of NaN, or of an integer that no product here reaches."""
        out = torch_dtype(self.dtypes[1])
        poison = torch.nan if out.is_floating_point else torch.iinfo(out).min
        return torch.full((self.m, self.n), poison, dtype=out, device=device)

    def arguments(self, a: torch.Tensor, b: torch.Tensor) -> tuple[Any, Any, torch.Tensor]:
        """The kernel's A, B and C."""
        return self.left(a), self.weight(b), self.output(a.device)

    def check(self, run: Callable[..., object], device: str = "cuda", *, whole: bool = False) -> Verdict:
        """Calls `run(A, B, C)` on random data, and compares C with the float64 product."""
        a, b = self.operands(device, whole=whole)
        arguments = self.arguments(a, b)
        run(*arguments)
        return self.verdict(a, b, arguments, whole)

    def verdict(self, a: torch.Tensor, b: torch.Tensor, arguments: tuple[Any, ...], whole: bool = False) -> Verdict:
        """On the C among `arguments`."""
        left, weight, c = arguments
        return self.compare(c, a, left, self.held(b, weight), whole)

    def held(self, b: torch.Tensor, weight: Any) -> torch.Tensor:
        """The [K, N] values that the kernel's B stands for."""
        return b

    def compare(self, c: torch.Tensor, a: torch.Tensor, left: Any, held: torch.Tensor, whole: bool = False) -> Verdict:
        dtype, _, accum = self.dtypes
        return compare(c, a, held, dtype, accum, fast_accum=self.config.fast_accum, exact=whole)
