"""Reads GPTQ's zero points. A layer records neither its version nor its writer, so its tensors are the evidence."""

import math

import torch

Tensor = torch.Tensor
FORMATS = {1: "gptq", 2: "gptq_v2"}
"""Each version's `checkpoint_format`."""
_FEWEST_ZEROS, _FEWEST_CODES = 16, 8192
"""Fewer prove nothing."""
_PLAIN_ODDS = 1e6


def fields(words: Tensor, bits: int) -> Tensor:
    """The values of 4 or 8 bits in each row of integers, as uint8, the lowest first."""
    octets = words.contiguous().unsqueeze(-1).view(torch.uint8)
    return (torch.stack((octets & 15, octets >> 4), -1) if bits == 4 else octets).flatten(1)


def gptq_zeros(qzeros: Tensor, codes: Tensor, groups: Tensor, bits: int, version: int, quantizer: str | None) -> Tensor:
    """[N, G], for [N, K] codes. Version 1 takes 1 from each of a word's fields, and adding that back carries."""
    n, ones = len(codes), 0xFFFFFFFF // (2**bits - 1)
    zeros = fields(qzeros + ones if version == 1 else qzeros, bits)[:, :n]
    if _is_off_by(1 if version == 2 else -1, zeros.T, codes, groups, 2 ** (bits - 1)):
        other = 3 - version
        raise ValueError(
            f"qzeros holds the zero points of version {other}, not {version}; "
            f'pass version={other}, or set the config\'s checkpoint_format to "{FORMATS[other]}"'
        )
    is_gptqmodel = quantizer is not None and "gptqmodel" in quantizer.lower()
    if version == 1 and not is_gptqmodel and (doubt := _doubt_of_borrowing(qzeros, zeros, bits, quantizer)):
        raise ValueError(
            f"qzeros holds a zero point of 0, which does not fit GPTQ's version 1, and {doubt}; quantise the layer "
            'again as version 2 or, if GPTQModel wrote it, pass quantizer="gptqmodel" (meta.quantizer in a config)'
        )
    return zeros.T


def _is_off_by(step: int, zeros: Tensor, codes: Tensor, groups: Tensor, middle: int) -> bool:
    """A symmetric layer's zero points are all in the `middle`, and a trained layer's weights are centred on 0."""
    if (zeros == middle).all():
        return False
    rows = slice(None, None, max(1, len(codes) // 128))
    centre = _centre(codes[rows].float() - zeros[rows][:, groups])
    if zeros.numel() >= _FEWEST_ZEROS and (zeros == middle - step).all():
        return not abs(centre) < 0.1
    return abs(centre - step) < 0.1


def _centre(steps: Tensor) -> float:
    """NaN unless they bunch around it, as trained weights do. Evenly spread nibbles have a variance of 21."""
    return float(steps.mean()) if steps.numel() >= _FEWEST_CODES and 0.25 < steps.var() < 18 else math.nan


def _doubt_of_borrowing(qzeros: Tensor, carried: Tensor, bits: int, quantizer: str | None) -> str | None:
    """Every writer stores a zero point of 0 as the top value. They differ in what that does to the rest of its word."""
    stored, n, top = fields(qzeros, bits), carried.shape[1], 2**bits - 1
    places = torch.arange(stored.shape[1], device=stored.device)
    follows_top = (stored.roll(1, 1) == top) & (places % (32 // bits) > 0)
    if not follows_top[:, :n].any():
        return None
    if quantizer is not None:
        return f"only GPTQModel is known to keep its neighbours, and the quantizer is {quantizer!r:.80}"
    if not (follows_top & torch.where(places < n, stored != top, stored == top - 1)).any():  # Padding of 0 borrows too.
        return f"the rest of each such word is {top}s, as when AutoGPTQ has overwritten it"
    alone = (stored[:, :n] + 1) & top
    differs = alone != carried
    likelihood = (carried[~differs].long().bincount(minlength=top + 1) + 1).log()
    if (likelihood[alone[differs].long()] - likelihood[carried[differs].long()]).sum() > math.log(_PLAIN_ODDS):
        return "its neighbours are like the other zero points only if it did not borrow from them, as GPTQModel's do"
    return None
