"""Tensor-core emitters, for people who write TileLang kernels. Only the names in `__all__` are public."""

from .device import resolve_target
from .emit.cluster import ClusterReduction
from .emit.dump import dump_fragment, dump_shape
from .emit.matrix_core import MatrixCoreIntrinEmitter, MatrixCorePreshuffleIntrinEmitter, make_mfma_swizzle_layout
from .emit.ring import TileLoader
from .emit.tmem import TmemEmitter
from .emit.warp import WarpEmitter
from .emit.warpgroup import WarpgroupEmitter

__all__ = [
    "ClusterReduction",
    "MatrixCoreIntrinEmitter",
    "MatrixCorePreshuffleIntrinEmitter",
    "TileLoader",
    "TmemEmitter",
    "WarpEmitter",
    "WarpgroupEmitter",
    "dump_fragment",
    "dump_shape",
    "make_mfma_swizzle_layout",
    "resolve_target",
]
