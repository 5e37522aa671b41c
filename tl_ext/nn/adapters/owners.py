"""What `convert` does about the adapters that a model has already."""

import torch

Module = torch.nn.Module


def reason_in_adapter(model: Module, name: str) -> str | None:
    """To leave a layer, or experts, that PEFT holds."""
    path = name.split(".")
    for depth in range(len(path)):
        owner, member = model.get_submodule(".".join(path[:depth])), path[depth:]
        if not _is_pefts(owner) or member[0] in ("base_model", "model", "original_module"):
            continue
        if member[0] != "base_layer":
            return "it is an adapter's, which must stay trainable"
        if not _is_lora(owner):
            return f"{type(owner).__module__}.{type(owner).__name__} adapts it, and may read its weight"
    return None


def adopt_adapters(model: Module) -> None:
    """Each LoRA layer whose base has been packed becomes one that knows it."""
    for module in filter(_is_lora, model.modules()):
        from .lora import LoraLinear

        LoraLinear.adopt(module)


def _is_pefts(module: Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _is_lora(module: Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")
