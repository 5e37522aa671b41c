"""Other libraries' ways to a product. None is a dependency."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

from ..formats import WeightFormat
from ..formats.rounding import to_8bit
from ..intrinsics.isa import FP8, INT8, DType

Tensor = torch.Tensor
BLOCK = 128
_FP4_SCALES = {32: {"scale_dtype": "float8e8m0"}, 16: {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}}
BLAS = "torch.mm" if torch.version.hip else "cuBLAS"


Settings = Sequence[Callable[[Any], object]]
"""The product under each of a peer's settings, as a function of its weight. The fastest counts."""


class Entry(NamedTuple):
    """A peer's own form of a weight. `settings` takes our A (with its scales, if it is quantised) and the output."""

    weight: Any
    settings: Callable[[Any, Tensor], Settings]


class Peer(NamedTuple):
    """`enter` takes the plain [K, N] weight."""

    name: str
    enter: Callable[[Tensor], Entry]
    jit_package: str | None = None
    """Its package, if that compiles each kernel at its first use and keeps it on disk."""


def dense_peer(dtype: DType, fast_accum: bool) -> Peer:
    def multiply(a: Tensor, one: Tensor, c: Tensor, b: Tensor) -> object:
        if dtype is INT8:
            return torch._int_mm(a, b, out=c)
        if dtype in FP8:
            return torch._scaled_mm(a, b, one, one, out_dtype=c.dtype, use_fast_accum=fast_accum, out=c)
        return torch.mm(a, b, out=c) if c.dtype == a.dtype else torch.mm(a, b, c.dtype, out=c)

    name = "torch._int_mm" if dtype is INT8 else "torch._scaled_mm" if dtype in FP8 else BLAS
    return Peer(name, lambda b: Entry(b, lambda a, c: [partial(multiply, a, torch.ones((), device=a.device), c)]))


def humming_config(format: WeightFormat) -> dict[str, Any]:
    is_integer = format.code.startswith("int")
    config = {
        "dtype": f"u{format.code}" if is_integer else f"float{format.bits}{format.code}",
        "group_size": format.group,
    }
    return config | (_FP4_SCALES[format.group] if format.has_row_scales else {})


def _humming(format: WeightFormat, b: Tensor) -> Entry:
    """Its own choice for each M, with and without dependent launch. Only those kernels are built."""
    (k, n), config = b.shape, humming_config(format)
    layer = import_module("humming.layer").HummingLayer(n, k, config, pad_n_to_multiple=128, torch_dtype=b.dtype).cuda()
    layer.load_from_unquantized(b.T.contiguous())
    layer.transform()
    ranges = import_module("humming.tune").get_heuristics_config(layer.humming_config)
    forward = import_module("humming.forward").humming_forward
    rest = {name: getattr(layer, name, None) for name in ("weight_scale_2", "locks")}

    def multiply(x: Tensor, c: Tensor, tuning: str, weight: tuple[Tensor, Tensor]) -> object:
        return forward(layer.humming_config, x, *weight, outputs=c, tuning_config=tuning, **rest)

    def settings(x: Tensor, c: Tensor) -> Settings:
        low, high, chosen = next(each for each in ranges if each[0] < len(x) and not 0 < each[1] < len(x))
        return [partial(multiply, x, c, json.dumps([[low, high, chosen | {"use_pdl": pdl}]])) for pdl in (False, True)]

    return Entry((layer.weight.data, layer.weight_scale.data), settings)


def _deep_gemm(dtype: torch.dtype, b: Tensor) -> Entry:
    library = import_module("deep_gemm")

    def multiply(x: tuple[Tensor, Tensor], c: Tensor, pdl: bool, weight: tuple[Tensor, Tensor]) -> object:
        library.set_pdl(pdl)
        return library.fp8_gemm_nt(x, weight, c)

    def settings(x: tuple[Tensor, Tensor], c: Tensor) -> Settings:
        x = x[0], library.get_mn_major_tma_aligned_tensor(x[1])
        return [partial(multiply, x, c, pdl) for pdl in (False, True)]

    values, scales = to_8bit(b.T, (BLOCK, BLOCK), dtype)
    return Entry((values, scales.contiguous()), settings)


def _int_mm(b: Tensor) -> Entry:
    """It stores the sums unscaled, in int32."""

    def settings(x: tuple[Tensor, Tensor], c: Tensor) -> Settings:
        sums = torch.empty_like(c, dtype=torch.int32)
        return [lambda weight: torch._int_mm(x[0], weight.T, out=sums)]

    return Entry(to_8bit(b.T, (1, len(b)), torch.int8)[0], settings)


def _scaled_mm(dtype: torch.dtype, b: Tensor) -> Entry:
    values, scales = to_8bit(b.T, (1, len(b)), dtype)

    def settings(x: tuple[Tensor, Tensor], c: Tensor) -> Settings:
        both = x[1].reshape(-1).clone()[:, None], scales.reshape(-1).clone()[None]
        return [lambda weight: torch._scaled_mm(x[0], weight.T, *both, out_dtype=c.dtype, out=c)]

    return Entry(values, settings)


def quantised_peer(format: WeightFormat, dtype: torch.dtype) -> Peer:
    """`dtype` is what the tensor cores multiply."""
    if not format.quantizes_x:
        return Peer("Humming", partial(_humming, format), "humming")
    if format.group:
        return Peer("DeepGEMM", partial(_deep_gemm, dtype), "deep_gemm")
    if dtype == torch.int8:
        return Peer("torch._int_mm", _int_mm)
    return Peer("torch._scaled_mm", partial(_scaled_mm, dtype))
