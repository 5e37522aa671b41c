"""Replaces a model's linear layers with packed ones."""

import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

import torch

from ..formats import GroupSize
from ..progress import progress
from ..weights.packed import PackedWeight, pack
from ..weights.quantize import quantize
from .layers import Filter, is_linear, reason_to_leave, replace_layers, require_filter, tied_layers, weight_of
from .module import PackedModule

Tensor = torch.Tensor
Module = torch.nn.Module
Packer = Callable[[Tensor], PackedWeight]


def convert(
    model: Module,
    scheme: str | None = None,
    *,
    filter: Filter | None = None,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    target: str | None = None,
) -> Module:
    """Packs or quantises the linear layers, one at a time and in place, and warns of those that it leaves.

    `filter(name, layer)` says whether to convert a layer. The other arguments are `quantize`'s.
    """
    if not isinstance(model, Module):
        raise TypeError(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    if is_linear(model):
        raise TypeError("a layer cannot replace itself; use tl_ext.nn.Linear.from_linear, or put it in a Sequential")
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    require_filter(filter)
    convert_with(model, packer(scheme, group_size, symmetric, target, device), scheme, filter)
    if hasattr(sys.modules.get("transformers.core_model_loading"), "PrefixChange"):  # A recent one is in use.
        from .hf.saving import prepare_for_saving

        prepare_for_saving(model)
    return model


def packer(scheme: str | None, group: GroupSize, symmetric: bool, target: str | None, device: torch.device) -> Packer:
    """It has packed a small weight, so that a bad argument is refused before a layer changes."""
    if scheme is None and (group not in ("auto", 128) or symmetric is not True):
        raise ValueError('group_size and symmetric are for a scheme, such as "w4a16"')
    quantised = partial(quantize, scheme=scheme or "", group_size=group, symmetric=symmetric, target=target)
    packed: Packer = partial(pack, target=target) if scheme is None else quantised
    packed(torch.ones(1, 128, dtype=torch.bfloat16, device=device))
    return packed


def convert_with(model: Module, packed: Packer, scheme: str | None, filter: Filter | None) -> None:
    left = _out_of_reach(model, scheme)
    ties = [(names, reason_to_leave(model, names, others, filter)) for names, others in tied_layers(model)]
    for names, reason in progress(ties, "Converting layers"):
        try:
            if not reason:
                replace_layers(model, names, packed(weight_of(model.get_submodule(names[0]))))
        except ValueError as error:
            reason = str(error)
        if reason:
            left[reason] += names
    if left:
        lines = (f"\n  {_folded(names)}: {reason}" for reason, names in left.items())
        warnings.warn(f"these linear layers are left as they were:{''.join(lines)}", stacklevel=3)


def _out_of_reach(model: Module, scheme: str | None) -> dict[str, list[str]]:
    """The names of linear layers that are not torch's, under the reason to leave them."""
    left = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, PackedModule) and scheme not in (None, module.weight.scheme):
            left[f"it is packed already, as {module.weight.scheme or module.weight.dtype}"].append(name)
        elif name.endswith("experts") and any(each.dim() == 3 for each in module.parameters(recurse=False)):
            left["the experts are fused in one tensor"].append(name)
    return left


def _folded(names: list[str]) -> str:
    """Names that differ only in their numbers stand once."""
    patterns = {name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names}
    counts = Counter(patterns.values())
    return ", ".join(
        dict.fromkeys(f"{each} ({counts[each]})" if counts[each] > 1 else name for name, each in patterns.items())
    )
