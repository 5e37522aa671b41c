"""Every TileLang and TVM internal that the runtime uses. These move between releases."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, update_wrapper
from pathlib import Path
from typing import Any, TypeAlias
from zlib import crc32

import tilelang
import tilelang.language as T
import torch
from tilelang import tvm
from tilelang.autotuner.tuner import AutoTuneImpl as AutoTuneImpl
from tilelang.contrib import nvcc, rocm
from tilelang.engine.lower import extrac_params
from tilelang.env import TILELANG_TEMPLATE_PATH
from tilelang.jit import JITImpl as JITImpl
from tilelang.jit import JITKernel as JITKernel
from tilelang.jit import _merge_func_compile_args
from tilelang.jit.abi import prepare_tvm_ffi_callee_allocated_outputs
from tilelang.jit.adapter import TVMFFIKernelAdapter
from tilelang.language.eager.builder import Builder, _patch_prim_func_attrs
from tilelang.rocm.backend import hip_compile_flags
from tilelang.transform.pass_config import normalize_pass_configs
from tvm.script.ir_builder import IRBuilder

from ..intrinsics.isa import Target, target_named

PrimFunc: TypeAlias = Any
Node: TypeAlias = Any
"""A statement or an expression."""

tir = tvm.tirx
Analyzer = tvm.arith.Analyzer
Range = tvm.ir.Range
IRModule = tvm.IRModule
_FLAGS = "tl.device_compile_flags"
_CLUSTER = "tl_ext.cluster"
_OURS = "tl_ext.kernel"
_FLAG_VARIABLES = "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "HIPCC_COMPILE_FLAGS_APPEND"


class ModulePass(tvm.transform.ModulePass):  # type: ignore[misc]
    def __init__(self, name: str, transform: Callable[[Any], Any]) -> None:
        make, info = tvm.ir._ffi_transform_api.MakeModulePass, tvm.transform.PassInfo(0, name, [])
        self.__init_handle_by_constructor__(make, lambda module, _: transform(module), info)


def is_prim_func(program: object) -> bool:
    return isinstance(program, tir.PrimFunc)


def children(statement: Any) -> list[Any]:
    if isinstance(statement, tir.SeqStmt):
        return list(statement.seq)
    found = (getattr(statement, name, None) for name in ("body", "then_case", "else_case"))
    return [child for child in found if child is not None]


def statements(root: Node) -> Iterator[Node]:
    """In the order of the source, with each whole before its parts."""
    yield root
    for child in children(root):
        yield from statements(child)


def nodes(root: Node) -> list[Node]:
    """Each once, with the parts before their whole."""
    found: list[Node] = []
    tir.stmt_functor.post_order_visit(root, found.append)
    return found


def intrinsic(node: Node) -> str | None:
    """The name of the one that a node calls, without its namespace."""
    return str(node.op.name).rpartition(".")[2] if isinstance(node, tir.Call) and hasattr(node.op, "name") else None


def rewritten(program: PrimFunc, change: Callable[[Node], Node | None]) -> PrimFunc:
    """`change` gives a node's replacement, or None to keep it. It sees the parts before their whole."""
    return program.with_body(tir.stmt_functor.ir_transform(program.body, None, change))


def block_with(block: Node, **changes: Any) -> Node:
    fields = "iter_vars", "reads", "writes", "name_hint", "body", "init", "alloc_buffers", "match_buffers"
    return tir.SBlock(**{name: getattr(block, name) for name in (*fields, "annotations")} | changes)


def with_layout(program: PrimFunc, buffer: Any, layout: Any) -> PrimFunc:
    """As if the block that allocates the buffer had called `T.annotate_layout`."""

    def annotate(node: Node) -> Node | None:
        if not isinstance(node, tir.SBlock) or not any(map(buffer.same_as, node.alloc_buffers)):
            return None
        layouts = {**node.annotations.get("layout_map", {}), buffer.data: layout}
        return block_with(node, annotations={**node.annotations, "layout_map": layouts})

    return rewritten(program, annotate)


