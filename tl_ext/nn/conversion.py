"""Replaces a model's linear layers with packed ones."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import torch

from ..progress import progress
from ..weights.packed import PackedWeight, pack
from ..weights.quantised import quantize
from .module import Linear, PackedModule

Tensor = torch.Tensor
Module = torch.nn.Module
Filter = Callable[[str, Module], bool]
Packer = Callable[[Tensor], PackedWeight]

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def convert(
    model: Module,
    scheme: str | None = None,
    *,
    filter: Filter | None = None,
    group_size: int | None = 128,
    symmetric: bool = True,
    target: str | None = None,
) -> Module:
    """Packs or quantises the linear layers, one at a time and in place, and warns of those that it leaves.

    `filter(name, layer)` says whether to convert a layer. The other arguments are `quantize`'s.
    """
    if not isinstance(model, Module):
        raise TypeError(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    if _is_linear(model):
        raise TypeError("a layer cannot replace itself; use tl_ext.nn.Linear.from_linear, or put it in a Sequential")
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    return convert_with(model, packer(scheme, group_size, symmetric, target, device), scheme, filter)


def packer(scheme: str | None, group: int | None, symmetric: bool, target: str | None, device: torch.device) -> Packer:
    """It has packed a small weight, so that a bad argument is refused before a layer changes."""
    if scheme is None and (group, symmetric) != (128, True):
        raise ValueError('group_size and symmetric are for the scheme "w4a16"')
    quantised = partial(quantize, scheme=scheme or "", group_size=group, symmetric=symmetric, target=target)
    packed: Packer = partial(pack, target=target) if scheme is None else quantised
    packed(torch.ones(1, 128, dtype=torch.bfloat16, device=device))
    return packed


def convert_with(model: Module, packed: Packer, scheme: str | None, filter: Filter | None) -> Module:
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of a layer's name and the layer, not {filter!r}")
    left = _out_of_reach(model, scheme)
    ties = [(names, _reason_to_leave(model, names, others, filter)) for names, others in tied_layers(model)]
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
    return model


def _out_of_reach(model: Module, scheme: str | None) -> dict[str, list[str]]:
    """The names of linear layers that are not torch's, under the reason to leave them."""
    left = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, PackedModule) and scheme not in (None, module.weight.scheme):
            left[f"it is packed already, as {module.weight.scheme or module.weight.dtype}"].append(name)
        elif name.endswith("experts") and any(each.dim() == 3 for each in module.parameters(recurse=False)):
            left["the experts are fused in one tensor"].append(name)
    return left


def is_transposed(module: Module) -> bool:
    """transformers' Conv1D, as in GPT-2, is a linear layer whose weight is [K, N]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_transposed(module)


def weight_of(layer: Module) -> Tensor:
    """As [N, K]."""
    weight: Tensor = layer.weight  # type: ignore[assignment]
    return weight.detach().T if is_transposed(layer) else weight.detach()


def tied_layers(model: Module) -> Iterator[tuple[list[str], list[str]]]:
    """The names of the linear layers that share each weight, and of the other tensors that share its memory."""
    layers: dict[Hashable, list[str]] = defaultdict(list)
    others: dict[Hashable, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        tensors = {key: x for key, x in (module._parameters | module._buffers).items() if x is not None}
        if _is_linear(module):
            weight = tensors.pop("weight", None)
            layers[module if weight is None else _address(weight)].append(name)
        for key, tensor in tensors.items():
            others[_address(tensor)].append(f"{name}.{key}".lstrip("."))
    return ((names, others.get(address, [])) for address, names in layers.items())


def _address(x: Tensor) -> Hashable:
    has_memory = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and x.data_ptr()
    return (x.device, x.data_ptr()) if has_memory else id(x)


def _reason_to_leave(model: Module, names: list[str], others: list[str], filter: Filter | None) -> str | None:
    layers = [model.get_submodule(name) for name in names]
    if filter and not all(filter(name, layer) for name, layer in zip(names, layers, strict=True)):
        return "the filter leaves it out" + ", or a layer that it is tied to" * (len(names) > 1)
    if any(name.endswith(".dt_proj") for name in names):
        return "Mamba's layers read its weight themselves"
    for layer in layers:
        if reason := customisation(layer):
            return reason
        if type(layer.weight) is not torch.nn.Parameter:
            return f"its weight is a {type(layer.weight).__name__}, and no plain parameter"
    if others:
        return f"its weight is tied to {others[0]}, which needs it plain"
    if len({(weight.shape, weight.stride(), weight.dtype) for weight in map(weight_of, layers)}) > 1:
        return "they see one weight in different ways"
    if (dtype := weight_of(layers[0]).dtype) not in (torch.float16, torch.bfloat16):
        return f"it is {dtype}; cast the model to bfloat16 or float16 first"
    return None


def customisation(layer: Module) -> str | None:
    """What a layer may do beyond its product, and a replacement would not."""
    if type(layer) not in (torch.nn.Linear, Linear) and not is_transposed(layer):
        return f"it is a {type(layer).__name__}, which may compute something else, or have its weight read"
    if "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has hooks, which would be lost"
    return None


def replace_layers(model: Module, names: list[str], weight: PackedWeight) -> None:
    """A layer that has several names stays one."""
    new: dict[Module, Module] = {}
    plain: list[Tensor] = [model.get_submodule(name).weight for name in names]  # type: ignore[misc]
    weight._stand_for(max(plain, key=lambda each: each.requires_grad))
    for name, old in [(name, model.get_submodule(name)) for name in names]:
        if old not in new:
            new[old] = Linear.from_packed(weight, old.bias).train(old.training)  # type: ignore[arg-type]
        model.set_submodule(name, new[old])


def _folded(names: list[str]) -> str:
    """Names that differ only in their numbers stand once."""
    patterns = {name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names}
    counts = Counter(patterns.values())
    return ", ".join(
        dict.fromkeys(f"{each} ({counts[each]})" if counts[each] > 1 else name for name, each in patterns.items())
    )
