"""From a Hugging Face `quantization_config` to the importer of its layers. What it would misread is refused."""

import inspect
from collections.abc import Callable

import torch

from ..packed import PackedWeight
from . import awq, compressed, fp8, gptq, modelopt, mxfp4
from .files import settings_of
from .section import Importers, Section

__all__ = ["MARKS", "Importer", "importer_for", "settings_of"]

Tensor = torch.Tensor
Importer = Callable[[str, dict[str, Tensor], str | None], PackedWeight]
"""Takes a layer's name in the checkpoint, its tensors by member name without the bias, and the target."""

MARKS = "qweight", "weight_packed", "weight_scale_inv", "weight_scale", "blocks"
"""The members that mark a layer as quantised. Its first decides how it is read."""
_METHODS = {
    "gptq": gptq.importers,
    "awq": awq.importers,
    "compressed-tensors": compressed.importers,
    "fp8": fp8.importers,
    "modelopt": modelopt.importers,
    "mxfp4": mxfp4.importers,
}


def importer_for(settings: object | None) -> Importer:
    """Refuses an unsupported config by the name of its field. With None, the importer refuses every layer."""
    importers: Importers = {}
    if settings is not None:
        config = Section(settings)
        importers = _METHODS[config.one_of("quant_method", *_METHODS)](config)

    def imported(layer: str, tensors: dict[str, Tensor], target: str | None) -> PackedWeight:
        mark = next((mark for mark in MARKS if mark in tensors), "weight")
        if mark not in importers:
            raise ValueError(f"it has a {mark}, which the config's quantization_config does not account for")
        try:
            inspect.signature(importers[mark]).bind(layer, target, **tensors)
        except TypeError as error:
            raise ValueError(f"its tensors, {', '.join(tensors)}, do not fit the config: {error}") from None
        return importers[mark](layer, target, **tensors)

    return imported
