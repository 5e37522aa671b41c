"""Tensor-core emitters, for people who write TileLang kernels. Only the names in `__all__` are public."""

from .emit.warp import WarpEmitter
from .emit.warpgroup import WarpgroupEmitter

__all__ = ["WarpEmitter", "WarpgroupEmitter"]
