"""Builds a weight's kernels ahead of its calls."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from math import prod

import torch

from ..formats import Header
from ..gemm import Grouping, activation_named, gemm_kernel
from ..gemm.heuristics import MANY_ROWS, candidates
from ..gemm.kernels.base import GemmKernel
from ..intrinsics.device import EMULATED, gpu_arch
from ..intrinsics.isa import as_dtype
from ..kernels.routing import MOST_ROWS, OffsetsKernel, SortKernel, threads_for
from ..runtime import DeviceContext, Kernel, build_all, context_of
from ..weights.header import parse
from ..weights.packed import PackedWeight
from . import mode
from .experts import GroupedGemm, require_experts
from .layer import Layer, layer_of
from .moe import WEIGHT_DTYPES, combine_kernel
from .prologue import prologue_kernel, require_dtypes, require_fit
from .tensors import output_dtype


def warmup(weights: object, *, x_dtype: object = None, out_dtype: object = None) -> None:
    """Builds all that the calls can need for these weights, at any M in the current mode, and repacks foreign ones.

    `weights` is a packed weight, a module that holds some, or a list or dict of those.
    """
    found = list(_packed_in(weights))
    if not found and isinstance(weights, torch.nn.Module):
        raise ValueError(f"this {type(weights).__name__} holds no packed weight")
    jobs: list[tuple[Kernel, DeviceContext]] = []
    for weight, module in found:
        dtype = weight.dtype if weight.dtype != torch.float32 else torch.bfloat16
        if x_dtype is not None:
            dtype = getattr(torch, as_dtype(x_dtype).storage)
        if not weight.scheme and dtype != weight.dtype:
            raise TypeError(f"a {weight.dtype} weight takes x of that dtype, not {x_dtype}")
        device, emulated = weight.device, EMULATED.get()
        if device.type != "cuda" and emulated is None and gpu_arch():
            device = torch.device("cuda", torch.cuda.current_device())
        context, wanted = context_of(device, emulated), getattr(module, "_warm_out_dtype", None)
        out = output_dtype(dtype, wanted or out_dtype, weight.dtype if weight.scheme else None)
        weight._repack(context.target)
        name = getattr(module, "activation", None)
        kernels = kernels_for(parse(weight._header), context, dtype, out, name if isinstance(name, str) else None)
        jobs += [(kernel, context) for kernel in kernels]
    build_all(sorted(jobs, key=lambda job: is_quick(job[0])))


def kernels_for(
    w: Header, context: DeviceContext, x: torch.dtype, out: torch.dtype, activation: str | None, any_card: bool = False
) -> Iterator[Kernel]:
    """Experts with an `activation` serve `moe`, and others `grouped_linear` too.

    A shortlist follows from the card's own figures, so `any_card` of the target may choose any candidate.
    """
    require_dtypes(w, x, out)
    require_fit(w, x)
    if prod(w.shape):
        for layer, prologue in _layers(w, context, x, out, activation):
            yield from filter(None, [prologue])
            yield from (
                gemm_kernel(layer.desc, each) for each in (candidates(layer.desc) if any_card else layer.configs)
            )
        yield from _routing_kernels(w, context, x)


def is_quick(kernel: Kernel) -> bool:
    """One with several widths takes twice as long to build, so none should start last."""
    return not (isinstance(kernel, GemmKernel) and kernel.config.swaps)


def _layers(
    w: Header, context: DeviceContext, x: torch.dtype, out: torch.dtype, name: str | None
) -> Iterator[tuple[Layer, Kernel | None]]:
    """Each with its prologue."""
    if not w.experts:
        yield layer_of(w, context, x, out), prologue_kernel(w, context, x)
        return
    require_experts(w, "a weight")
    op = activation_named(name) if w.format.gated else None
    kinds: list[tuple[Grouping, torch.dtype]] = [] if name else [("contiguous", out)]
    if x.itemsize == 2:
        kinds.append(("gathered" if w.format.gated else "contiguous", x))
    for (kind, dtype), m in product(kinds, (1, MANY_ROWS * w.experts)):
        gemm = GroupedGemm(context, w, (x, dtype), op, kind, m, mode.is_invariant)
        yield gemm.layer, gemm.prologue_kernel


def _routing_kernels(w: Header, context: DeviceContext, x: torch.dtype) -> Iterator[Kernel]:
    if w.experts:
        for threads in threads_for(w.experts, 1), threads_for(w.experts, MOST_ROWS):
            yield from (OffsetsKernel(context.target, threads), SortKernel(context.target, threads))
    if w.experts and not w.format.gated and x.itemsize == 2:
        yield from (combine_kernel(context, x, weights, w.n) for weights in WEIGHT_DTYPES)


def _packed_in(value: object) -> Iterable[tuple[PackedWeight, torch.nn.Module | None]]:
    """Each with the module that holds it, if any."""
    if isinstance(value, PackedWeight):
        return [(value, None)]
    if isinstance(value, torch.nn.Module):
        held = ((child, module) for module in value.modules() for child in module.children())
        return ((w, module) for w, module in held if isinstance(w, PackedWeight))
    if isinstance(value, torch.Tensor | str) or not isinstance(value, Iterable):
        raise TypeError(f"warmup takes packed weights, not a {type(value).__name__}; see tl_ext.pack")
    if isinstance(value, Mapping):  # `load` gives biases beside the weights.
        value = [each for each in value.values() if not isinstance(each, torch.Tensor)]
    return (found for each in value for found in _packed_in(each))
