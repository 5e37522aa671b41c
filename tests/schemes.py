"""Quantised weights whose every scale differs, and the reference for their products."""

import torch
from calls import BF16, assert_product, native, poisoned, random
from checkpoints import IMPORTERS, saved_as

import tl_ext
from tl_ext.weights.header import parse

FP16 = torch.float16
KINDS = {
    "int4": ("w4a16", BF16, {}),
    "int4 zeros 32": ("w4a16", FP16, {"group_size": 32, "symmetric": False}),
    "int4 64": ("w4a16", FP16, {"group_size": 64}),
    "int4 zeros row": ("w4a16", BF16, {"group_size": -1, "symmetric": False}),
    "int4 act-order": ("w4a16", FP16, None),
    "int8": ("w8a8_int8", BF16, {}),
    "fp8": ("w8a8_fp8", FP16, {}),
    "block": ("w8a8_fp8_block", BF16, {}),
    "mxfp4": ("w4a16_mxfp4", BF16, {}),
    "nvfp4": ("w4a16_nvfp4", BF16, {}),
    "w8 int8": ("w8a16_int8", BF16, {}),
    "w8 fp8": ("w8a16_fp8", BF16, {}),
    "mxfp4 fp16": ("w4a16_mxfp4", FP16, {}),
    "nvfp4 fp16": ("w4a16_nvfp4", FP16, {}),
    "w8 int8 zeros 32": ("w8a16_int8", BF16, {"group_size": 32, "symmetric": False}),
    "w8 int8 row": ("w8a16_int8", FP16, {"group_size": -1}),
    "w8 fp8 fp16": ("w8a16_fp8", FP16, {}),
    "w8 block": ("w8a16_fp8", BF16, {"group_size": 128}),
    "static int8": ("w8a8_int8", BF16, {"input_scale": 0.011}),
    "static fp8": ("w8a8_fp8", FP16, {"input_scale": 0.003}),
    "static block": ("w8a8_fp8_block", BF16, {"input_scale": 0.003}),
}
PLAIN = {"bf16": "bfloat16", "fp16": "float16", "plain int8": "int8", "plain fp8": "fp8"}
ONE_OF_EACH = "int4", "int8", "fp8", "block"
DECODED = "mxfp4", "nvfp4", "w8 int8", "w8 fp8"
"""With those, one of each scheme."""
USUAL = "int4", "block", "mxfp4"
"""Those that a GPU takes at every M without --all. Each has a dozen kernels of its own."""


def varied(rows, k, dtype=BF16):
    """Neighbouring rows and groups differ in size, so that a wrong scale shows."""
    sizes = 2 ** (4 * torch.rand(rows, 1) - 3) * 2 ** (2 * torch.rand(-(-k // 32)) - 2).repeat_interleave(32)[:k]
    blocks = 2 ** (3 * torch.rand(-(-rows // 128), -(-k // 128)) - 2)
    return (torch.randn(rows, k) * sizes * spread(blocks, 128, 128)[:rows, :k]).to(dtype)


def spread(scales, rows, cols):
    return scales.repeat_interleave(rows, 0).repeat_interleave(cols, 1)


def int4_parts(n, k, size, dtype=FP16):
    groups = -(-k // size)
    codes, zeros = (torch.randint(1 - low, 16, (n, count), dtype=torch.uint8) for low, count in [(1, k), (0, groups)])
    return codes, (torch.randn(n, groups) / 16).to(dtype), zeros


def quantised(kind, n, k, gated=False, input_gain=1):
    scheme, dtype, options = KINDS[kind]
    if "input_scale" in (options or {}):
        options = {"input_scale": input_gain * options["input_scale"]}
    if "a8_fp8" in scheme:
        native("fp8")
    if options is not None:
        return tl_ext.quantize(varied(n, k, dtype), scheme, gated=gated, **options)
    g_idx = (torch.randperm(k) // 128).int()
    saved = (saved_as("gptq-2", *int4_parts(n // (1 + gated), k, 128), g_idx) for _ in range(1 + gated))
    return tl_ext.cat([IMPORTERS["gptq-2"](**each) for each in saved], gated=gated)


def weight(kind, n, k, gated=False, input_gain=1):
    if kind in PLAIN:
        return tl_ext.pack(random(n, k, dtype=native(PLAIN[kind])), gated=gated)
    return quantised(kind, n, k, gated, input_gain)


def activations(w, m):
    return (random if w.dtype.itemsize == 1 else varied)(m, w.shape[1], dtype=w.dtype)


def quantizes_x(w):
    return str(w.scheme).startswith("w8a8")


def by_the_rule(x, w):
    """x in 8 bits and its scales, as docs/quantised.md says."""
    dtype, (m, k) = torch.int8 if "int8" in w.scheme else native("fp8"), x.shape
    size = 128 if "block" in w.scheme else k
    largest = torch.tensor({torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}[dtype])
    groups = torch.nn.functional.pad(x.float(), (0, -k % size)).view(m, -1, size)
    scales = groups.abs().amax(-1).clamp(min=2.0**-100) / largest
    if w.input_scale is not None:
        scales.copy_(w.input_scale * (2 if dtype == torch.float8_e4m3fnuz else 1))
    ratios = x.float() / spread(scales, 1, size)[:, :k]
    ratios = ratios.round().clamp(-128, 127) if dtype == torch.int8 else ratios.clamp(-largest, largest)
    return ratios.to(dtype), scales


def assert_linear(got, x, w, bias=None, activation=None):
    """Against the values that docs/quantised.md says are multiplied."""
    x, got = x.reshape(-1, x.shape[-1]), got.reshape(-1, got.shape[-1])
    if w.scheme in (None, "w4a16", "w8a16_int8"):
        b, operand = w.unpack().to(x.dtype), None
    elif w.scheme == "w8a16_fp8" and parse(w._header).format.group:
        b, operand = w.unpack(x.dtype), None
    elif quantizes_x(w):
        values, scales = by_the_rule(x, w)
        x = values.double() * spread(scales, 1, 128 if "block" in w.scheme else x.shape[1])[:, : x.shape[1]]
        b, operand = w.unpack(torch.float32), values.dtype
    else:
        b, operand = w.unpack(torch.float32), x.dtype
    assert_product(got, x, b.T, bias, activation, operand, w.gated)


def checked(w, m, activation=None, dtype=None):
    """With a bias. A w8a8 weight must give the same bits for an x that is quantised already."""
    (n, k), dtype = w.shape, dtype or w.dtype
    x, bias, out = varied(m, k, dtype), random(n), poisoned(m, n // (1 + w.gated), dtype=dtype)
    assert tl_ext.linear(x, w, bias, activation=activation, out=out) is out
    assert_linear(out, x, w, bias, activation)
    if quantizes_x(w):
        values, scales = by_the_rule(x, w)
        assert torch.equal(tl_ext.linear(values, w, bias, activation=activation, x_scale=scales, out_dtype=dtype), out)
