"""The `quant_method` "mxfp4", which is gpt-oss's. It has no settings, and quantises only experts."""

import torch

from ..importers.fp4 import mxfp4_layer
from ..packed import PackedWeight
from .section import Importers, Section

Tensor = torch.Tensor


def importers(config: Section) -> Importers:
    def imported(layer: str, target: str | None, /, blocks: Tensor, scales: Tensor) -> PackedWeight:
        return mxfp4_layer({"blocks": blocks, "scales": scales}, target)

    return {"blocks": imported}
