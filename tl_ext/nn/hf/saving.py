"""Readies a model for `save_pretrained`, which undoes the conversions by which its checkpoint was loaded."""

from collections.abc import Collection
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter

from ..module import PackedModule
from .config import TlExtConfig


def prepare_for_saving(root: torch.nn.Module) -> None:
    """Each of transformers' models in it that holds a packed layer."""
    for model in root.modules():
        if isinstance(model, PreTrainedModel) and (layers := _packed_layers(model)):
            if getattr(model.config, "quantization_config", None) is None:
                model.config.quantization_config = TlExtConfig()
            if (conversions := getattr(model, "_weight_conversions", None)) is None:
                usual = get_model_conversion_mapping(model, add_legacy=False)
                conversions = [each for each in usual if not isinstance(each, PrefixChange)]
            model._weight_conversions = sparing(layers, conversions)  # type: ignore[assignment]


def _packed_layers(model: torch.nn.Module) -> list[str]:
    return [name for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, PackedModule)]


def sparing(layers: Collection[str], conversions: list[Any]) -> list[Any]:
    """Without those that would cut, join or permute these layers' packed bytes. Saving and loading both skip them."""

    def touches(reverse: Any) -> bool:
        return any(reverse.rename_source_key(f"{layer}.weight")[1] for layer in layers)

    return [
        each for each in conversions if not (isinstance(each, WeightConverter) and touches(each.reverse_transform()))
    ]
