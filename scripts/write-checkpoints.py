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
import itertools
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parents[1] / "tests" / "checkpoints"
BF16 = torch.bfloat16


def alone(name):
    """Imports a module without its packages' `__init__`, which needs a GPU or an old transformers."""
    parts = name.split(".")
    root = Path(importlib.util.find_spec(parts[0]).origin).parent
    for depth in range(1, len(parts)):
        package = sys.modules[".".join(parts[:depth])] = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[1:depth]))]
    return importlib.import_module(name)


def layer(n, k, size, zero_range, *, shuffle=False, dtype=torch.float16, bits=4):
    """A Linear whose weight is on a random grid, with the [N, G] scales, [N, G] zeros and g_idx of that grid."""
    g_idx = (torch.randperm(k) if shuffle else torch.arange(k)) // size
    scales = (torch.rand(n, -(-k // size)) / 8 + 0.01).to(dtype)
    zeros = torch.randint(*zero_range, scales.shape)
    linear = torch.nn.Linear(k, n, bias=False, dtype=dtype).requires_grad_(False)
    linear.weight.copy_((torch.randint(2**bits, (n, k)) - zeros[:, g_idx]) * scales[:, g_idx])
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

    linear, scales, zeros, g_idx = layer(32, 32, 16, (1, 256), shuffle=True, bits=8)
    module = type(module)(8, 16, 32, 32, False)
    module.pack(linear, scales, zeros.float(), g_idx)
    yield "gptq8-1-autogptq", gptq_tensors(module), module(torch.eye(32, dtype=torch.float16)).T


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model

    for name, bits in ("gptq", 4), ("gptq8", 8):
        linear, scales, zeros, g_idx = layer(32, 64, 16, (0, 2**bits), shuffle=True)
        zeros[:4, 0] = torch.tensor([0, 1, 0, 2**bits - 1])  # A borrow that runs through several fields.
        linear.weight.copy_((torch.randint(2**bits, (32, 64)) - zeros[:, g_idx]) * scales[:, g_idx])
        module = TorchLinear(bits, 16, sym=False, desc_act=True, in_features=64, out_features=32)
        module.pack_original(linear, scales, zeros.float(), g_idx)
        yield f"{name}-2", gptq_tensors(module), module.dequantize_weight().T

        model.convert_gptq_v2_to_v1_format_module(module, QuantizeConfig(bits=bits))
        saved = gptq_tensors(module)
        model.convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
        yield f"{name}-1-wrapped", saved, module.dequantize_weight().T


def autoawq():
    gemm = alone("awq.modules.linear.gemm")
    linear, scales, zeros, _ = layer(32, 64, 32, (0, 16))
    tensors = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T).state_dict()
    yield "awq", tensors, gemm.dequantize_gemm(**tensors, bits=4, group_size=32).T


def compressed_tensors():
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    def plain(k, size, args, **options):
        middle = 2 ** (args.num_bits - 1)
        zero_range = (middle, middle + 1) if args.symmetric else (0, 2 * middle)
        n = 12 if args.num_bits == 4 else 13
        linear, scales, zeros, g_idx = layer(n, k, size, zero_range, dtype=BF16, bits=args.num_bits, **options)
        return linear.weight.data, scales, (zeros - middle).to(torch.int8), g_idx

    widths = ("compressed", 4), ("compressed8", 8)
    if "g_idx" in inspect.signature(getattr(Compressor, "compress_weight", lambda: None)).parameters:
        for name, bits in widths:
            args = QuantizationArgs(num_bits=bits, group_size=32, symmetric=False, actorder="group")
            weight, scales, zeros, g_idx = plain(96, 32, args, shuffle=True)
            tensors = Compressor().compress_weight(weight, scales, args, zeros, g_idx)
            tensors |= {"weight_scale": scales, "weight_g_idx": g_idx}
            yield f"{name}-act-order", tensors, Compressor().decompress_weight(dict(tensors), args)
        return
    kinds = [
        ("symmetric", 96, 32, {"group_size": 32}),
        ("asymmetric", 96, 32, {"group_size": 32, "symmetric": False}),
        ("channel", 45, 45, {"strategy": "channel", "symmetric": False}),
    ]
    for (name, bits), (kind, k, size, options) in itertools.product(widths, kinds):
        args = QuantizationArgs(num_bits=bits, **options)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        weight, scales, zeros, _ = plain(k, size, args)
        tensors = Compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        yield f"{name}-{kind}", tensors, Compressor.decompress(tensors, scheme)["weight"]
    yield compressed_mxfp4()


def compressed_mxfp4():
    from compressed_tensors.compressors import MXFP4PackedCompressor as Compressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme, scales = preset_name_to_scheme("MXFP4A16", ["Linear"]), 2.0 ** torch.randint(-20, 20, (12, 3))
    weight = torch.randn(12, 96) * 3 * scales.repeat_interleave(32, 1)
    tensors = Compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
    named = {"codes": tensors["weight_packed"], "scales": tensors["weight_scale"]}
    return "mxfp4-compressed", named, Compressor.decompress(tensors, scheme)["weight"]


def codes_of(weight):
    return weight._quantized_data  # noqa: SLF001 - ModelOpt exports it so.


def nvidia_modelopt():
    """transformers reads gpt-oss's blocks, and writes them only on a GPU. So ModelOpt writes those too."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weight, scales, whole = NVFP4QTensor.quantize(torch.randn(12, 80) * torch.rand(12, 1) ** 4, 16)
    expected = weight.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16})
    yield "nvfp4-modelopt", {"codes": codes_of(weight), "scales": scales, "tensor_scale": whole}, expected

    weight, scales = MXFP4QTensor.quantize(torch.randn(2, 12, 96) * torch.rand(2, 12, 1) ** 4, 32)
    blocks, scales = codes_of(weight).view(2, 12, 3, 16), scales.view(2, 12, 3)
    yield "mxfp4-experts", {"codes": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales).mT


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
        ("bf16", BF16, 16),
        ("fp8", torch.float8_e4m3fnuz, 16),
        ("int8", torch.int8, 32),
    ]:
        weight = (torch.randn(2 * rows, 32) * 40).clamp(-127, 127).to(dtype)
        yield f"aiter-{name}", {"weight": shuffle(weight, layout=(rows, 16))}, weight


WRITERS = {
    writer.__name__.replace("_", "-"): writer
    for writer in (auto_gptq, gptqmodel, autoawq, compressed_tensors, nvidia_modelopt, transformers, amd_aiter)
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
