"""Wraps three of PEFT's methods. For a model without packed layers they do what they did."""

# ruff: noqa: SLF001

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from inspect import signature
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from peft import PeftType
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTuner, _maybe_include_all_linear_layers
from peft.utils import ModulesToSaveWrapper

from ...weights.packed import PackedWeight
from ..experts import PROJECTIONS, PackedExperts
from ..layers import customisation
from ..module import Linear, PackedModule
from . import lora  # Unpickling one of its layers begins to import it, and so PEFT, and so this.
from .plain import reason_to_refuse, unpacked
from .targets import packed_layers, require_targets, spare_experts

Module = torch.nn.Module
Method = Callable[..., Any]


def extend_peft() -> None:
    if "config" in signature(LoraLayer.update_layer).parameters:  # Older releases pass its fields one by one.
        _wrap(BaseTuner, "inject_adapter", _inject_adapter)
        _wrap(BaseTuner, "_check_merge_allowed", _check_merge_allowed)
        _wrap(ModulesToSaveWrapper, "update", _update_copies)


def _wrap(kind: type, name: str, wrapper: Method) -> None:
    original = getattr(kind, name)
    setattr(kind, name, wraps(original)(lambda *arguments, **options: wrapper(original, *arguments, **options)))


def _inject_adapter(original: Method, tuner: Any, model: Module, adapter_name: str, *rest: Any, **options: Any) -> Any:
    if not any(packed_layers(model)):
        return original(tuner, model, adapter_name, *rest, **options)
    if (config := tuner.peft_config[adapter_name]).peft_type == PeftType.LORA:
        config._register_custom_module({Linear: lora.LoraLinear} | (config._custom_modules or {}))
    with _seeming_plain(model), _checking(tuner, config, options.get("state_dict")):
        return original(tuner, model, adapter_name, *rest, **options)


@contextmanager
def _seeming_plain(model: Module) -> Iterator[None]:
    """PEFT finds its targets by classes and parameters, and would silently pass ours over."""
    for _, layer in packed_layers(model):
        if isinstance(layer, PackedExperts):
            layer._parameters.update({name: torch.nn.Parameter(layer.down._data[:0], False) for name in PROJECTIONS})
        elif not isinstance(layer, torch.nn.Linear):
            kind: type = type(layer)
            layer.__class__ = _as_torchs(kind)
    try:
        yield
    finally:
        for _, layer in packed_layers(model):  # With the copies that PEFT has made.
            for name in PROJECTIONS:
                layer._parameters.pop(name, None)
            layer.__class__ = vars(type(layer)).get("_ours", type(layer))


@cache
def _as_torchs(kind: type) -> type[PackedModule]:
    return type(kind.__name__, (kind, torch.nn.Linear), {"_ours": kind})


@contextmanager
def _checking(tuner: Any, config: Any, state: dict[str, Any] | None) -> Iterator[None]:
    """`_prepare_model` runs once the config is complete, and before any layer is replaced."""
    prepare, matches, weights = tuner._prepare_model, tuner._check_target_module_exists, set[str]()
    is_all_linear = str(getattr(config, "target_modules", "")).lower() == "all-linear"

    def is_target(name: str) -> object:
        if state is None:
            return matches(config, name)
        return any(key.removeprefix("_orig_mod.").startswith(f"{name.removeprefix('_orig_mod.')}.") for key in state)

    def prepare_and_check(config: Any, model: Module) -> None:
        prepare(config, model)
        _maybe_include_all_linear_layers(config, model)
        spare_experts(model, config, is_all_linear)
        require_targets(model, config, is_target)
        weights.update(name for name, module in model.named_modules() if isinstance(module, PackedWeight))

    tuner._prepare_model = prepare_and_check
    # A packed weight is a module, which a pattern such as ".*q_proj.*" would match.
    tuner._check_target_module_exists = lambda config, name: name not in weights and matches(config, name)
    try:
        yield
    finally:
        del tuner._prepare_model, tuner._check_target_module_exists


def _check_merge_allowed(original: Method, tuner: Any) -> None:
    """Or the layers before the first quantised one would be merged, and gone."""
    for module in tuner.model.modules():
        if isinstance(module, lora.LoraLinear):
            module.require_mergeable()
    original(tuner)


def _update_copies(original: Method, wrapper: Any, adapter_name: str, *rest: Any, **options: Any) -> None:
    """The copy that `modules_to_save` trains and saves is plain."""
    original(wrapper, adapter_name, *rest, **options)
    for name, layer in list(wrapper.modules_to_save.named_modules(remove_duplicate=False)):
        if isinstance(layer, PackedModule | PackedExperts):
            layer.__class__ = vars(type(layer)).get("_ours", type(layer))
            hook = getattr(layer, "_hf_hook", None)
            if reason := reason_to_refuse(layer) or (not hook and customisation(layer)):
                raise ValueError(f"modules_to_save cannot train a copy of this {type(layer).__name__}: {reason}")
            assert isinstance(layer, Linear)
            plain = unpacked(layer)
            wrapper.modules_to_save.set_submodule(name, add_hook_to_module(plain, hook) if hook else plain)
