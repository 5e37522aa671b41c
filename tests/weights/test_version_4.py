"""The weights of version 4 that a released tl-ext wrote. Their file is never made again."""

import json
from itertools import product
from pathlib import Path

import pytest
import torch
from calls import BF16
from hypothesis import given
from hypothesis import strategies as st
from schemes import FP16, checked

import tl_ext
from tl_ext.formats.integers import WeightOnlyInt8
from tl_ext.formats.w8a8 import Fp8, Int8
from tl_ext.weights.header import parse
from tl_ext.weights.importers import from_8bit
from tl_ext.weights.quantize import from_parts

RELEASED = Path(__file__).parents[1] / "released" / "weights-4.safetensors"
N, K, E4M3 = 11, 160, torch.float8_e4m3fn
ALONE = "mxfp4", "nvfp4", "int8", "int8 zeros", "fp8", "block"
JOINED = "gated plain", "gated nvfp4", "gated block", "experts plain", "experts mxfp4", "static int8"
NAMES = [
    *product(("sm_90a", "gfx942", "gfx1100", "gfx1201"), ALONE),
    *product(("sm_90a", "gfx942"), (*JOINED, "static fp8")),
]


def patterned(target, name, seed=0):
    """With its values, which no random number decides."""
    how, _, rest = name.partition(" ")
    if how in ("gated", "experts"):
        weights, values = zip(*(patterned(target, rest, seed) for seed in (0, 1)), strict=True)
        return (
            (tl_ext.cat(weights, gated=True), torch.cat(values))
            if how == "gated"
            else (tl_ext.stack(weights), torch.stack(values))
        )
    numbers = torch.arange(N * K).view(N, K) * 37 + 11 * seed
    small, rows = (numbers % 31 - 15).float(), (numbers[:, 1] + 1) / 1024
    if "fp4" in name:
        codes, sizes = (numbers // 5 % 16).byte(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values, pairs = torch.cat([sizes, -sizes])[codes.long()], codes[:, ::2] | codes[:, 1::2] << 4
        if name == "mxfp4":
            scales = numbers[:, :5] % 13 + 118
            return tl_ext.from_mxfp4(pairs, scales.byte(), target=target), values * 2.0 ** (
                scales - 127
            ).repeat_interleave(32, 1)
        scales, tensor_scale = (numbers[:, :10] % 15 + 1) / 4, 0.375 + seed
        w = tl_ext.from_nvfp4(pairs, scales.to(E4M3), tensor_scale, target=target)
        return w, values * scales.repeat_interleave(16, 1) * tensor_scale
    if how == "int8":
        codes, scales, groups = (numbers % 256).byte(), (numbers[:, :3] % 61 - 30) / 64, torch.arange(K) // 64
        zeros = codes[:, 5:8] if rest else torch.full((N, 3), 128, dtype=torch.uint8)
        w = from_parts(*WeightOnlyInt8.from_tensors(codes, scales.to(BF16), zeros, groups), target)
        return w, (codes.float() - zeros[:, groups]) * scales[:, groups]
    if how == "static":
        format, dtype = (Int8, torch.int8) if rest == "int8" else (Fp8, E4M3)
        return from_parts(
            *format.from_tensors(small.to(dtype), rows, FP16, torch.tensor(0.03125)), target
        ), small * rows[:, None]
    if name == "plain":
        return tl_ext.pack(small.to(BF16), target=target), small
    scales = torch.tensor([[0.5, 3.0 + seed]]) if name == "block" else rows
    (w := from_8bit(small.to(E4M3), scales, FP16, "sm_80"))._repack(tl_ext.intrinsics.isa.TARGETS[target])
    return w, small * (scales.repeat_interleave(128, 1)[:, :K] if name == "block" else rows[:, None])


def test_they_still_open():
    loaded = tl_ext.load(RELEASED)
    assert len(loaded) == len(NAMES)
    for target, name in NAMES:
        w, (today, values) = loaded[f"{target} {name}"], patterned("sm_90a", name)
        assert (w.version, w.scheme, w.dtype, w.gated) == (4, today.scheme, today.dtype, "gated" in name)
        assert torch.equal(w.unpack(torch.float32), values)
        assert w.input_scale == (0.03125 if "static" in name else None)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in (*ALONE, *JOINED) if "experts" not in name and "plain" not in name])
def test_and_multiply(name):
    with tl_ext.emulation("gfx942"):
        checked(tl_ext.load(RELEASED)[f"sm_90a {name}"], 3, "silu")


FIELDS = st.sampled_from(
    ["n", "version", "scheme", "stored", "group", "zeros", "columns", "static", "gated", "experts"]
)
WORDS = st.sampled_from(["", "e2m1", "e4m3", "int8", "w4a16", "w4a16_nvfp4", "w8a16_fp8", "w8a8_fp8_block"])
VALUES = WORDS | st.sampled_from([-1, 0, 1, 2, 3, 8, 16, 32, 128, True, None])


@given(st.sampled_from(ALONE + JOINED), st.dictionaries(FIELDS, VALUES, max_size=2))
def test_any_header_gives_a_weight_or_an_error(name, change):
    text = json.dumps(json.loads(patterned("sm_90a", name)[0]._header) | change)
    try:
        header = parse(text)
        w = tl_ext.PackedWeight(torch.zeros(header.nbytes, dtype=torch.uint8), text)
    except ValueError:
        return
    assert w.unpack().shape == header.shape


def test_every_flipped_bit_of_a_header_is_refused():
    state = patterned("sm_90a", "gated nvfp4")[0].state_dict()
    for bit in range(8 * len(state["header"])):
        damaged = state["header"].clone()
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ValueError):
            tl_ext.PackedWeight(state["data"], bytes(damaged.tolist()).decode(errors="replace"))
