"""Replaces a model's linear layers and experts with packed ones."""

import re
import sys
import warnings
from collections import Counter, defaultdict
from functools import partial

import torch

from ..formats import GroupSize
from ..progress import progress
from ..weights.packed import pack
from ..weights.quantize import quantize
from . import fused
from .adapters.owners import adopt_adapters
from .experts import PackedExperts
from .layers import Filter, Packer, is_linear, reason_to_leave, replace_layers, require_filter, tied_layers, weight_of
from .module import PackedModule

Module = torch.nn.Module


def convert(
    model: Module,
    scheme: str | None = None,
    *,
    filter: Filter | None = None,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    target: str | None = None,
) -> Module:
    """Packs or quantises the linear layers and experts, one at a time and in place, and warns of those that it leaves.

    `filter(name, layer)` says whether to convert a layer. The other arguments are `quantize`'s.
    """
    if not isinstance(model, Module):
        raise TypeError(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    if "" in fused.fused_experts(model):
        raise TypeError("experts cannot replace themselves; convert the module that holds them")
    if is_linear(model):
        raise TypeError("a layer cannot replace itself; use tl_ext.nn.Linear.from_linear, or put it in a Sequential")
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    require_filter(filter)
    convert_with(model, packer(scheme, group_size, symmetric, target, device), scheme, filter)
    adopt_adapters(model)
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
    left = _packed_otherwise(model, scheme)
    layers = [(names, reason_to_leave(model, names, others, filter)) for names, others in tied_layers(model)]
    layers += [([name], reason) for name, reason in fused.reasons_to_leave(model, filter).items()]
    for names, reason in progress(layers, "Converting layers"):
        try:
            if not reason:
                _replace(model, names, packed)
        except ValueError as error:
            reason = str(error)
        if reason:
            left[reason] += names
    if left:
        lines = (f"\n  {_folded(names)}: {reason}" for reason, names in left.items())
        warnings.warn(f"these linear layers are left as they were:{''.join(lines)}", stacklevel=3)


def _replace(model: Module, names: list[str], packed: Packer) -> None:
    if is_linear(layer := model.get_submodule(names[0])):
        replace_layers(model, names, packed(weight_of(layer)))
    else:
        model.set_submodule(names[0], fused.converted(layer, packed))


def _packed_otherwise(model: Module, scheme: str | None) -> dict[str, list[str]]:
    """The names of the layers that are packed in another scheme, under the reason to leave them."""
    left = defaultdict(list)
    for name, module in model.named_modules():
        weights = module.children() if isinstance(module, PackedModule | PackedExperts) else ()
        for kind in {w.scheme or w.dtype for w in weights if scheme not in (None, w.scheme)}:
            left[f"it is packed already, as {kind}"].append(name)
    return left


def _folded(names: list[str]) -> str:
    """Names that differ only in their numbers stand once."""
    patterns = {name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names}
    counts = Counter(patterns.values())
    return ", ".join(
        dict.fromkeys(f"{each} ({counts[each]})" if counts[each] > 1 else name for name, each in patterns.items())
    )
