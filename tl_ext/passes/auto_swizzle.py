"""`AutoSwizzle`: solves each layout from the lowered program's addresses, and lowers it again to confirm it."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from ..intrinsics.device import resolve_target
from ..intrinsics.emit import tile_layout
from ..intrinsics.isa import Target
from ..runtime._tilelang.ir import PrimFunc, dtype_bytes, nodes, tir, with_layout
from .arrangements import arrangements, piece_bytes
from .explained import ExplainedPass, Outcome
from .traffic import Instruction, slowdown, traffic
from .uses import Use, uses_of

_FOLLOW_LAYOUTS = {
    "region": {"copy", "async_copy", "tma_copy", "fill", "transpose"},
    "pointer": {"ptx_ldmatrix", "ptx_stmatrix", "ptx_cp_async"},
}
"""These pointers reach no further than one aligned vector."""


class AutoSwizzle(ExplainedPass):
    """Gives each shared buffer that has no layout the swizzle with the fewest bank conflicts on the target.

    Every access keeps its instruction, its width and its thread.
    """

    def __init__(self, *, target: str | None = None) -> None:
        super().__init__(partial(_rewrite_all, resolve_target(target)))


def _rewrite_all(target: Target, programs: Mapping[str, PrimFunc]) -> dict[str, Outcome]:
    return {name: _Swizzler(target).rewrite(program) for name, program in programs.items()}


class _Swizzler:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._traffic = cache(partial(traffic, target=target))

    def rewrite(self, program: PrimFunc) -> Outcome:
        blocks = [node for node in nodes(program.body) if isinstance(node, tir.SBlock)]
        buffers = [buffer for block in blocks for buffer in block.alloc_buffers]
        sentences = []
        for buffer in buffers:
            if buffer.scope() in ("shared", "shared.dyn"):
                if obstacle := _obstacle(program, buffer, buffers):
                    sentences.append(f"{buffer.name} is left alone, because {obstacle}.")
                else:
                    program, sentence = self._swizzled(program, buffer)
                    sentences.append(sentence)
        return program, sentences or ["Nothing changes, because the kernel has no shared buffers."]

    def _swizzled(self, program: PrimFunc, buffer: Any) -> tuple[PrimFunc, str]:
        name, shape, target = buffer.data.name, tuple(map(int, buffer.shape)), self._target
        if not (plain := self._traffic(program)[name]):
            return program, f"{buffer.name} is left alone, because lowering drops it or merges it with another."
        if (before := slowdown(plain, target)) == 1:
            return program, f"{buffer.name} is left alone, because it has no bank conflicts."
        if any(instruction.name == "tma" for instruction in plain):  # TileLang may have chosen a layout for it.
            plain = self._traffic(with_layout(program, buffer, tile_layout(shape, None)))[name]
        options = arrangements(shape, dtype_bytes(buffer.dtype), plain, target.banks)
        forecasts = {option: [option.applied(instruction) for instruction in plain] for option in options}
        costs = {option: slowdown(forecast, target) for option, forecast in forecasts.items()}
        better = sorted((option for option in costs if costs[option] < before), key=costs.__getitem__)
        whole = f"keeps its {piece_bytes(plain)}-byte pieces whole"
        for option in better:
            candidate = with_layout(program, buffer, option.layout)
            if self._lowers_to(forecasts[option], candidate, name):
                done = f"{buffer.name} is swizzled, from {before:.3g} passes an access to {costs[option]:.3g}"
                rest = "no bank conflicts are left" if costs[option] == 1 else f"no swizzle that {whole} does better"
                return candidate, f"{done}; {rest}."
        why = "a swizzle would change how it is accessed" if better else f"no swizzle that {whole} does better"
        return program, f"{buffer.name} is left alone at {before:.3g} passes an access, because {why}."

    def _lowers_to(self, forecast: Sequence[Instruction], program: PrimFunc, name: str) -> bool:
        try:
            return _runs(self._traffic(program)[name]) == _runs(forecast)
        except (RuntimeError, ValueError):  # It lowered without the layout, so TileLang refuses just that.
            return False


def _obstacle(program: PrimFunc, buffer: Any, buffers: Sequence[Any]) -> str | None:
    uses = uses_of(program, buffer)
    if any(use.by == "layout_map" for use in uses):
        return "it has a layout already"
    if unsafe := next((use for use in uses if not _follows_layouts(use)), None):
        return str(unsafe)
    if buffer.strides or not all(isinstance(extent, tir.IntImm) for extent in buffer.shape):
        return "it has strides of its own, or a symbolic shape"
    if buffer.dtype.bits < 8 or buffer.dtype.lanes > 1:
        return f"its elements are {buffer.dtype}"
    if sum(other.name == buffer.name for other in buffers) > 1:
        return "another buffer has its name, and TileLang may give both one layout"
    return None


def _follows_layouts(use: Use) -> bool:
    return use.kind in ("read", "write") or use.by in _FOLLOW_LAYOUTS.get(use.kind, ())


def _runs(instructions: Sequence[Instruction]) -> set[object]:
    """What must be as forecast."""
    return {(each.name, each.size, each.writes, warp) for each in instructions for warp in each.warps or [()]}
