"""A model's linear layers: which share a weight, which can be replaced, and replacing them."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import chain

import torch

from ..weights.packed import PackedWeight
from .adapters.owners import reason_in_adapter
from .experts import Layout, PackedExperts
from .module import Linear, additions

Tensor = torch.Tensor
Module = torch.nn.Module
Filter = Callable[[str, Module], bool]
Packer = Callable[..., PackedWeight]
"""Takes a plain weight, and `gated`."""
HALVES = torch.float16, torch.bfloat16


def require_filter(filter: object) -> None:
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of a layer's name and the layer, not {filter!r}")


def is_transposed(module: Module) -> bool:
    """transformers' Conv1D, as in GPT-2, is a linear layer whose weight is [K, N]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_transposed(module)


def weight_of(layer: Module) -> Tensor:
    """As [N, K]."""
    weight: Tensor = layer.weight  # type: ignore[assignment]
    return weight.detach().T if is_transposed(layer) else weight.detach()


def tied_layers(model: Module) -> Iterator[tuple[list[str], list[str]]]:
    """The names of the linear layers that share each weight, and of the other tensors that share its memory."""
    layers: dict[Hashable, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_linear(module):
            weight = (module._parameters | module._buffers).get("weight")
            layers[module if weight is None else address(weight)].append(name)
    owners = holders(model)
    return (
        (names, [each for each in owners.get(place, []) if each.removesuffix(".weight") not in names])
        for place, names in layers.items()
    )


def holders(model: Module) -> dict[Hashable, list[str]]:
    """The names of the parameters and buffers at each `address`."""
    names: dict[Hashable, list[str]] = defaultdict(list)
    for name, x in chain(*(named(remove_duplicate=False) for named in (model.named_parameters, model.named_buffers))):
        names[address(x)].append(name)
    return names


def address(x: Tensor) -> Hashable:
    has_memory = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and x.data_ptr()
    return (x.device, x.data_ptr()) if has_memory else id(x)


def reason_to_leave(model: Module, names: list[str], others: list[str], filter: Filter | None) -> str | None:
    layers = [model.get_submodule(name) for name in names]
    if filter and not all(filter(name, layer) for name, layer in zip(names, layers, strict=True)):
        return "the filter leaves it out" + ", or a layer that it is tied to" * (len(names) > 1)
    for name in names:
        if reason := reason_in_adapter(model, name):
            return reason
    if any(name.removesuffix(".base_layer").endswith(".dt_proj") for name in names):
        return "Mamba's layers read its weight themselves"
    if any(is_router(model, name) for name in names):
        return "it is a router's, which keeps its precision"
    for layer in layers:
        if reason := customisation(layer):
            return reason
        if type(layer.weight) is not torch.nn.Parameter:
            return f"its weight is a {type(layer.weight).__name__}, and no plain parameter"
    if others:
        return f"its weight is tied to {others[0]}, which needs it plain"
    if len({(weight.shape, weight.stride(), weight.dtype) for weight in map(weight_of, layers)}) > 1:
        return "they see one weight in different ways"
    return reason_in_dtype(weight_of(layers[0]).dtype)


def is_router(model: Module, name: str) -> bool:
    """Or part of one. It lies beside its experts."""
    parents = (name[: found.start()] for found in re.finditer(r"(^|\.)(gate|router)(?![^.])", name))
    beside = (model.get_submodule(parent)._modules.get("experts") for parent in parents)
    return any(isinstance(each, PackedExperts) or is_hooked(each) for each in beside)


def is_hooked(module: object) -> bool:
    """Whether transformers' experts hook runs it. Then its tensors, flags and gate say all that it computes."""
    forward = getattr(type(module), "forward", None)
    return getattr(forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe"


def reason_in_dtype(dtype: torch.dtype) -> str | None:
    return None if dtype in HALVES else f"it is {dtype}; cast the model to bfloat16 or float16 first"


def customisation(layer: Module) -> str | None:
    """What a layer may do beyond its product, and a replacement would not."""
    if type(layer) not in (torch.nn.Linear, Linear) and not is_transposed(layer):
        return f"it is a {type(layer).__name__}, which may compute something else, or have its weight read"
    return additions(layer)


def replace_layers(model: Module, names: list[str], weight: PackedWeight) -> None:
    """A layer that has several names stays one."""
    layers = {name: model.get_submodule(name) for name in names}
    weight._stand_for(max((old.get_parameter("weight") for old in layers.values()), key=lambda x: x.requires_grad))
    new = {old: Linear.from_packed(weight, old.bias).train(old.training) for old in layers.values()}  # type: ignore[arg-type]
    for name, old in layers.items():
        new[old]._layout = tuple(Layout(is_transposed(old)))
        model.set_submodule(name, new[old])
