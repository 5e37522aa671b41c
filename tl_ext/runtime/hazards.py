"""Refuses programs that TileLang would build into wrong kernels, or fail on obscurely."""

from typing import Any

from ..intrinsics.emit import keeps_vectors
from ..intrinsics.isa import FP8, Target, as_dtype, require_native
from ..intrinsics.layout import VECTOR_BYTES
from ._tilelang.ir import PrimFunc, dtype_bytes, guards_global_reads, intrinsic, nodes, tir
from .program import NEEDS_GUARDS, targets_of

_FP8_NAMES = {dtype.name for dtype in FP8} | {"float8_e4m3"}


def refuse_hazards(program: PrimFunc, target: Target) -> None:
    if len({buffer.data for buffer in program.buffer_map.values()}) < len(program.buffer_map):
        raise ValueError("TileLang makes one tensor of parameters that share a T.Tensor; call T.Tensor for each")
    if NEEDS_GUARDS in program.attrs and not guards_global_reads(program):
        raise ValueError(
            "tl.disable_safe_memory_legalize was set after PreshuffleOperand, whose copies rely on those guards; "
            "move it to T.annotate_pass_configs, where the pass sees it"
        )
    if targets_of(program) and (name := _split_under_a_matrix_move(program)):
        raise ValueError(
            f"{name}'s layout splits the 16 bytes that an emitter moves whole; annotate it before that use"
        )
    if targets_of(program) and _starts_early(program):
        raise ValueError(
            "TileLang lets a cluster kernel start before the one ahead of it has ended; "
            "call T.pdl_sync() before touching global memory"
        )
    for node in nodes(program.body):
        if isinstance(node, tir.BufferLoad | tir.BufferStore) and str(node.buffer.dtype) in _FP8_NAMES:
            require_native(target, as_dtype(str(node.buffer.dtype)))
        elif intrinsic(node) == "fill" and any(_is_in_tmem(inner) for inner in nodes(node)):
            raise ValueError("T.clear and T.fill do not take tensor memory; start a sum with mma(clear=...)")
        elif isinstance(node, tir.For) and int(node.annotations.get("num_stages", 0)) and _is_left_running(node):
            raise ValueError("T.Pipelined refills the tiles that mma still reads; end each iteration with wait(acc)")


def _split_under_a_matrix_move(program: PrimFunc) -> str | None:
    """The name of such a buffer. An emitter takes ldmatrix or stmatrix unless it sees the layout."""
    found = nodes(program.body)
    blocks = (node for node in found if isinstance(node, tir.SBlock))
    layouts = {data: layout for block in blocks for data, layout in block.annotations.get("layout_map", {}).items()}
    pointers = (node.args[2] for node in found if intrinsic(node) in ("ptx_ldmatrix", "ptx_stmatrix"))
    for buffer in {pointer.args[0].buffer for pointer in pointers if intrinsic(pointer) == "access_ptr"}:
        layout = layouts.get(buffer.data)
        is_its_own = layout is not None and list(map(int, layout.get_input_shape())) == list(map(int, buffer.shape))
        if is_its_own and not keeps_vectors(layout, buffer, VECTOR_BYTES // dtype_bytes(buffer.dtype)):
            return str(buffer.name)
    return None


def _starts_early(program: PrimFunc) -> bool:
    blocks = (node for node in nodes(program.body) if isinstance(node, tir.SBlock))
    clusters = (block for block in blocks if "cluster_dims" in block.annotations)
    return any("pdl_sync" not in map(intrinsic, nodes(block.body)) for block in clusters)


def _is_left_running(loop: Any) -> bool:
    running = False
    for node in nodes(loop.body):
        if intrinsic(node) in ("ptx_wgmma_ss", "ptx_wgmma_rs", "ptx_tcgen05_mma_ss"):
            running = True
        elif intrinsic(node) == "mbarrier_wait_parity" or (intrinsic(node) == "warpgroup_wait" and node.args[0] == 0):
            running = False
    return running


def _is_in_tmem(node: Any) -> bool:
    return isinstance(node, tir.BufferLoad) and node.buffer.scope() == "shared.tmem"
