"""Refuses a config that asks of a packed layer what only a plain one can give, before PEFT changes the model."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft import PeftType

from ..experts import PROJECTIONS, PackedExperts
from ..module import PackedModule
from .plain import reason_to_refuse

_KEEP_PLAIN = "keep it plain with the filter of tl_ext.nn.convert"
_REWRITING = "pissa", "olora", "loftq", "corda", "astra", "lora_ga"
"""The initialisations that take the adapter's start out of the weight."""


def packed_layers(model: torch.nn.Module) -> Iterator[tuple[str, PackedModule | PackedExperts]]:
    """Under the names that a config gives them."""
    for name, module in model.named_modules():
        if isinstance(module, PackedModule | PackedExperts):
            yield name.replace(".base_layer", ""), module


def require_targets(model: torch.nn.Module, config: Any, is_target: Callable[[str], object]) -> None:
    tokens = getattr(config, "trainable_token_indices", None)
    for name, layer in packed_layers(model):
        if isinstance(tokens, dict) and name.endswith(tuple(tokens)):
            raise ValueError(f"cannot train tokens of {name}: it is packed; {_KEEP_PLAIN}")
        if reason := _reason_in_parameters(name, layer, config) or (is_target(name) and _reason(layer, config)):
            raise ValueError(f"cannot adapt {name}: {reason}")


def _reason(layer: PackedModule | PackedExperts, config: Any) -> str | None:
    if reason := reason_to_refuse(layer):
        return reason
    if config.peft_type != PeftType.LORA:
        return f"it is packed, and takes a LoraConfig, not {type(config).__name__}; {_KEEP_PLAIN}"
    start = "KaSA" if getattr(config, "kasa_config", None) else str(config.init_lora_weights)
    if (scheme := layer.weight.scheme) and start.lower().startswith(("kasa", *_REWRITING)):  # type: ignore[union-attr]
        return f"{start} rewrites its weight, which is {scheme}; make the adapter on the 16-bit model, and convert that"
    return None


def _reason_in_parameters(name: str, layer: PackedModule | PackedExperts, config: Any) -> str | None:
    if not _parameters_among(name, layer, config):
        return None
    if isinstance(layer, PackedModule):
        return "its weight is packed, and no parameter; name the layer in target_modules, not in target_parameters"
    return (
        f'{reason_to_refuse(layer)}, or leave them out with exclude_modules=["{name.rpartition(".")[2]}"]. PEFT '
        "reads names such as down_proj in target_modules as the experts' too"
    )


def _parameters_among(name: str, layer: torch.nn.Module, config: Any) -> set[str]:
    """The `target_parameters` that name one of its packed weights."""
    keys = [f".{name}.{each}" for each in (PROJECTIONS if isinstance(layer, PackedExperts) else ["weight"])]
    targets = getattr(config, "target_parameters", None) or ()
    return {target for target in targets if any(key.endswith(f".{target}") for key in keys)}


def spare_experts(model: torch.nn.Module, config: Any, is_all_linear: bool) -> None:
    """Takes the excluded ones out of `target_parameters`. "all-linear" excludes them, in the config that is saved."""
    experts = {name: layer for name, layer in packed_layers(model) if isinstance(layer, PackedExperts)}
    targets = {name: found for name, layer in experts.items() if (found := _parameters_among(name, layer, config))}
    if is_all_linear and (names := [name for name in targets if not _is_excluded(name, config)]):
        warnings.warn('"all-linear" leaves out the packed experts, which take no adapter', stacklevel=2)
        if isinstance(excluded := config.exclude_modules or (), str):
            config.exclude_modules = "|".join([excluded, *map(re.escape, names)])
        else:
            config.exclude_modules = {*excluded, *names}
    if targets and all(_is_excluded(name, config) for name in targets):
        config.target_parameters = set(config.target_parameters).difference(*targets.values())
        for pattern in config.rank_pattern, config.alpha_pattern:
            pattern.pop(r".*\.gate_up_proj", None)  # PEFT doubles both for a gate and an up in one tensor.


def _is_excluded(name: str, config: Any) -> bool:
    if isinstance(excluded := config.exclude_modules or (), str):
        return bool(re.fullmatch(excluded, name))
    return any(f".{name}".endswith(f".{each}") for each in excluded)
