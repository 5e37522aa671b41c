"""Reads GPTQ's zero points. A layer records neither its version nor its writer, so its tensors are the evidence."""

import math

import torch

Tensor = torch.Tensor
FORMATS = {1: "gptq", 2: "gptq_v2"}
"""Each version's `checkpoint_format`."""
_FEWEST_ZEROS, _FEWEST_CODES = 16, 8192
"""Fewer prove nothing."""
_PLAIN_ODDS = 1e6


def nibbles(words: Tensor) -> Tensor:
    """uint8 [X, 8 * W] from int32 [X, W], the lowest first."""
    pairs = words.contiguous().unsqueeze(-1).view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)


def gptq_zeros(qzeros: Tensor, codes: Tensor, groups: Tensor, version: int, quantizer: str | None) -> Tensor:
    """[N, G], for [N, K] codes. Version 1 takes 1 from each of a word's nibbles, and adding that back carries."""
    n = len(codes)
    zeros = nibbles(qzeros + 0x11111111 if version == 1 else qzeros)[:, :n]
    if _is_off_by(1 if version == 2 else -1, zeros.T, codes, groups):
        other = 3 - version
        raise ValueError(
            f"qzeros holds the zero points of version {other}, not {version}; "
            f'pass version={other}, or set the config\'s checkpoint_format to "{FORMATS[other]}"'
        )
    is_gptqmodel = quantizer is not None and "gptqmodel" in quantizer.lower()
    if version == 1 and not is_gptqmodel and (doubt := _doubt_of_borrowing(nibbles(qzeros), zeros, quantizer)):
        raise ValueError(
            f"qzeros holds a zero point of 0, which does not fit GPTQ's version 1, and {doubt}; quantise the layer "
            'again as version 2 or, if GPTQModel wrote it, pass quantizer="gptqmodel" (meta.quantizer in a config)'
        )
    return zeros.T


def _is_off_by(step: int, zeros: Tensor, codes: Tensor, groups: Tensor) -> bool:
    """A symmetric layer's zero points are all 8, and a trained layer's weights are centred on 0."""
    if (zeros == 8).all():
        return False
    rows = slice(None, None, max(1, len(codes) // 128))
    centre = _centre(codes[rows].float() - zeros[rows][:, groups])
    if zeros.numel() >= _FEWEST_ZEROS and (zeros == 8 - step).all():
        return not abs(centre) < 0.1
    return abs(centre - step) < 0.1


def _centre(steps: Tensor) -> float:
    """NaN unless they bunch around it, as trained weights do. Evenly spread codes have a variance of 21."""
    return float(steps.mean()) if steps.numel() >= _FEWEST_CODES and 0.25 < steps.var() < 18 else math.nan


def _doubt_of_borrowing(stored: Tensor, carried: Tensor, quantizer: str | None) -> str | None:
    """Every writer stores a zero point of 0 as 15. They differ in what that does to the rest of its word."""
    n = carried.shape[1]
    places = torch.arange(stored.shape[1], device=stored.device)
    follows_15 = (stored.roll(1, 1) == 15) & (places % 8 > 0)
    if not follows_15[:, :n].any():
        return None
    if quantizer is not None:
        return f"only GPTQModel is known to keep its neighbours, and the quantizer is {quantizer!r:.80}"
    if not (follows_15 & torch.where(places < n, stored != 15, stored == 14)).any():  # Padding of 0 borrows too.
        return "the rest of each such word is 15s, as when AutoGPTQ has overwritten it"
    alone = (stored[:, :n] + 1) & 15
    differs = alone != carried
    likelihood = (carried[~differs].long().bincount(minlength=16) + 1).log()
    if (likelihood[alone[differs].long()] - likelihood[carried[differs].long()]).sum() > math.log(_PLAIN_ODDS):
        return "its neighbours are like the other zero points only if it did not borrow from them, as GPTQModel's do"
    return None
