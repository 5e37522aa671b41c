#!/usr/bin/env python3
"""Remakes tests/checkpoints with the packages that define each format. It needs no GPU.

    scripts/write-checkpoints.py [PACKAGE ...]

Each file holds one layer's tensors as the package wrote them, the package's own reading of them as `expected`, and its
version. compressed-tensors 0.21 no longer writes `weight_g_idx`, so run that package under 0.13.0 as well.
"""

import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parents[1] / "tests" / "checkpoints"


def alone(name):
    """Imports a module without its packages' `__init__`, which needs a GPU or an old transformers."""
    parts = name.split(".")
    root = Path(importlib.util.find_spec(parts[0]).origin).parent
    for depth in range(1, len(parts)):
        package = sys.modules[".".join(parts[:depth])] = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[1:depth]))]
    return importlib.import_module(name)


def layer(n, k, size, zero_range, *, shuffle=False, dtype=torch.float16):
    """A Linear whose weight is on a random 4-bit grid, with the [N, G] scales, [N, G] zeros and g_idx of that grid."""
    g_idx = (torch.randperm(k) if shuffle else torch.arange(k)) // size
    scales = (torch.rand(n, -(-k // size)) / 8 + 0.01).to(dtype)
    zeros = torch.randint(*zero_range, scales.shape)
    linear = torch.nn.Linear(k, n, bias=False, dtype=dtype).requires_grad_(False)
    linear.weight.copy_((torch.randint(16, (n, k)) - zeros[:, g_idx]) * scales[:, g_idx])
    return linear, scales, zeros, g_idx.int()


def gptq_tensors(module):
    return {name: getattr(module, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}


def auto_gptq():
    linear, scales, zeros, g_idx = layer(32, 96, 64, (1, 16), shuffle=True)
    module = alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(4, 64, 96, 32, False)
    module.pack(linear, scales, zeros.float(), g_idx)
    yield "gptq-1-autogptq", gptq_tensors(module), module(torch.eye(96, dtype=torch.float16)).T

    linear, scales, zeros, g_idx = layer(32, 32, 32, (0, 8))
    module = type(module)(4, 32, 32, 32, False)
    module.pack(linear, scales, zeros.float(), g_idx)
    yield "gptq-1-overwritten", gptq_tensors(module), linear.weight.data  # No reader recovers it.


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model

    linear, scales, zeros, g_idx = layer(32, 64, 16, (0, 16), shuffle=True)
    zeros[:4, 0] = torch.tensor([0, 1, 0, 15])  # A borrow that runs through several nibbles.
    linear.weight.copy_((torch.randint(16, (32, 64)) - zeros[:, g_idx]) * scales[:, g_idx])
    module = TorchLinear(4, 16, sym=False, desc_act=True, in_features=64, out_features=32)
    module.pack_original(linear, scales, zeros.float(), g_idx)
    yield "gptq-2", gptq_tensors(module), module.dequantize_weight().T

    model.convert_gptq_v2_to_v1_format_module(module, QuantizeConfig(bits=4))
    saved = gptq_tensors(module)
    model.convert_gptq_v1_to_v2_format_module(module, 4, torch.int32)
    yield "gptq-1-wrapped", saved, module.dequantize_weight().T


def autoawq():
    gemm = alone("awq.modules.linear.gemm")
    linear, scales, zeros, _ = layer(32, 64, 32, (0, 16))
    tensors = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T).state_dict()
    yield "awq", tensors, gemm.dequantize_gemm(**tensors, bits=4, group_size=32).T


def compressed_tensors():
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    def plain(n, k, size, zero_range, **options):
        linear, scales, zeros, g_idx = layer(n, k, size, zero_range, dtype=torch.bfloat16, **options)
        return linear.weight.data, scales, (zeros - 8).to(torch.int8), g_idx

    if "g_idx" in inspect.signature(getattr(Compressor, "compress_weight", lambda: None)).parameters:
        weight, scales, zeros, g_idx = plain(12, 96, 32, (0, 16), shuffle=True)
        args = QuantizationArgs(num_bits=4, group_size=32, symmetric=False, actorder="group")
        tensors = Compressor().compress_weight(weight, scales, args, zeros, g_idx)
        tensors |= {"weight_scale": scales, "weight_g_idx": g_idx}
        yield "compressed-act-order", tensors, Compressor().decompress_weight(dict(tensors), args)
        return
    for name, k, size, options in [
        ("symmetric", 96, 32, {"group_size": 32}),
        ("asymmetric", 96, 32, {"group_size": 32, "symmetric": False}),
        ("channel", 45, 45, {"strategy": "channel", "symmetric": False}),
    ]:
        args = QuantizationArgs(num_bits=4, **options)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        weight, scales, zeros, _ = plain(12, k, size, (8, 9) if args.symmetric else (0, 16))
        tensors = Compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        yield f"compressed-{name}", tensors, Compressor.decompress(tensors, scheme)["weight"]


def transformers():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    written = Fp8Quantize(quantizer).convert({"layer.weight": torch.randn(128, 256) * torch.linspace(0.1, 2, 256)})
    tensors = {name.removeprefix("layer."): tensor for name, tensor in written.items()}
    yield "fp8-block", tensors, Fp8Dequantize(quantizer).convert(tensors)["weight"][:8]  # Eight rows keep it small.


def amd_aiter():
    """AITER has no reader outside its GPU kernels, so `expected` is the weight that it shuffled."""
    shuffle = alone("aiter.ops.shuffle").shuffle_weight
    for name, dtype, rows in [
        ("bf16", torch.bfloat16, 16),
        ("fp8", torch.float8_e4m3fnuz, 16),
        ("int8", torch.int8, 32),
    ]:
        weight = (torch.randn(2 * rows, 32) * 40).clamp(-127, 127).to(dtype)
        yield f"aiter-{name}", {"weight": shuffle(weight, layout=(rows, 16))}, weight


WRITERS = {
    writer.__name__.replace("_", "-"): writer
    for writer in (auto_gptq, gptqmodel, autoawq, compressed_tensors, transformers, amd_aiter)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(WRITERS):
        sys.exit(f"cannot write with {', '.join(sorted(unknown))}; choose among {', '.join(WRITERS)}")
    for package in sys.argv[1:] or WRITERS:
        torch.manual_seed(0)
        maker = f"{package} {importlib.metadata.version(package)}"
        for name, tensors, expected in WRITERS[package]():
            contents = {key: tensor.contiguous() for key, tensor in {**tensors, "expected": expected}.items()}
            save_file(contents, FOLDER / f"{name}.safetensors", {"maker": maker})
            print(f"{name}: {maker}")
