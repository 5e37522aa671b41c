"""`PreshuffleOperand`, and the shuffle on the host that goes with it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial, reduce
from typing import Any

import torch

from ..intrinsics.device import resolve_target
from ..intrinsics.isa import Target, weight_order
from ..runtime._tilelang.ir import PrimFunc, guards_global_reads, indexes_from_the_end, is_prim_func, tir, torch_dtype
from ..runtime.program import NEEDS_GUARDS, with_hint
from ..weights.shuffle import shuffle_weight
from .explained import ExplainedPass, Outcome
from .gemm_tiles import tiles_of_k_by_n, turned
from .uses import uses_of
from .weight_reads import copy_obstacle, reading_preshuffled

_ATTRIBUTE = "tl_ext.preshuffled"


@dataclass(frozen=True)
class _Shuffle:
    """What a rewritten program records about a parameter."""

    shape: list[int]
    is_transpose: bool
    target: str


class PreshuffleOperand(ExplainedPass):
    """Makes a kernel take its read-only matrix `parameter` in the target's preshuffled order.

    Call the new kernel with what `shuffle_argument` makes of the matrix.
    """

    def __init__(self, parameter: str, *, target: str | None = None) -> None:
        if not isinstance(parameter, str):
            raise TypeError(f"a parameter is given by its name, such as 'B', not as {parameter!r}")
        super().__init__(partial(_rewrite_all, parameter, resolve_target(target)))


def shuffle_argument(program: PrimFunc, parameter: str, x: torch.Tensor) -> torch.Tensor:
    """What to pass in place of `x` to a program whose `parameter` `PreshuffleOperand` has rewritten."""
    if not is_prim_func(program):
        raise TypeError(f"shuffle_argument takes a PrimFunc, such as module['main'], not {type(program).__name__}")
    _require_tensor(parameter, program)
    if (shuffle := _shuffles(program).get(parameter)) is None:
        raise ValueError(
            f"this program takes {parameter} as it is; pass the one that PreshuffleOperand({parameter!r}) returned, "
            "or see that pass's explain(program) for why it changed nothing"
        )
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{parameter} must be a torch tensor, not {type(x).__name__}")
    if x.dtype != (dtype := torch_dtype(_tensors(program)[parameter].dtype)):
        raise TypeError(f"{parameter} must be {dtype}, not {x.dtype}")
    if list(x.shape) != shuffle.shape:
        raise ValueError(f"before its shuffle, {parameter} must have the shape {shuffle.shape}, not {list(x.shape)}")
    return shuffle_weight(x, is_transpose=shuffle.is_transpose, target=shuffle.target)


def _rewrite_all(name: str, target: Target, programs: Mapping[str, PrimFunc]) -> dict[str, Outcome]:
    _require_tensor(name, *programs.values())
    return {key: _rewrite(name, target, program) for key, program in programs.items()}


def _rewrite(name: str, target: Target, program: PrimFunc) -> Outcome:
    if obstacle := _obstacle(name, target, program):
        return program, [f"{name} is left alone, because {obstacle}."]
    weight = _tensors(program)[name]
    tiles = tiles_of_k_by_n(program, weight)
    shuffle = _Shuffle([int(extent) for extent in weight.shape], not tiles, target.name)
    order = weight_order(target, str(weight.dtype), 1, shuffle.is_transpose)
    to_turn = tiles if order.k_major else []
    if guards_global_reads(program) and any(use.by == "copy" for use in uses_of(program, weight)):
        program = program.with_attr(NEEDS_GUARDS, True)
    program = reduce(turned, to_turn, reading_preshuffled(program, weight, order))
    records = {key: asdict(record) for key, record in (_shuffles(program) | {name: shuffle}).items()}
    program = program.with_attr(_ATTRIBUTE, json.dumps(records))
    return with_hint(program, name, f"pass tl_ext.passes.shuffle_argument(program, {name!r}, {name})"), [
        f"{name} changes from {shuffle.shape} to {list(_tensors(program)[name].shape)}, "
        f"the order of shuffle_weight({name}, is_transpose={shuffle.is_transpose}, target='{target}').",
        *(f"{tile.name} now holds its tile as [N, K], because that order runs along K." for tile in to_turn),
    ]


def _obstacle(name: str, target: Target, program: PrimFunc) -> str | None:
    if (weight := _tensors(program).get(name)) is None:
        return "the function has no such tensor"
    if shuffle := _shuffles(program).get(name):
        return f"it is preshuffled already, for {shuffle.target}"
    if len(weight.shape) != 2:
        return f"it has the shape {list(weight.shape)}, and is no matrix"
    if not all(isinstance(number, tir.IntImm) for number in (*weight.shape, *weight.strides, weight.elem_offset)):
        return "its shape or its strides are symbolic"
    try:
        weight_order(target, str(weight.dtype), 1, True)
    except (ValueError, TypeError):
        return f"{target} has no preshuffled order for {weight.dtype}"
    uses = uses_of(program, weight)
    for use in uses:
        if (use.kind, use.by) == ("region", "copy"):
            if obstacle := "the kernel writes it" if use.position else copy_obstacle(use.call):
                return obstacle
        elif use.kind != "read":
            return str(use)
    if indexes_from_the_end(program, weight):
        return "a negative index counts from its end"
    return None if uses else "the kernel never reads it"


def _require_tensor(name: str, *programs: PrimFunc) -> None:
    names = list(dict.fromkeys(key for program in programs for key in _tensors(program)))
    if name not in names:
        raise ValueError(f"there is no tensor parameter {name!r}; use one of {', '.join(names)}")


def _tensors(program: PrimFunc) -> dict[str, Any]:
    buffers = (program.buffer_map[handle] for handle in program.params if handle in program.buffer_map)
    return {buffer.name: buffer for buffer in buffers}


def _shuffles(program: PrimFunc) -> dict[str, _Shuffle]:
    return {name: _Shuffle(**record) for name, record in json.loads(str(program.attrs.get(_ATTRIBUTE, "{}"))).items()}
