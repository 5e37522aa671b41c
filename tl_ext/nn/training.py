"""Stops a backward pass that asks for the gradient of a packed weight, which no optimizer could move."""

from typing import Any

import torch

from ..weights.packed import PackedWeight

Tensor = torch.Tensor


def guarded(y: Tensor, weight: PackedWeight) -> Tensor:
    """A layer's output, which depends on its weight as the plain layer's would."""
    if (plain := weight._plain) is None or not torch.is_grad_enabled():
        return y
    _ = plain.grad is None  # Only then does torch 2.11 compile again when it is frozen or thawed.
    return y + _Zero.apply(plain) if plain.requires_grad else y  # type: ignore[no-untyped-call]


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
