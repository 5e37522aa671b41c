"""Starts a GEMM on torch tensors."""

from typing import Any

import torch
from torch import Tensor

from ..gemm import GemmArgs, GemmConfig, GemmDesc, Shape, gemm_kernel
from ..gemm.reduce import WIDTH
from ..intrinsics.layout import VECTOR_BYTES
from ..runtime import DeviceContext, launcher


class GemmLaunch:
    """A kernel with the `GemmArgs` that follow from a shape and its `strides`. Nothing here checks the tensors."""

    def __init__(
        self, context: DeviceContext, desc: GemmDesc, config: GemmConfig, shape: Shape, **strides: int
    ) -> None:
        self._context, self._run = context, launcher(gemm_kernel(desc, config), context)
        self._args = GemmArgs(**shape._asdict(), **config.arguments(shape), **strides)._asdict()
        size, dtype = config.splits * shape.m * (shape.n + -shape.n % WIDTH), getattr(torch, desc.accum.storage)
        self._partials = ((size,), (1,), dtype) if config.has_partials else None
        self.c_unit = VECTOR_BYTES // desc.out.itemsize if desc.c_is_aligned else 1
        """C's address and its rows' stride are multiples of this many elements."""

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        c_row: int,
        bias: Tensor | None = None,
        more: dict[str, Any] | None = None,
    ) -> None:
        address = self._context.address
        args = self._args | more if more else self._args.copy()
        args["A"], args["B"], args["C"], args["c_row"] = address(a), address(b), address(c), c_row // self.c_unit
        if self._partials:  # torch's allocator keeps each stream's memory, and each graph's, apart.
            partials = self._context.empty(*self._partials)
            args["Partials"] = address(partials)
        if bias is not None:
            args["bias"], name = (1, "Bias") if bias.dtype is c.dtype else (2, "WideBias")
            args[name] = address(bias)
        self._run(*args.values())
