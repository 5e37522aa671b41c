"""Starts a GEMM on torch tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..gemm import GemmArgs, GemmConfig, GemmDesc, Shape, gemm_kernel
from ..gemm.reduce import WIDTH
from ..intrinsics.layout import VECTOR_BYTES
from ..runtime import DeviceContext, launcher

_place = GemmArgs._fields.index
_A, _B, _C, _C_ROW, _PARTIALS = map(_place, ("A", "B", "C", "c_row", "Partials"))
_A_SCALES, _SCALES_ROW, _SCALES_GROUP = map(_place, ("AScales", "a_scales_row", "a_scales_group"))
_BIAS, _WIDE_BIAS, _WHICH_BIAS = map(_place, ("Bias", "WideBias", "bias"))


class GemmLaunch:
    """A kernel with the `GemmArgs` that follow from a shape, and the `fixed` ones. Nothing here checks the tensors.

    `in_b` gives the arguments that are parts of a quantised weight's bytes.
    """

    def __init__(
        self,
        context: DeviceContext,
        desc: GemmDesc,
        config: GemmConfig,
        shape: Shape,
        in_b: Mapping[str, slice],
        **fixed: int,
    ) -> None:
        kernel = gemm_kernel(desc, config)
        self._context, self._run = context, launcher(kernel, context)
        args = GemmArgs(**shape._asdict() | config.arguments(shape) | fixed, blocks=kernel.blocks)
        self._args = [each or 0 for each in args[: len(kernel.signature)]]
        self._in_b, self._out = [(_place(name), part) for name, part in in_b.items()], getattr(torch, desc.out.storage)
        size, dtype = config.splits * shape.m * (shape.n + -shape.n % WIDTH), getattr(torch, desc.accum.storage)
        self._partials = ((size,), (1,), dtype) if kernel.has_partials else None
        self.c_unit = VECTOR_BYTES // desc.out.itemsize if desc.c_is_aligned else 1
        """C's address and its rows' stride are multiples of this many elements."""

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        c_row: int,
        bias: Tensor | None = None,
        a_scales: Tensor | None = None,
        routing: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`routing` names a grouped kernel's further tensors."""
        address, args = self._context.address, self._args.copy()
        args[_A], args[_B], args[_C], args[_C_ROW] = address(a), address(b), address(c), c_row // self.c_unit
        if self._partials:  # torch's allocator keeps each stream's memory, and each graph's, apart.
            partials = self._context.empty(*self._partials)
            args[_PARTIALS] = address(partials)
        for place, part in self._in_b:
            args[place] = self._context.address_in(b, part)
        if a_scales is not None:
            args[_A_SCALES], (args[_SCALES_ROW], args[_SCALES_GROUP]) = address(a_scales), a_scales.stride()
        if bias is not None:
            args[_WHICH_BIAS], place = (1, _BIAS) if bias.dtype is self._out else (2, _WIDE_BIAS)
            args[place] = address(bias)
        for name, tensor in routing.items() if routing else ():
            args[_place(name)] = address(tensor)
        self._run(*args)
