"""Stops a backward pass that asks for the gradient of a packed weight, which no optimizer could move."""

from typing import Any

import torch

from ..weights.packed import PackedWeight

Tensor = torch.Tensor


def guarded(y: Tensor, weight: PackedWeight) -> Tensor:
    """A layer's output, which depends on its weight as the plain layer's would."""
    if weight.requires_grad and torch.is_grad_enabled():
        return y + _Zero.apply(weight._plain)  # type: ignore[no-untyped-call,no-any-return]
    return y


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Tensor) -> Tensor:
        return plain.new_full((), -0.0)  # Adding it changes no bit.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _refuse(gradient)  # type: ignore[no-any-return]


@torch.library.custom_op("tl_ext::refuse_training", mutates_args=())
def _refuse(gradient: Tensor) -> Tensor:
    """An operator, since torch.compile traces the backward pass of code that only infers."""
    raise RuntimeError(
        "a backward pass reached a packed layer whose weight was never frozen, and no optimizer can move a packed "
        "weight. Freeze it with layer.weight.requires_grad_(False), or all with model.requires_grad_(False); "
        "to train it, keep it plain with the filter of tl_ext.nn.convert"
    )


_refuse.register_fake(lambda gradient: gradient.new_empty(0))
