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
_BLOCK = 128
BLAS = "torch.mm" if torch.version.hip else "cuBLAS"


class Entry(NamedTuple):
    """A peer's own form of the weight, and each of its settings as a function of that. The fastest counts."""

    weight: Any
    settings: Sequence[Callable[[Any], object]]


class Peer(NamedTuple):
    """`enter` takes our A (with its scales, if it is quantised), the plain [K, N] weight and the output."""

    name: str
    enter: Callable[[Any, Tensor, Tensor], Entry]
    few_rows: int = 16
    """Where a summary's first range of M ends."""


def dense_peer(dtype: DType, fast_accum: bool) -> Peer:
    def multiply(a: Tensor, one: Tensor, c: Tensor, b: Tensor) -> object:
        if dtype is INT8:
            return torch._int_mm(a, b, out=c)
        if dtype in FP8:
            return torch._scaled_mm(a, b, one, one, out_dtype=c.dtype, use_fast_accum=fast_accum, out=c)
        return torch.mm(a, b, out=c) if c.dtype == a.dtype else torch.mm(a, b, c.dtype, out=c)

    name = "torch._int_mm" if dtype is INT8 else "torch._scaled_mm" if dtype in FP8 else BLAS
    return Peer(name, lambda a, b, c: Entry(b, [partial(multiply, a, torch.ones((), device=a.device), c)]))


def _humming(x: Tensor, b: Tensor, c: Tensor) -> Entry:
    """Its own choice for this M, with and without dependent launch. Only those kernels are built."""
    (k, n), groups = b.shape, {"dtype": "uint4", "group_size": 128}
    layer = import_module("humming.layer").HummingLayer(n, k, groups, pad_n_to_multiple=128, torch_dtype=x.dtype).cuda()
    layer.load_from_unquantized(b.T.contiguous())
    layer.transform()
    ranges = import_module("humming.tune").get_heuristics_config(layer.humming_config)
    low, high, chosen = next(each for each in ranges if each[0] < len(x) and not 0 < each[1] < len(x))
    forward = import_module("humming.forward").humming_forward
    rest = {name: getattr(layer, name, None) for name in ("weight_scale_2", "locks")}

    def multiply(tuning: str, weight: tuple[Tensor, Tensor]) -> object:
        return forward(layer.humming_config, x, *weight, outputs=c, tuning_config=tuning, **rest)

    tunings = [json.dumps([[low, high, chosen | {"use_pdl": pdl}]]) for pdl in (False, True)]
    return Entry((layer.weight.data, layer.weight_scale.data), [partial(multiply, tuning) for tuning in tunings])


def _deep_gemm(x: tuple[Tensor, Tensor], b: Tensor, c: Tensor) -> Entry:
    library = import_module("deep_gemm")
    x = x[0], library.get_mn_major_tma_aligned_tensor(x[1])

    def multiply(pdl: bool, weight: tuple[Tensor, Tensor]) -> object:
        library.set_pdl(pdl)
        return library.fp8_gemm_nt(x, weight, c)

    values, scales = to_8bit(b.T, (_BLOCK, _BLOCK), x[0].dtype)
    return Entry((values, scales.contiguous()), [partial(multiply, pdl) for pdl in (False, True)])


def _int_mm(x: tuple[Tensor, Tensor], b: Tensor, c: Tensor) -> Entry:
    """It stores the sums unscaled, in int32."""
    sums = torch.empty_like(c, dtype=torch.int32)
    return Entry(to_8bit(b.T, (1, len(b)), torch.int8)[0], [lambda weight: torch._int_mm(x[0], weight.T, out=sums)])


def _scaled_mm(x: tuple[Tensor, Tensor], b: Tensor, c: Tensor) -> Entry:
    values, scales = to_8bit(b.T, (1, len(b)), x[0].dtype)
    both = x[1].reshape(-1).clone()[:, None], scales.reshape(-1).clone()[None]
    return Entry(values, [lambda weight: torch._scaled_mm(x[0], weight.T, *both, out_dtype=c.dtype, out=c)])


def quantised_peer(format: WeightFormat) -> Peer:
    if not format.quantizes_x:
        return Peer("Humming", _humming)
    if format.group:
        return Peer("DeepGEMM", _deep_gemm, few_rows=64)
    return Peer("torch._int_mm", _int_mm) if INT8 in format.dtypes else Peer("torch._scaled_mm", _scaled_mm)
