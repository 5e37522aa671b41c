"""e2m1 codes, two to a byte with the even column's low, and a scale for each block of a row."""

import torch

from ...formats.fp4 import Mxfp4, Nvfp4
from ...intrinsics.layout import ceil_div
from .. import checkpoint as check
from ..joining import stack_of
from ..packed import PackedWeight
from ..quantize import from_parts
from ..zero_points import fields

Tensor = torch.Tensor
MX_BLOCK, NV_BLOCK = 32, 16


def from_mxfp4(codes: Tensor, scales: Tensor, *, gated: bool = False, target: str | None = None) -> PackedWeight:
    """Codes of [N, K/2] or [N, K/32, 16] bytes, and [N, K/32] e8m0 scales. Experts add a first axis to both."""
    return mxfp4_layer({"codes": codes, "scales": scales}, target, gated=gated)


def from_nvfp4(
    codes: Tensor, scales: Tensor, tensor_scale: Tensor | float, *, gated: bool = False, target: str | None = None
) -> PackedWeight:
    """Codes of [N, K/2] bytes, and [N, K/16] e4m3 scales, which `tensor_scale` multiplies.

    Experts add a first axis to both, and may each have a `tensor_scale`.
    """
    if not isinstance(tensor_scale, Tensor):
        if type(tensor_scale) is bool or not isinstance(tensor_scale, int | float):
            raise TypeError(f"tensor_scale must be a number or a tensor, not {tensor_scale!r:.80}")
        check.tensors({"codes": codes})
        if tensor_scale and not 2.0**-126 <= abs(tensor_scale) < 2.0**127:
            raise ValueError(f"tensor_scale must be a normal float32, not {tensor_scale}")
        tensor_scale = torch.tensor(tensor_scale, dtype=torch.float32, device=codes.device)
    return nvfp4_layer({"codes": codes, "scales": scales, "tensor_scale": tensor_scale}, target, gated=gated)


def mxfp4_layer(tensors: dict[str, Tensor], target: str | None, *, gated: bool = False) -> PackedWeight:
    """From the codes and the scales, in that order, under the names that errors give them."""
    codes, scales = _codes_and_scales(tensors, MX_BLOCK, torch.float8_e8m0fnu, torch.uint8)
    experts = (
        from_parts(*Mxfp4.from_tensors(fields(pairs, 4), exponents, torch.bfloat16), target, gated=gated)
        for pairs, exponents in zip(_by_expert(codes), _by_expert(scales.view(torch.uint8)), strict=True)
    )
    return stack_of(len(codes), experts) if codes.dim() == 3 else next(experts)


def nvfp4_layer(tensors: dict[str, Tensor], target: str | None, *, gated: bool = False) -> PackedWeight:
    """As `mxfp4_layer`, with the tensor's scale third."""
    codes, scales = _codes_and_scales(tensors, NV_BLOCK, torch.float8_e4m3fn)
    (name, given), count = list(tensors.items())[2], len(_by_expert(codes))
    if given.numel() > 1:
        check.shape(name, given, codes.shape[:-2], "one number" + " for each expert, or for all" * (codes.dim() == 3))
    factors = check.fp32_scales(name, given).flatten().expand(count)
    experts = (
        from_parts(*Nvfp4.from_tensors(fields(pairs, 4), blocks, factor, torch.bfloat16), target, gated=gated)
        for pairs, blocks, factor in zip(_by_expert(codes), _by_expert(scales), factors, strict=True)
    )
    return stack_of(len(codes), experts) if codes.dim() == 3 else next(experts)


def _codes_and_scales(tensors: dict[str, Tensor], block: int, *dtypes: torch.dtype) -> tuple[Tensor, Tensor]:
    """Bytes of [.., N, K/2], and scales of the first of the `dtypes`."""
    (name, codes), (scale_name, scales), *_ = tensors.items()
    check.tensors(tensors)
    check.unshuffled(**tensors)
    check.uncast(name, codes, (torch.uint8, torch.float4_e2m1fn_x2))
    check.uncast(scale_name, scales, dtypes)
    codes, scales, shape = codes.detach().view(torch.uint8), scales.detach().view(dtypes[0]), list(codes.shape)
    if codes.dim() == scales.dim() + 1 > 2 and codes.shape[-1] == block // 2:
        codes = codes.flatten(-2)
    if codes.dim() not in (2, 3):
        raise ValueError(f"{name} must be [N, K/2], or [E, N, K/2] for experts, not {shape}")
    wanted = *codes.shape[:-1], ceil_div(2 * codes.shape[-1], block)
    check.shape(scale_name, scales, wanted, f"one scale for each {block} columns of {name}, which is {shape}")
    check.no_nan(scale_name, scales)
    return codes, scales


def _by_expert(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x[None]
