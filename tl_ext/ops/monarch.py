"""`monarch`, and its operator."""

from contextlib import nullcontext
from functools import lru_cache
from math import prod
from typing import Any

import torch

from ..gemm import Shape
from ..intrinsics.device import EMULATED
from ..intrinsics.isa import as_dtype
from ..kernels.monarch import Role, Stage
from ..runtime import DeviceContext, Launcher, context_of, emulation, launcher
from . import tensors
from .matmul import matmul

Tensor = torch.Tensor


def monarch(x: Tensor, w1: Tensor, w2: Tensor | None = None) -> Tensor:
    """For an x of [..., r * r], seen as [batch, r, r], and weights of [r, r, r], in float16 or bfloat16.

    It gives `y = einsum("bij,ijk->bik", x, w1)` or, with `w2`, `einsum("bik,kil->blk", y, w2)`, in x's shape.
    """
    named = _named(x, w1, w2)
    if all(map(tensors.is_eager, named.values())):
        return _run(x, w1, w2)
    for name, tensor in named.items():
        tensors.require_tensor(tensor, name)
    result: Tensor = _operator(x, w1, w2)
    return result


def _named(x: Tensor, w1: Tensor, w2: Tensor | None) -> dict[str, Tensor]:
    return {"x": x, "w1": w1} | ({} if w2 is None else {"w2": w2})


def _check(x: Tensor, w1: Tensor, w2: Tensor | None) -> None:
    if x.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"monarch takes float16 or bfloat16, and x is {x.dtype}")
    if w1.dim() != 3 or not w1.shape[0] == w1.shape[1] == w1.shape[2]:
        raise ValueError(f"w1 must be [r, r, r], not {list(w1.shape)}")
    if w2 is not None and w2.shape != w1.shape:
        raise ValueError(f"w2 must have w1's shape, {list(w1.shape)}, not {list(w2.shape)}")
    if not x.dim() or x.shape[-1] != w1.shape[0] ** 2:
        raise ValueError(f"x must be [batch, {w1.shape[0] ** 2}] for weights of {list(w1.shape)}, not {list(x.shape)}")
    for name, tensor in _named(x, w1, w2).items():
        if tensor.dtype != x.dtype:
            raise TypeError(f"{name} must have x's dtype, {x.dtype}, not {tensor.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"x is on {x.device} and {name} on {tensor.device}; move them to one device")


def _run(x: Tensor, w1: Tensor, w2: Tensor | None) -> Tensor:
    _check(x, w1, w2)
    context, r = context_of(x.device, EMULATED.get()), len(w1)
    if not context.is_current():
        with torch.cuda.device(x.device):
            return _run(x, w1, w2)
    if not x.numel():
        return x.new_empty(x.shape)
    batch, shape = x.numel() // r**2, tuple(x.shape)
    stages = _stages(context, x.dtype, r, w2 is not None, batch)
    x, *weights = map(_readable, _named(x, w1, w2).values())  # Now, as the second stage does not wait to read w2.
    for (stage, run), w in zip(stages, weights, strict=True):
        sizes = stage.between(batch) if stage.role == "first" else shape
        y = context.empty(sizes, tuple(prod(sizes[axis + 1 :]) for axis in range(len(sizes))), x.dtype)
        run(*map(context.address, (x, w, y)), batch)
        x = y
    return x


@lru_cache(maxsize=2**12)
def _stages(context: DeviceContext, dtype: torch.dtype, r: int, two: bool, batch: int) -> list[tuple[Stage, Launcher]]:
    Shape(batch, r, r, r).require_within_limits()
    roles: tuple[Role, ...] = ("first", "second") if two else ("alone",)
    stages = [Stage.of(context.target, as_dtype(dtype), r, role, batch) for role in roles]
    if any(stage.blocks(batch) > context.target.max_blocks for stage in stages):
        raise ValueError(f"a batch of {batch} needs more than a launch's {context.target.max_blocks} blocks; split it")
    return [(stage, launcher(stage, context)) for stage in stages]


def _readable(x: Tensor) -> Tensor:
    if x.is_contiguous() and tensors.starts_well(x):
        return x
    return x.detach().resolve_neg().clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("tl_ext::monarch", mutates_args=())
def _operator(x: Tensor, w1: Tensor, w2: Tensor | None) -> Tensor:
    return _run(x, w1, w2)


@_operator.register_fake
def _(x: Tensor, w1: Tensor, w2: Tensor | None) -> Tensor:
    _check(x, w1, w2)
    return x.new_empty(x.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.emulated = EMULATED.get()
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Each stage is a batched matmul, on tensors of [group, batch, r]. It multiplies again for y."""
    (x, w1, w2), needs = ctx.saved_tensors, ctx.needs_input_grad
    shape = x.shape[:-1].numel(), *w1.shape[1:]
    x_gradient = w1_gradient = w2_gradient = None
    with emulation(ctx.emulated) if ctx.emulated else nullcontext():
        if w2 is None:
            gradient = gradient.reshape(shape).transpose(0, 1)
        else:
            gradient = gradient.reshape(shape).permute(2, 0, 1)
            if needs[2]:
                w2_gradient = matmul(_operator(x, w1, None).view(shape).permute(2, 1, 0), gradient)
            if needs[0] or needs[1]:
                gradient = matmul(gradient, w2.mT).permute(2, 1, 0)
        if needs[0]:
            x_gradient = matmul(gradient, w1.mT).transpose(0, 1).reshape(x.shape)
        if needs[1]:
            w1_gradient = matmul(x.reshape(shape).permute(1, 2, 0), gradient)
    return x_gradient, w1_gradient, w2_gradient


_operator.register_autograd(_backward, setup_context=_remember)