def prim_func(name: str, signature: Mapping[str, Any], body: Callable[..., None], configs: dict[str, Any]) -> PrimFunc:
    """`T.prim_func` for a signature that is data. Before bare addresses, any tensor names the GPU and stream."""

    def declared(kind: Any) -> Node:
        if not isinstance(kind, str):
            return kind
        return tir.Var("", tvm.ir.PointerType(tvm.ir.PrimType(kind[1:]), "global") if kind[0] == "*" else kind)

    with (builder := Builder()).prim_func(re.sub(r"\W", "_", name, flags=re.ASCII)):
        if any(isinstance(kind, str) for kind in signature.values()):
            builder.arg("Device", T.Tensor((T.dynamic("size"),), "uint8"))
        T.annotate_pass_configs(configs)
        body(**(arguments := {name: builder.arg(name, declared(kind)) for name, kind in signature.items()}))
        for argument in arguments.items():  # A macro renames what it assigns, and the emulator finds them by name.
            IRBuilder.name(*argument)
    return _patch_prim_func_attrs(builder.get(), builder).with_attr(_OURS, True)


def buffer_at(address: Node, shape: Sequence[Node], strides: Sequence[Node] | None = None) -> Any:
    """At a bare address. TileLang's own way would check a tensor's shape against it, or keep TMA from it."""
    dtype = address.type_annotation.element_type.dtype
    return tir.decl_buffer(tuple(shape), dtype, address.name, data=address, strides=strides, scope="global")


def guards_global_reads(program: PrimFunc) -> bool:
    """Whether TileLang will make a read past a tensor's edge give 0, as far as the program's own options say."""
    return not _configs(program).get("tl.disable_safe_memory_legalize")


def indexes_from_the_end(program: PrimFunc, buffer: Any) -> bool:
    """Whether TileLang will wrap one of the buffer's indices around, as it does those that it proves negative."""

    def reads(module: Any) -> list[Node]:
        return [n for n in nodes(module["main"].body) if isinstance(n, tir.BufferLoad) and n.buffer.same_as(buffer)]

    launched = tilelang.transform.MaterializeKernelLaunch(default_threads=128)(IRModule({"main": program}))
    return set(map(str, reads(launched))) != set(map(str, reads(tilelang.transform.LegalizeNegativeIndex()(launched))))


def substituted(expression: Any, values: Mapping[str, Any]) -> Any:
    """With constants for the variables of these names."""
    known = (variable for variable in tir.analysis.undefined_vars(expression) if variable.name in values)
    return tir.stmt_functor.substitute(expression, {v: tir.const(values[v.name], v.dtype) for v in known})


def torch_dtype(dtype: object) -> torch.dtype:
    found: torch.dtype = T.dtype(dtype).as_torch()
    return found


def dtype_bytes(dtype: object) -> int:
    """At least 1."""
    return int(tvm.DataType(dtype).itemsize)


@dataclass(frozen=True)
class Parameter:
    """A tensor's extents and strides are ints, or the text of a symbol. A scalar has no shape."""

    name: str
    dtype: torch.dtype | None
    shape: tuple[int | str, ...] | None
    strides: tuple[int | str, ...] = ()


def parameters(program: PrimFunc) -> tuple[list[Parameter], list[Parameter]]:
    """Those that a caller passes, and the tensors that the program allocates and returns."""

    def plain(values: Any) -> tuple[int | str, ...]:
        return tuple(int(value) if isinstance(value, tir.IntImm) else str(value) for value in values)

    found = []
    for variable in program.params:
        buffer = program.buffer_map.get(variable)
        if buffer is None or tvm.DataType(buffer.dtype).bits < 8:  # TileLang checks packed tensors itself.
            found.append(Parameter(variable.name if buffer is None else buffer.name, None, None))
        else:
            found.append(Parameter(buffer.name, torch_dtype(buffer.dtype), plain(buffer.shape), plain(buffer.strides)))
    returned = [found[int(index)] for index in program.attrs.get("tilelang_out_idx", ())]
    return [parameter for parameter in found if parameter not in returned], returned


