"""Traces the package's own kernels, and adapts TileLang's passes to them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tilelang.language.eager.builder import Builder, _patch_prim_func_attrs
from tvm.script.ir_builder import IRBuilder

from ...intrinsics.emit._tilelang import IS_OLDEST
from .ir import Node, PrimFunc, dtype_bytes, intrinsic, nodes, rewritten, tir

_MISSING_CONFIGS = ["arith.z3_rlimit"] if IS_OLDEST else []
"""They only shorten a build."""
_CLUSTER = "tl_ext.cluster"
_OURS = "tl_ext.kernel"


def prim_func(name: str, signature: Mapping[str, Any], body: Callable[..., None], configs: dict[str, Any]) -> PrimFunc:
    """`T.prim_func` for a signature that is data. Before bare addresses, any tensor names the GPU and stream."""

    def declared(kind: Any) -> Node:
        if not isinstance(kind, str):
            return kind
        return tir.Var("", tvm.ir.PointerType(tvm.ir.PrimType(kind[1:]), "global") if kind[0] == "*" else kind)

    with (builder := Builder()).prim_func(re.sub(r"\W", "_", name, flags=re.ASCII)):
        if any(isinstance(kind, str) for kind in signature.values()):
            builder.arg("Device", T.Tensor((T.dynamic("size"),), "uint8"))
        T.annotate_pass_configs({key: value for key, value in configs.items() if key not in _MISSING_CONFIGS})
        body(**(arguments := {name: builder.arg(name, declared(kind)) for name, kind in signature.items()}))
        for argument in arguments.items():  # A macro renames what it assigns, and the emulator finds them by name.
            IRBuilder.name(*argument)
    return _patch_prim_func_attrs(builder.get(), builder).with_attr(_OURS, True)


def is_ours(program: PrimFunc) -> bool:
    return _OURS in program.attrs


def buffer_at(address: Node, shape: Sequence[Node], strides: Sequence[Node] | None = None) -> Any:
    """At a bare address. TileLang's own way would check a tensor's shape against it, or keep TMA from it."""
    dtype = address.type_annotation.element_type.dtype
    return tir.decl_buffer(tuple(shape), dtype, address.name, data=address, strides=strides, scope="global")


def itemsize_at(address: Node) -> int:
    return dtype_bytes(address.type_annotation.element_type.dtype)


def cluster_of(blocks: Any) -> int:
    """The `cluster_dims` for so many blocks. They may be an argument that the kernel uses, unlike TileLang's."""
    if isinstance(blocks, int):
        return blocks
    T.func_attr({_CLUSTER: blocks.name})
    return 2


def instruments_for(program: PrimFunc) -> Iterator[Any]:
    """Those that every lowering of it needs."""
    if is_ours(program):
        yield _Skip("tl.PlanAndUpdateBufferAllocationLocation")  # It takes up to a third of the time.
        yield _Skip("tl.InjectFenceProxy")  # They have those that they need, and it cannot tell buffers apart.
    if IS_OLDEST:
        yield from [_KeepWordsWhole()] if is_ours(program) else (_BoundSwizzles(), _PointAtFirstStage())
    if _CLUSTER in program.attrs:
        yield _RunTimeCluster(str(program.attrs[_CLUSTER]))


@tvm.instrument.pass_instrument
class _Skip:
    def __init__(self, name: str) -> None:
        self.skipped = name

    def should_run(self, module: Any, info: Any) -> bool:
        return bool(info.name != self.skipped)


@tvm.instrument.pass_instrument
class _RunTimeCluster:
    """Puts that argument in the launch, in the constant's place."""

    def __init__(self, name: str) -> None:
        self.argument = name

    def run_after_pass(self, module: Any, info: Any) -> None:
        def launch(node: Node) -> Node | None:
            if intrinsic(node) != "tvm_call_packed" or node.args[0].value not in counts:
                return None
            arguments = list(node.args)
            arguments[1 + counts[node.args[0].value]] = next(
                a for a in arguments if getattr(a, "name", "") == self.argument
            )
            return tir.Call(node.dtype, node.op, arguments)

        if info.name == "tl.LowerDeviceKernelLaunch":
            functions = dict(module.functions.items())
            counts = {name.name_hint: len(f.params) for name, f in functions.items() if "cluster_dims" in f.attrs}
            for name, function in functions.items():
                if name.name_hint not in counts:
                    module[name] = rewritten(function, launch)


@tvm.instrument.pass_instrument
class _KeepWordsWhole:
    """Spells as integers what nvcc would take apart and join again with TileLang 0.1.12's vectors of fp8 and bf16."""

    def run_after_pass(self, module: Any, info: Any) -> None:
        for name, function in list(module.functions.items()) if info.name == "tl.LowerDeviceKernelLaunch" else ():
            if function.attrs["target"].kind.name == "cuda":
                module[name] = rewritten(function, _in_words)


