"""The scales by which AWQ divides an activation's output, having multiplied the next layer's columns by them."""

import re
from typing import Any

import torch

from ..layers import is_linear, weight_of


class ScaledActivation(torch.nn.Module):
    def __init__(self, act: torch.nn.Module, width: int) -> None:
        super().__init__()
        self.act, self.scales = act, torch.nn.Parameter(torch.empty(width, device="meta"))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.act(x) / self.scales  # type: ignore[no-any-return]


def make_room_for_scales(model: Any, key: str) -> None:
    """If the key names the scales of an activation that has no state, and follows a linear layer."""
    if not (match := re.fullmatch(r"(.+)\.(act\w*|gelu\w*)\.scales", key)):
        return
    modules = dict(model.named_modules())
    parent: Any = modules.get(match[1], modules.get(f"{model.base_model_prefix}.{match[1]}"))
    if isinstance(act := getattr(parent, match[2], None), torch.nn.Module) and not act.state_dict():
        if layers := [child for child in parent.children() if is_linear(child)]:
            setattr(parent, match[2], ScaledActivation(act, len(weight_of(layers[0]))).to(model.dtype))
