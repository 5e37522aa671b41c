"""The `quant_method` "awq". Its layers always store their zero points, whatever `zero_point` says."""

import torch

from ..importers import from_awq
from ..packed import PackedWeight
from .dynamic import LayerSettings, rows
from .section import Importers, Section

Tensor = torch.Tensor


def importers(config: Section) -> Importers:
    settings = LayerSettings(config, (4,), _require_gemm)

    def imported(layer: str, target: str | None, /, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> PackedWeight:
        size = settings.group_size(layer, rows(qweight), scales)
        return from_awq(qweight, qzeros, scales, group_size=size, target=target)

    return {"qweight": imported}


def _require_gemm(config: Section) -> None:
    for key in ("version", "format", "checkpoint_format"):
        config.one_of(key, "gemm", default="gemm")
    if config.values.get("backend") == "llm-awq":  # It has a packing of its own.
        config.without("backend")
