"""Readies a model for `save_pretrained`, which undoes the conversions by which its checkpoint was loaded."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter

from ..experts import PROJECTIONS, PackedExperts
from ..module import PackedModule
from .config import TlExtConfig


def prepare_for_saving(root: torch.nn.Module) -> None:
    """Each of transformers' models in it that holds a packed layer."""
    for model in root.modules():
        if isinstance(model, PreTrainedModel) and (keys := list(_packed_keys(model))):
            if getattr(model.config, "quantization_config", None) is None:
                model.config.quantization_config = TlExtConfig()
            if (conversions := getattr(model, "_weight_conversions", None)) is None:
                usual = get_model_conversion_mapping(model, add_legacy=False)
                conversions = [each for each in usual if not isinstance(each, PrefixChange)]
            model._weight_conversions = sparing(keys, conversions)  # type: ignore[assignment]


def _packed_keys(model: torch.nn.Module) -> Iterator[str]:
    """Those of the plain weights that packed ones replace."""
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, PackedModule):
            yield f"{name.removesuffix('.base_layer')}.weight"
        elif isinstance(module, PackedExperts):
            yield from (f"{name}.{projection}" for projection in PROJECTIONS)


def sparing(keys: Collection[str], conversions: list[Any]) -> list[Any]:
    """Without those that would cut, join or permute these weights' packed bytes. Saving and loading both skip them."""

    def touches(reverse: Any) -> bool:
        return any(reverse.rename_source_key(key)[1] for key in keys)

    return [
        each for each in conversions if not (isinstance(each, WeightConverter) and touches(each.reverse_transform()))
    ]
