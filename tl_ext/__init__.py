"""Tensor-core matmuls on TileLang. Only the names in `__all__`, here and in `tl_ext.intrinsics`, are public."""

from . import intrinsics
from .compiler.kernel import compile
from .kernels.config import Config
from .kernels.matmul import tl_matmul
from .weights.shuffle import shuffle_weight, unshuffle_weight

__all__ = ["Config", "compile", "intrinsics", "shuffle_weight", "tl_matmul", "unshuffle_weight"]
