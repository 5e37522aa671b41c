"""The plain layer for which a packed one stands."""

import torch
from transformers.pytorch_utils import Conv1D

from ..experts import Layout, PackedExperts
from ..layers import HALVES
from ..module import Linear, PackedModule, is_widened


def reason_to_refuse(layer: PackedModule | PackedExperts) -> str | None:
    """Why no plain layer computes the same."""
    if isinstance(layer, PackedExperts):
        return "its experts are packed; keep them plain with the filter of tl_ext.nn.convert"
    if not isinstance(layer, Linear):
        return "it is one rank's shard of a layer"
    if layer.activation or layer.weight.gated:
        return "its activation or gate is fused, and an adapter must act before that; apply it outside the layer"
    if not layer.weight.scheme and layer.weight.dtype not in HALVES:
        return f"its weight is {layer.weight.dtype} with no scales, so it takes no 16-bit input; use tl_ext.quantize"
    return None


def unpacked(layer: Linear) -> torch.nn.Module:
    """It shares the bias. Its parameters are set past `register_parameter`, which PEFT may be sending to meta."""
    layout, (n, k) = Layout(*layer._layout), layer.weight.shape
    with torch.device("meta"):
        plain = Conv1D(n, k) if layout.is_transposed else torch.nn.Linear(k, n)  # type: ignore[no-untyped-call]
    with torch.inference_mode(False):
        weight = layout.by_row(layer.weight.unpack()).contiguous()
        weight = weight.float() if is_widened(layer.weight) else weight
        plain._parameters.update(weight=torch.nn.Parameter(weight, layer.weight.requires_grad), bias=layer.bias)
    return plain.train(layer.training)