@cache
def _target(target: Target, arch: str | None = None) -> Any:
    """The source is lowered for `target`, and built for the GPU's `arch` if that is a newer one."""
    if target.is_amd:
        return tvm.target.Target({"kind": "hip", "mcpu": target.name, "thread_warp_size": target.warp_size})
    code = {"code": [arch]} if arch and arch != target.arch else {}
    return tvm.target.Target({"kind": "cuda", "arch": target.name, **code})


@dataclass(frozen=True)
class Lowered:
    source: str
    host: PrimFunc
    kernels: dict[str, PrimFunc]
    configs: dict[str, Any]

    @property
    def flags(self) -> list[str]:
        """The program's own, for the device compiler."""
        return list(self.configs.get(_FLAGS, ()))

    @property
    def dynamic_shared_bytes(self) -> int:
        return max((int(kernel.attrs.get("dyn_shared_memory_buf", 0)) for kernel in self.kernels.values()), default=0)


def lower(program: PrimFunc, target: Target, before_guards: Callable[[PrimFunc], PrimFunc] | None = None) -> Lowered:
    """Needs no GPU and no compiler. `before_guards` rewrites the function once its tile operations are loops."""
    artifact = _artifact(program, _target(target), [_before_guards(before_guards)] if before_guards else [])
    (host,) = artifact.host_mod.functions.values()
    kernels = {name.name_hint: kernel for name, kernel in artifact.device_mod.functions.items()}
    return Lowered(artifact.kernel_source, host, kernels, _configs(program))


def _before_guards(rewrite: Callable[[PrimFunc], PrimFunc]) -> Any:
    """The pipeline takes no passes of ours, so an instrument changes its module in place."""

    @tvm.instrument.pass_instrument
    class Instrument:
        def run_before_pass(self, module: Any, info: Any) -> None:
            is_on = not tvm.transform.PassContext.current().config.get("tl.disable_safe_memory_legalize", False)
            if info.name == "tl.DecoupleTypeCast" and is_on:  # It parts a copy's load from its mask.
                for name, function in list(module.functions.items()):
                    module[name] = rewrite(function)

    return Instrument()


def cluster_of(blocks: Any) -> int:
    """The `cluster_dims` for so many blocks. They may be an argument that the kernel uses, unlike TileLang's."""
    if isinstance(blocks, int):
        return blocks
    T.func_attr({_CLUSTER: blocks.name})
    return 2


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


def export(program: PrimFunc, target: Target, arch: str, path: Path) -> None:
    """Builds the program, with the host code that launches it, into a shared library."""
    program, _ = _with_results(program, target)
    unused = f"-DTL_EXT_SETTINGS={crc32(repr(settings()).encode())}"  # TileLang's cache of binaries ignores them.
    flags = [*_listed(program.attrs.get("tilelang_compile_flags")), unused]
    if _OURS in program.attrs and not target.is_amd:  # Line tables would be three quarters of the file.
        flags.append("--ptxas-options=--suppress-debug-info")
    program = program.with_attr("tilelang_compile_flags", flags)
    options = {"enable_host_codegen": True, "enable_device_compile": True}
    _artifact(program, _target(target, arch), [_AddressesAsInts()], **options).rt_mod.export_library(str(path))


@tvm.instrument.pass_instrument
class _AddressesAsInts:
    """Makes the host code take our kernels' bare addresses as ints, which Python passes in a third of the time."""

    def run_before_pass(self, module: Any, info: Any) -> None:
        for name, host in list(module.functions.items()) if info.name == "tl.MakePackedAPI" else ():
            if _OURS in host.attrs:
                bare = (each for each in host.params if each.dtype == "handle" and each not in host.buffer_map)
                ints = {address: tir.Var(f"{address.name}_address", "int64") for address in bare}
                binds = (tir.Bind(address, tir.Cast("handle", value)) for address, value in ints.items())
                params, body = [ints.get(each, each) for each in host.params], [*binds, host.body]
                module[name] = tir.PrimFunc(params, tir.stmt_seq(*body), host.ret_type, host.buffer_map, host.attrs)


