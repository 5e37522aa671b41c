"""Picks an emitter, for a kernel that has one source for all targets."""

from typing import Any

from ..device import resolve_target
from ..isa.targets import Target
from .warp import WarpEmitter
from .warpgroup import WarpgroupEmitter


def emitter_for(
    in_dtype: object, accum_dtype: object, *, target: str | Target | None = None, **options: Any
) -> WarpEmitter | WarpgroupEmitter:
    """The target's fastest emitter whose sums are in registers."""
    target = resolve_target(target)
    kind = WarpgroupEmitter if "wgmma" in target.features else WarpEmitter
    return kind(in_dtype, accum_dtype, target=target, **options)
