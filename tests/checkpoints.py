"""Writes one logical int4 weight in each checkpoint format."""

from functools import partial

import torch

import tl_ext

IMPORTERS = {
    "gptq-1": partial(tl_ext.from_gptq, version=1),
    "gptq-2": partial(tl_ext.from_gptq, version=2),
    "awq": tl_ext.from_awq,
    "compressed": tl_ext.from_compressed_tensors,
}


def words(values, order=range(8)):
    """Packs the last axis into int32, with the value `order[i]` of each word in its field i."""
    fields = torch.nn.functional.pad(values.long(), (0, -values.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return sum(fields[..., source] << 4 * field for field, source in enumerate(order)).int().contiguous()


def overwritten(zeros):
    """AutoGPTQ's qzeros for [N, G] zero points. It shifts a -1 into the word, sign and all."""
    is_lost = (torch.nn.functional.pad(zeros.T, (0, -len(zeros) % 8), value=1) == 0).unflatten(-1, (-1, 8)).cumsum(-1)
    return words(torch.where(is_lost.flatten(1)[:, : len(zeros)] > 0, 15, zeros.T - 1))


def saved_as(form, codes, scales, zeros=None, g_idx=None):
    """The keyword arguments of `IMPORTERS[form]`, from [N, K] codes and [N, G] scales and zeros; None means 8.

    AWQ has no g_idx and needs N % 8 == 0. GPTQ needs a g_idx unless K % 8 == 0.
    """
    if form == "compressed":
        tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
        if zeros is not None:
            tensors["weight_zero_point"] = words(zeros.T).T.contiguous()
        return tensors if g_idx is None else tensors | {"weight_g_idx": g_idx.int()}
    zeros = torch.full_like(scales, 8, dtype=torch.uint8) if zeros is None else zeros
    if form == "awq":
        assert g_idx is None and len(codes) % 8 == 0
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T.contiguous()}
    assert g_idx is not None or codes.shape[1] % 8 == 0
    qzeros = words(zeros.T) - {"gptq-1": 0x11111111, "gptq-2": 0}[form]
    tensors = {"qweight": words(codes).T.contiguous(), "qzeros": qzeros, "scales": scales.T.contiguous()}
    return tensors if g_idx is None else tensors | {"g_idx": g_idx.int()}
