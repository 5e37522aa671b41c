"""The few kernels that serve one weight at every M."""

from collections.abc import Iterable, Mapping
from functools import cache

import torch

from ..formats import Header
from ..gemm import Activation, Bias, GemmConfig, GemmDesc, Shape, built, compiled_with, gemm_kernel
from ..gemm.heuristics import candidates, exists, fastest, invariant, nearest, shortlist, tuning
from ..intrinsics.device import EMULATED, gpu_arch
from ..intrinsics.isa import as_dtype
from ..intrinsics.layout import VECTOR_BYTES, ceil_div
from ..runtime import DeviceContext, build_all, context_of
from ..runtime.kernel import Kernel
from ..weights.header import parse
from ..weights.packed import PackedWeight
from . import mode
from .launch import GemmLaunch
from .prologue import prologue_kernel, require_dtypes, require_fit
from .tensors import describe, output_dtype


class Layer:
    def __init__(self, context: DeviceContext, desc: GemmDesc, n: int, k: int, is_invariant: bool) -> None:
        self.context, self.desc, self.n, self.k = context, desc, n, k
        self.key = tuning.Key(context.name, f"{desc.dtype} {desc.format}".strip(), str(desc.out), n, k)
        self.winners = {winner.m: self._migrated(winner) for winner in tuning.winners_for(self.key)}
        configs, measured = candidates(desc), list(self.winners.values())
        if is_invariant:
            configs, measured = invariant(desc, configs), invariant(desc, measured)
        self.configs = shortlist(desc, configs, n, k, measured)
        """One for each kernel."""
        self._candidates = [config for config in configs if built(desc, config) in self.configs]
        usable = [config for config in measured if built(desc, config) in self.configs]
        self._used = {m: config for m, config in self.winners.items() if config in usable}

    def choose(self, m: int) -> GemmConfig:
        """A winner serves its own M, and those down to half of it."""
        winner = next((config for most, config in self._used.items() if most // 2 < m <= most), None)
        shape = Shape(m, self.n, self.k)
        return winner.fitted(shape) if winner else fastest(self.desc, self._candidates, shape)

    def _migrated(self, winner: tuning.Winner) -> GemmConfig:
        """Its configuration or, if that no longer exists, the nearest."""
        config = winner.config.fitted(shape := Shape(winner.m, self.n, self.k))
        return config if exists(self.desc, config, shape) else nearest(self.desc, config, shape)

    def launch(self, config: GemmConfig, m: int, row: int, w: Header, activation: int = 0) -> GemmLaunch:
        """For an x whose rows are this far apart, once padded."""
        shape, vectors = Shape(m, self.n, self.k), ceil_div(row * self.desc.dtype.itemsize, VECTOR_BYTES)
        scales = {argument: getattr(w.sections, name) for argument, name in w.format.scale_sections.items()}
        fixed = {"a_row": vectors, "outputs": w.outputs, "activation": activation}
        return GemmLaunch(self.context, self.desc, config, shape, scales, **fixed)


layer_for = cache(Layer)


def desc_of(w: Header, context: DeviceContext, x: torch.dtype, out: torch.dtype, op: Activation | None) -> GemmDesc:
    dtype = w.format.operand_on(context.target, as_dtype(x))
    epilogue = {"epilogue": (Bias(),), "activations": compiled_with(op)}
    return describe(context, dtype, out, w.outputs, b_preshuffle=True, format=w.format, **epilogue)


def layer_of(header: Header, context: DeviceContext, x: torch.dtype, out: torch.dtype) -> Layer:
    return layer_for(context, desc_of(header, context, x, out, None), header.rows, header.depth, mode.is_invariant)


def warmup(weights: object, *, x_dtype: object = None, out_dtype: object = None) -> None:
    """Builds all that `linear` can need for these weights, at any M in the current mode, and repacks foreign ones.

    `weights` is a packed weight, a module that holds some, or a list or dict of those.
    """
    found = list(_packed_in(weights))
    if not found and isinstance(weights, torch.nn.Module):
        raise ValueError(f"this {type(weights).__name__} holds no packed weight")
    slow: list[tuple[Kernel, DeviceContext]] = []
    quick: list[tuple[Kernel, DeviceContext]] = []
    for weight, wanted in found:
        dtype = weight.dtype if weight.dtype != torch.float32 else torch.bfloat16
        if x_dtype is not None:
            dtype = getattr(torch, as_dtype(x_dtype).storage)
        if not weight.scheme and dtype != weight.dtype:
            raise TypeError(f"a {weight.dtype} weight takes x of that dtype, not {x_dtype}")
        device, emulated = weight.device, EMULATED.get()
        if device.type != "cuda" and emulated is None and gpu_arch():
            device = torch.device("cuda", torch.cuda.current_device())
        context = context_of(device, emulated)
        out = output_dtype(dtype, wanted or out_dtype, weight.dtype if weight.scheme else None)
        weight._repack(context.target)
        header = parse(weight._header)
        require_dtypes(header, dtype, out)
        require_fit(header, dtype)
        if weight.shape.numel():
            layer, prologue = layer_of(header, context, dtype, out), prologue_kernel(header, context, dtype)
            for config in layer.configs:
                (slow if config.swaps else quick).append((gemm_kernel(layer.desc, config), context))
            quick += [(prologue, context)] if prologue else []
    build_all(slow + quick)  # A kernel with several widths takes twice as long, so none should start last.


def _packed_in(value: object) -> Iterable[tuple[PackedWeight, torch.dtype | None]]:
    """Each with the output that its module always asks for, if any."""
    if isinstance(value, PackedWeight):
        return [(value, None)]
    if isinstance(value, torch.nn.Module):
        held = ((module, child) for module in value.modules() for child in module.children())
        return ((w, getattr(module, "_warm_out_dtype", None)) for module, w in held if isinstance(w, PackedWeight))
    if isinstance(value, torch.Tensor | str) or not isinstance(value, Iterable):
        raise TypeError(f"warmup takes packed weights, not a {type(value).__name__}; see tl_ext.pack")
    if isinstance(value, Mapping):  # `load` gives biases beside the weights.
        value = [each for each in value.values() if not isinstance(each, torch.Tensor)]
    return (found for each in value for found in _packed_in(each))