def load(path: Path) -> Callable[..., Any]:
    function: Callable[..., Any] = tvm.runtime.load_module(str(path))["main"]
    return function


def returning_results(function: Callable[..., Any], program: PrimFunc, target: Target) -> Callable[..., Any]:
    """What `load` gave for a user's program, called as TileLang's kernels are, on the GPU of its tensors."""
    program, results = _with_results(program, target)
    adapter = TVMFFIKernelAdapter(extrac_params(program), results, _target(target), program)
    adapter.executable = function
    return adapter.func  # type: ignore[no-any-return]


def _with_results(program: PrimFunc, target: Target) -> Any:
    """As TileLang builds it, and the indices of the tensors that it returns."""
    return prepare_tvm_ffi_callee_allocated_outputs(program, None, supports_callee_allocated_outputs=not target.is_amd)


def is_cacheable(ours: bool) -> bool:
    """Not if a callback edits the generated source. A user's program also follows TileLang's own switch."""
    is_edited = any(tvm.get_global_func(f"tilelang_callback_{kind}_postproc", True) for kind in ("cuda", "hip"))
    return not is_edited and (ours or tilelang.env.is_cache_enabled())


def settings() -> tuple[object, ...]:
    """Those of the environment that change a build."""
    return sorted(normalize_pass_configs(None).items()), *map(os.environ.get, _FLAG_VARIABLES)


def _artifact(program: PrimFunc, tvm_target: Any, instruments: Sequence[Any] = (), **options: bool) -> Any:
    _keep_freed_memory()
    if _OURS in program.attrs:
        instruments = *instruments, _DeclarationsStay()
    if _CLUSTER in program.attrs:
        instruments = *instruments, _RunTimeCluster(str(program.attrs[_CLUSTER]))
    try:
        context = tvm.transform.PassContext(opt_level=3, config=_configs(program), instruments=list(instruments))
    except AttributeError as error:
        raise ValueError(f"TileLang refuses the kernel's pass_configs: {str(error).split(' candidates')[0]}") from None
    with context, tvm_target:
        return tilelang.lower(program, target=tvm_target, **options)


@tvm.instrument.pass_instrument
class _DeclarationsStay:
    """Skips the pass that moves each next to its uses. It takes up to a third of the time."""

    def should_run(self, module: Any, info: Any) -> bool:
        return bool(info.name != "tl.PlanAndUpdateBufferAllocationLocation")


@cache
def _keep_freed_memory() -> None:
    """Lowering makes and frees hundreds of Z3 contexts, each with 16 MiB of tables, which glibc would hand back to the
    system every time. Once it has freed a larger block, it keeps that much.
    """
    bytes(31 * 2**20)


def _configs(program: PrimFunc) -> dict[str, Any]:
    """As a JITKernel lowers with them: its compile flags follow those among its configs."""
    _, configs, flags = _merge_func_compile_args(program, None, None, None)
    configs = normalize_pass_configs(configs)
    flags = _listed(configs.get(_FLAGS)) + _listed(flags)
    return {**configs, _FLAGS: flags} if flags else dict(configs)


def _listed(flags: Any) -> list[str]:
    return [flags] if isinstance(flags, str) else list(map(str, flags or ()))


def as_default(target: Target) -> Any:
    """A context in which TileLang's target "auto" is this one."""
    return _target(target)


def default_target() -> Target | None:
    """The one that TileLang's environment names."""
    return _named(tilelang.env.get_default_target())[1]