def _in_words(node: Node) -> Node | None:
    def of(dtype: str, buffer: Any) -> Any:
        return tir.decl_buffer(buffer.shape, dtype, buffer.name, data=buffer.data, scope=buffer.scope())

    if isinstance(node, tir.Cast) and (node.value.dtype, node.dtype) == ("bfloat16x2", "float32x2"):
        bits = T.reinterpret(node.value, "uint32")
        return tir.Shuffle([T.reinterpret(x, "float32") for x in (bits << 16, bits & T.uint32(0xFFFF0000))], [0, 1])
    if not (isinstance(node, tir.BufferStore) and _is_run_of_fp8(node)):
        return None
    if isinstance(node.value, tir.BufferLoad) and _is_run_of_fp8(node.value):
        value = tir.BufferLoad(of("uint8", node.value.buffer), node.value.indices)
        return tir.BufferStore(of("uint8", node.buffer), value, node.indices)
    if isinstance(node.value, tir.Cast) and node.value.dtype.lanes == 2:
        pair = T.reinterpret(node.value, "uint16")
        return tir.BufferStore(of("uint16", node.buffer), pair, [node.indices[0].base // 2])
    return None


def _is_run_of_fp8(access: Node) -> bool:
    index, dtype = access.indices[0], access.buffer.dtype
    return str(dtype).startswith("float8") and dtype.lanes == 1 and isinstance(index, tir.Ramp) and index.stride == 1


@tvm.instrument.pass_instrument
class _BoundSwizzles:
    """While TileLang 0.1.12 places barriers, clamps each XOR in a pointer. Over a loop it finds no range, and fails."""

    most = 2**20

    def run_before_pass(self, module: Any, info: Any) -> None:
        def clamp(node: Node) -> Node | None:
            is_swizzle = intrinsic(node) == "bitwise_xor" and node.dtype == "int32"
            return tir.Min(tir.Max(node, 0), self.most) if is_swizzle else None

        def pointer(node: Node) -> Node | None:
            is_pointer = intrinsic(node) == "tvm_access_ptr"
            return tir.stmt_functor.ir_transform(tir.Evaluate(node), None, clamp).value if is_pointer else None

        self._rewrite(module, info, pointer)

    def run_after_pass(self, module: Any, info: Any) -> None:
        def unclamp(node: Node) -> Node | None:
            if not (isinstance(node, tir.Min) and isinstance(node.a, tir.Max) and isinstance(node.b, tir.IntImm)):
                return None
            return node.a.a if node.b.value == self.most and intrinsic(node.a.a) == "bitwise_xor" else None

        self._rewrite(module, info, unclamp)

    def _rewrite(self, module: Any, info: Any, change: Callable[[Node], Node | None]) -> None:
        for name, function in list(module.functions.items()) if info.name == "tl.ThreadSync" else ():
            module[name] = rewritten(function, change)


@tvm.instrument.pass_instrument
class _PointAtFirstStage:
    """When TileLang 0.1.12 gives a pipelined tile its stages, a pointer to it outside the loop keeps the old shape."""

    def run_after_pass(self, module: Any, info: Any) -> None:
        def pointer(node: Node) -> Node | None:
            if intrinsic(node) != "access_ptr" or not isinstance(load := node.args[0], tir.BufferLoad):
                return None
            staged, old = allocated.get(load.buffer.data), load.buffer
            if staged is None or staged.dtype != old.dtype or list(staged.shape)[1:] != list(old.shape):
                return None
            return tir.Call(node.dtype, node.op, [tir.BufferLoad(staged, [0, *load.indices]), *list(node.args)[1:]])

        for name, function in list(module.functions.items()) if info.name == "tl.InjectSoftwarePipeline" else ():
            blocks = (node for node in nodes(function.body) if isinstance(node, tir.SBlock))
            allocated = {buffer.data: buffer for block in blocks for buffer in block.alloc_buffers}
            module[name] = rewritten(function, pointer)


@tvm.instrument.pass_instrument
class AddressesAsInts:
    """Makes the host code take our kernels' bare addresses as ints, which Python passes in a third of the time."""

    def run_before_pass(self, module: Any, info: Any) -> None:
        for name, host in list(module.functions.items()) if info.name == "tl.MakePackedAPI" else ():
            if is_ours(host):
                bare = (each for each in host.params if each.dtype == "handle" and each not in host.buffer_map)
                ints = {address: tir.Var(f"{address.name}_address", "int64") for address in bare}
                binds = (tir.Bind(address, tir.Cast("handle", value)) for address, value in ints.items())
                params, body = [ints.get(each, each) for each in host.params], [*binds, host.body]
                module[name] = tir.PrimFunc(params, tir.stmt_seq(*body), host.ret_type, host.buffer_map, host.attrs)
