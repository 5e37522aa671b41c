"""One mainloop each, with what it needs of a configuration."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..config import GemmConfig, Schedule
from ..desc import GemmDesc
from .base import GemmKernel
from .blackwell import BlackwellKernel
from .decode import DecodeKernel
from .hopper import HopperKernel
from .tiled import TiledKernel


def kernel_type(desc: GemmDesc, schedule: Schedule) -> type[GemmKernel[Any]]:
    if schedule == "persistent":
        return BlackwellKernel if "tcgen05" in desc.target.features else HopperKernel
    return DecodeKernel if schedule == "decode" else TiledKernel


def built(desc: GemmDesc, config: GemmConfig) -> GemmConfig:
    """That of a kernel which serves every shape, and takes the rest of a configuration as its `arguments`."""
    has_partials = config.splits > 1 and not kernel_type(desc, config.schedule).has_clusters
    return replace(config, splits=1 + has_partials, width=0, multicast=False)


@lru_cache(maxsize=2**14)
def gemm_kernel(desc: GemmDesc, config: GemmConfig) -> GemmKernel[Any]:
    """Raises ValueError for a configuration that cannot be built."""
    kernel = kernel_type(desc, config.schedule)(desc, config if desc.shape else built(desc, config))
    kernel.validate()
    kernel.validate_launch(config)
    return kernel
