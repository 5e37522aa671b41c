"""Tensor-core matmuls on TileLang. Only the names in `__all__`, here and in the modules that it lists, are public."""

from . import intrinsics, nn, passes
from .diagnostics.check import assert_no_faults, check
from .diagnostics.fragments import decode_fragment
from .diagnostics.probe import probe
from .gemm import Config
from .gemm.factory import tl_matmul
from .ops.grouped import grouped_linear
from .ops.linear import linear
from .ops.matmul import matmul
from .ops.mode import set_batch_invariant
from .ops.moe import moe
from .ops.monarch import monarch
from .ops.warmup import warmup
from .runtime import emulation
from .runtime.compile import compile
from .runtime.pretend import pretend_gpu
from .weights.importers import (
    from_aiter,
    from_awq,
    from_compressed_tensors,
    from_fp8_block,
    from_gptq,
    from_mxfp4,
    from_nvfp4,
)
from .weights.joining import cat, stack
from .weights.packed import PackedWeight, pack
from .weights.quantize import quantize
from .weights.shuffle import shuffle_weight, unshuffle_weight
from .weights.storage import load, save

__all__ = [
    "Config",
    "PackedWeight",
    "assert_no_faults",
    "cat",
    "check",
    "compile",
    "decode_fragment",
    "emulation",
    "from_aiter",
    "from_awq",
    "from_compressed_tensors",
    "from_fp8_block",
    "from_gptq",
    "from_mxfp4",
    "from_nvfp4",
    "grouped_linear",
    "intrinsics",
    "linear",
    "load",
    "matmul",
    "moe",
    "monarch",
    "nn",
    "pack",
    "passes",
    "pretend_gpu",
    "probe",
    "quantize",
    "save",
    "set_batch_invariant",
    "shuffle_weight",
    "stack",
    "tl_matmul",
    "unshuffle_weight",
    "warmup",
]
