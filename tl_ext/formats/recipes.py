"""The rounding recipes. Each takes some rows of a weight, as `by_chunks` gives them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .rounding import divided, in_blocks

_EXPONENT = 0xFF << 23
_LOWEST_CODES = 8, 7, 7.5, 8.5, 9
"""Where int4 may put a group's largest magnitude. The first two find the scale of a group that is on a grid."""


def _least_error(candidates: Sequence[Tensor], errors: Callable[[Tensor], Tensor]) -> Tensor:
    """For each group, the first of the scales whose errors have the least sum. They are given in squared scales."""
    best, least = candidates[0], _summed(errors(candidates[0]))
    for scales in candidates[1:]:
        total = _summed(errors(scales)) * (scales / candidates[0]).square()
        best, least = scales.where(total < least, best), torch.minimum(total, least)
    return best


def _summed(x: Tensor) -> Tensor:
    """Along the last axis, in place, and in the same order on every device."""
    while half := x.shape[-1] // 2:
        x[..., :half] += x[..., -half:]
        x = x[..., :-half]
    return x.clone()


def integers(weight: Tensor, size: int, bits: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zero points. The steps span a group's values and 0, but for symmetric int4."""
    groups, dtype = in_blocks(weight, 1, size)[:, 0], torch.bfloat16 if weight.itemsize == 4 else weight.dtype
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    last, zeros = 2**bits - 1, torch.full_like(low, 2 ** (bits - 1))
    if not symmetric:
        scales = _rounded_up(divided(high, last) - divided(low, last), dtype)
        zeros = (-low / scales).round()
    elif bits == 4:
        scales = _int4_scales(groups, low, high, dtype)
    else:
        scales = _rounded_up(divided(torch.maximum(high, -low), last / 2), dtype)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, last).flatten(1)[:, : weight.shape[1]]
    return codes.to(torch.uint8), scales[..., 0].to(dtype), zeros[..., 0].to(torch.uint8)


def _int4_scales(groups: Tensor, low: Tensor, high: Tensor, dtype: torch.dtype) -> Tensor:
    """The best of a few, none of which leaves a weight more than a step from its value.

    Its sign gives the largest magnitude the code -8, which has no opposite. An error counts by its weight's magnitude:
    clipping the large ones costs a model more than their squares say.
    """
    exact, signs = [divided(torch.maximum(high, -low), code) for code in _LOWEST_CODES], torch.where(high > -low, -1, 1)
    least = _rounded_up(torch.maximum(exact[-1], torch.minimum(high, -low) / 8), dtype)
    most = torch.finfo(dtype).max / 8
    candidates = [each.to(dtype).maximum(least).clamp(max=most).float() * signs for each in exact]
    magnitudes = (groups / candidates[0]).abs_()

    def errors(scales: Tensor) -> Tensor:
        ratios = groups / scales
        return ratios.round().clamp_(-8, 7).sub_(ratios).square_().mul_(magnitudes)

    return _least_error(candidates, errors)


def _rounded_up(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """And to no less than the dtype's least number."""
    exact = exact.clamp(min=torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps)
    nearest = exact.to(dtype)
    return (nearest.view(torch.int16) + (nearest < exact)).view(dtype)


def mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and e8m0 scales as bytes: the least power of two that takes a group's largest magnitude to 7 or under."""
    groups = in_blocks(weight, 1, 32)[:, 0]
    largest = groups.abs().amax(-1, keepdim=True)
    exponents = ((largest.view(torch.int32) + (2**21 - 1)) >> 23) - 2  # A mantissa over 1.75 carries.
    exponents = exponents.clamp(*(127 - 23, 127 + 13) if weight.dtype == torch.float16 else (2, 127 + 125))
    if weight.dtype == torch.float16 and groups.numel():  # A float16 x needs a row's scales within 2^24.
        exponents = exponents.maximum(exponents.amax(1, keepdim=True) - 24)
    codes = _e2m1_codes(groups / (exponents << 23).view(torch.float32))
    return codes.flatten(1)[:, : weight.shape[1]], exponents[..., 0].to(torch.uint8)


def nvfp4_tensor_scale(largest: Tensor) -> Tensor:
    """From the whole weight's largest magnitude."""
    return divided(largest.float(), 6 * 448).clamp(min=2.0**-133)  # A row's factor is then a normal number.


def nvfp4(weight: Tensor, tensor_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and e4m3 scales: of those that take a group's largest magnitude to about 6 or 4, the least in error."""
    groups = in_blocks(weight, 1, 16)[:, 0] / tensor_scale  # On the weight's device, or a GPU takes its reciprocal.
    magnitudes = groups.abs()
    largest = magnitudes.amax(-1, keepdim=True)
    six, four = (divided(largest, top).clamp(max=448).to(torch.float8_e4m3fn).view(torch.int8) for top in (6, 4))
    neighbours = six, four, six - 1, four - 1, six.clamp(max=0x7D) + 1
    candidates = [each.clamp(min=1).view(torch.float8_e4m3fn).float() for each in neighbours]

    def errors(scales: Tensor) -> Tensor:
        ratios = magnitudes / scales
        return _nearest_e2m1(ratios).sub_(ratios).square_()

    scales = _least_error(candidates, errors)
    return _e2m1_codes(groups / scales).flatten(1)[:, : weight.shape[1]], scales[..., 0].to(torch.float8_e4m3fn)


def _nearest_e2m1(magnitudes: Tensor) -> Tensor:
    """Ties to even. A sum with 2^22 times a number's power of two has room for one bit of its mantissa."""
    powers = magnitudes.clamp(min=1).view(torch.int32).bitwise_and_(_EXPONENT).view(torch.float32)
    return magnitudes.add(powers, alpha=2**22).sub_(powers, alpha=2**22).clamp_(max=6)


def _e2m1_codes(ratios: Tensor) -> Tensor:
    halves = _nearest_e2m1(ratios.abs()).mul_(2).to(torch.uint8)  # 0, 1, 2, 3, 4, 6, 8 or 12.
    return halves.minimum(halves // 2 + 2).clamp_(max=7).add_(ratios < 0, alpha=8)
