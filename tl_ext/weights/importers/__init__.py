"""Repacks the tensors of other packages' checkpoints, without requantising them."""

from .aiter import from_aiter
from .fp4 import from_mxfp4, from_nvfp4
from .integers import from_awq, from_compressed_tensors, from_gptq, from_int4
from .scaled import from_8bit, from_fp8_block

__all__ = [
    "from_8bit",
    "from_aiter",
    "from_awq",
    "from_compressed_tensors",
    "from_fp8_block",
    "from_gptq",
    "from_int4",
    "from_mxfp4",
    "from_nvfp4",
]
