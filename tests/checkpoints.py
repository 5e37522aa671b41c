"""Writes one logical weight of integers in each checkpoint format."""

from functools import partial

import torch

import tl_ext

IMPORTERS = {
    "gptq-1": partial(tl_ext.from_gptq, version=1),
    "gptq-2": partial(tl_ext.from_gptq, version=2),
    "awq": tl_ext.from_awq,
    "compressed": tl_ext.from_compressed_tensors,
}


def words(values, order=None, bits=4):
    """Packs the last axis into int32, with the value `order[i]` of each word in its field i."""
    count = 32 // bits
    fields = torch.nn.functional.pad(values.long(), (0, -values.shape[-1] % count)).unflatten(-1, (-1, count))
    return sum(fields[..., at] << bits * field for field, at in enumerate(order or range(count))).int().contiguous()


def overwritten(zeros, bits=4):
    """AutoGPTQ's qzeros for [N, G] zero points. It shifts a -1 into the word, sign and all."""
    padded = torch.nn.functional.pad(zeros.T, (0, -len(zeros) % (32 // bits)), value=1)
    is_lost = (padded == 0).unflatten(-1, (-1, 32 // bits)).cumsum(-1).flatten(1)[:, : len(zeros)] > 0
    return words(torch.where(is_lost, 2**bits - 1, zeros.T - 1), bits=bits)


def saved_as(form, codes, scales, zeros=None, g_idx=None, bits=4):
    """The keyword arguments of `IMPORTERS[form]`, from [N, K] codes and [N, G] scales and zeros; None is symmetric.

    AWQ has no g_idx and needs 4 bits and N % 8 == 0. GPTQ needs a g_idx unless K fills its words.
    """
    packed = partial(words, bits=bits)
    if form == "compressed":
        tensors = {"weight_packed": packed(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
        if zeros is not None:
            tensors["weight_zero_point"] = packed(zeros.T).T.contiguous()
        return tensors if g_idx is None else tensors | {"weight_g_idx": g_idx.int()}
    zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8) if zeros is None else zeros
    if form == "awq":
        assert g_idx is None and len(codes) % 8 == 0
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T.contiguous()}
    assert g_idx is not None or codes.shape[1] * bits % 32 == 0
    qzeros = packed(zeros.T) - {"gptq-1": {4: 0x11111111, 8: 0x01010101}[bits], "gptq-2": 0}[form]
    tensors = {"qweight": packed(codes).T.contiguous(), "qzeros": qzeros, "scales": scales.T.contiguous()}
    return tensors if g_idx is None else tensors | {"g_idx": g_idx.int()}
