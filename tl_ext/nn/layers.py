"""A model's linear layers: which share a weight, which can be replaced, and replacing them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import torch

from ..weights.packed import PackedWeight
from .module import Linear, additions

Tensor = torch.Tensor
Module = torch.nn.Module
Filter = Callable[[str, Module], bool]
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
    others: dict[Hashable, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        tensors = {key: x for key, x in (module._parameters | module._buffers).items() if x is not None}
        if is_linear(module):
            weight = tensors.pop("weight", None)
            layers[module if weight is None else _address(weight)].append(name)
        for key, tensor in tensors.items():
            others[_address(tensor)].append(f"{name}.{key}".lstrip("."))
    return ((names, others.get(address, [])) for address, names in layers.items())


def _address(x: Tensor) -> Hashable:
    has_memory = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and x.data_ptr()
    return (x.device, x.data_ptr()) if has_memory else id(x)


def reason_to_leave(model: Module, names: list[str], others: list[str], filter: Filter | None) -> str | None:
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
    if (dtype := weight_of(layers[0]).dtype) not in HALVES:
        return f"it is {dtype}; cast the model to bfloat16 or float16 first"
    return None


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
        model.set_submodule(name, new[old])
