"""transformers' modules of fused experts: what they compute, and replacing them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..gemm import ACTIVATIONS
from ..weights.joining import stack_of
from ..weights.packed import PackedWeight
from .adapters.owners import reason_in_adapter
from .experts import PROJECTIONS, Experts, Layout
from .layers import Filter, Packer, address, holders, is_hooked, reason_in_dtype
from .module import additions

Tensor = torch.Tensor
Module = torch.nn.Module
MEMBERS = *PROJECTIONS, *(f"{projection}_bias" for projection in PROJECTIONS)
_PROBES = [sign * size for sign in (-1, 1) for size in (0.1, 0.7, 1.5, 2.7, 4.0, 6.5, 7.5, 2.0**6, 2.0**40)]
"""Values on each bend of every activation that is known, and beyond any clamp."""


def fused_experts(model: Module) -> dict[str, Module]:
    """Each module that holds several experts' weights in one tensor, whether or not it can be replaced."""
    return {
        name: module
        for name, module in model.named_modules()
        if is_hooked(module) or (name.endswith("experts") and any(x.dim() == 3 for x in module.parameters(False)))
    }


def layout_of(module: Any) -> Layout:
    return Layout(module.is_transposed, not getattr(module, "is_concatenated", True))


def activation_of(module: Any) -> str:
    """With which `Experts` computes the same. Otherwise a ValueError says why it cannot."""
    if not is_hooked(module):
        raise ValueError("the experts are fused in one tensor, which the model multiplies by itself")
    if not getattr(module, "has_gate", True):
        raise ValueError("the experts have no gate")
    if reason := additions(module, (*MEMBERS, "act_fn")):
        raise ValueError(reason)
    if any("." in key for key in module.state_dict()):
        raise ValueError("its activation has weights, which would be lost")
    weight, layout = module.gate_up_proj, layout_of(module)
    values = torch.tensor(_PROBES, dtype=torch.float32, device="cpu" if weight.is_meta else weight.device)
    gate, up = torch.cartesian_prod(values, values).view(-1, 2, 2).unbind(-1)
    columns = values.new_empty(4, len(gate))
    for place, part in zip(layout.parts("gate_up_proj", columns), (gate, up), strict=True):
        place.copy_(part.T)
    found = module._apply_gate(columns.T.contiguous())
    for name, activation in ACTIVATIONS.items():
        wanted = activation.reference(gate) * activation.reference_factor(up)[0]
        if ((found - wanted).abs() <= 1e-6 * gate.abs().clamp(max=8) * (up.abs() + 1) + 1e-5 * wanted.abs()).all():
            return name
    raise ValueError(f"the experts' gate is none of {', '.join(ACTIVATIONS)}")


def reasons_to_leave(model: Module, filter: Filter | None) -> dict[str, str | None]:
    """For each module of fused experts."""
    owners = holders(model)

    def reason(name: str, module: Module) -> str | None:
        try:
            activation_of(module)
        except ValueError as error:
            return str(error)
        if adapted := reason_in_adapter(model, name):
            return adapted
        block = vars(model.get_submodule(name.rpartition(".")[0]))
        if "forward" in block and "_hf_hook" not in block:
            return "its block's forward is replaced, as by a kernel from the hub, and may read the weights"
        for projection in PROJECTIONS:
            if type(weight := getattr(module, projection)) is not torch.nn.Parameter:
                return f"its {projection} is a {type(weight).__name__}, and no plain parameter"
            if others := [each for each in owners[address(weight)] if each != f"{name}.{projection}"]:
                return f"its {projection} is tied to {others[0]}"
        if not is_chosen(filter, name, next(matrices(module, "gate_up_proj"))):
            return "the filter leaves it out"
        return reason_in_dtype(weight.dtype)

    return {name: reason(name, module) for name, module in fused_experts(model).items()}


def is_chosen(filter: Filter | None, name: str, gate_up: Tensor) -> bool:
    """A filter is written for linear layers, so it sees the first expert's gate and up as one."""
    layer = torch.nn.Linear(1, 1, bias=False, device="meta")
    layer.weight, (layer.out_features, layer.in_features) = torch.nn.Parameter(gate_up, False), gate_up.shape
    return filter is None or bool(filter(name, layer))


def matrices(module: Module, member: str) -> Iterator[Tensor]:
    """Each expert's weight or bias, as `pack` and `moe` take it."""
    return (layout_of(module).ours(member.removesuffix("_bias"), x) for x in getattr(module, member).detach())


def packed(projection: str, plain: Iterable[Tensor], count: int, packer: Packer) -> PackedWeight:
    """An expert at a time."""
    return stack_of(count, (packer(x, gated=projection == "gate_up_proj") for x in plain))


def converted(module: Any, packer: Packer) -> Experts:
    weights = [packed(each, matrices(module, each), len(module.down_proj), packer) for each in PROJECTIONS]
    return replacement(module, weights, activation_of(module))


def replacement(module: Any, weights: Iterable[PackedWeight], activation: str) -> Experts:
    """With the module's biases."""
    gate_up, down = (w._stand_for(getattr(module, each)) for w, each in zip(weights, PROJECTIONS, strict=True))
    biases = {f"{name}_bias": _bias(module, f"{projection}_bias") for projection, name in PROJECTIONS.items()}
    experts = Experts(gate_up, down, activation=activation, **biases).train(module.training)
    experts._layout = tuple(layout_of(module))
    return experts


def _bias(module: Module, member: str) -> Tensor | None:
    if (bias := getattr(module, member, None)) is None:
        return None
    with torch.inference_mode(False):
        return torch.nn.Parameter(torch.stack(list(matrices(module, member))), bias.requires_grad)