def own_target(kernel: Any, asked: Target | None) -> Target | None:
    """That of a jit function or a compiled kernel, or else the one asked for. They must agree."""
    kind, own = _named(kernel.target or "auto")
    if (kernel.execution_backend or tilelang.env.get_default_execution_backend()) == "cutedsl":
        raise ValueError("execution_backend='cutedsl' makes no CUDA source; leave it out")
    if asked and (own not in (None, asked) or kind not in ("auto", _target(asked).kind.name)):
        raise ValueError(
            f"the kernel's own target is {own or kind}, not {asked}; ask for its own, or make it again for {asked}"
        )
    return own or asked


def _named(target: Any) -> tuple[str, Target | None]:
    """The kind of one of TileLang's targets, and our target if it names an architecture."""
    if isinstance(target, tvm.target.Target):
        target = target.export()
    options = {"kind": target.strip()} if isinstance(target, str) else dict(target)
    kind, name = str(options.get("kind")), options.get("arch") or options.get("mcpu")
    if kind not in ("auto", "cuda", "hip"):
        example = {"kind": "cuda", "arch": "sm_80"}
        raise ValueError(f"the kernel's target is {kind!r}; use 'cuda', 'hip', or one such as {example}")
    if not name:
        return kind, None
    found = target_named(str(name).partition(":")[0] if kind == "hip" else str(name).removesuffix("a"))
    usual = _target(found).export()
    for option in options.keys() - {"arch", "mcpu", "code", "host", "mtriple", "tag"}:
        if str(options[option]) != str(usual.get(option)):
            raise ValueError(f"the kernel's target has {option}={options[option]}, which tl-ext cannot set; remove it")
    return kind, found


def tracer(jit: Any) -> Callable[..., PrimFunc]:
    """A function of the jit's arguments, which gives its program with its settings."""
    if jit.func.tensor_args:
        raise TypeError(
            f"{jit.func.__name__} takes tensors, in TileLang's eager style; "
            f"pass the kernel that {jit.func.__name__}.compile(*tensors) returns, or a function that returns it"
        )

    def trace(*arguments: Any, **keywords: Any) -> PrimFunc:
        # It caches by the arguments alone, so what we trace for one target must not stay in it.
        program = replace(jit, func=replace(jit.func), target=None).get_tir(*arguments, **keywords)
        settings = _merge_func_compile_args(program, jit.out_idx, jit.pass_configs, jit.compile_flags)
        return _with_settings(program, *settings)

    return update_wrapper(trace, jit.func.orig_func)


def program_in(compiled: Any) -> PrimFunc:
    """With the settings that it was built with, which include the program's own."""
    return _with_settings(compiled.prim_func, compiled.out_idx or None, compiled.pass_configs, compiled.compile_flags)


def _with_settings(program: PrimFunc, out_idx: Any, configs: Any, flags: Any) -> PrimFunc:
    """As if it had annotated them itself."""
    program, _ = prepare_tvm_ffi_callee_allocated_outputs(program, out_idx)
    settings = {"tilelang_pass_configs": normalize_pass_configs(configs), "tilelang_compile_flags": _listed(flags)}
    return program.with_attr(settings)


def nvcc_options(lowered: Lowered) -> list[str]:
    flags = lowered.flags + ["--use_fast_math"] * bool(lowered.configs.get("tl.enable_fast_math"))
    if (level := lowered.configs.get("tl.ptxas_register_usage_level")) is not None:
        flags.append(f"--ptxas-options=--register-usage-level={int(level)}")
    return list(nvcc.default_compile_options(flags))


def hipcc_options(lowered: Lowered) -> list[str]:
    return ["-std=c++17", f"-I{TILELANG_TEMPLATE_PATH}", *hip_compile_flags(lowered.flags)]


def find_nvcc() -> str | None:
    """The one that TileLang builds with."""
    return _found(nvcc.get_nvcc_compiler)


def find_hipcc() -> str | None:
    """Likewise."""
    return _found(rocm.find_hipcc)


def _found(find: Callable[[], str]) -> str | None:
    try:
        path = find()
    except RuntimeError:
        return None
    return path if Path(path).is_file() else None
