"""Every TileLang and TVM internal that the emitters use. These move between releases."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, ParamSpec, TypeAlias

import tilelang
import tilelang.language as T
from tilelang import tvm
from tilelang.language.eager.builder import Builder
from tilelang.language.frame import get_let_value, has_let_value
from tvm.script.ir_builder import IRBuilder

Buffer: TypeAlias = Any
Expr: TypeAlias = Any

IS_OLDEST = tilelang.__version__.startswith("0.1.12")
"""Whether this is the release that vLLM and SGLang pin."""

_P = ParamSpec("_P")
_tir = tvm.tirx
_TARGET_NOTE = "tl_ext.target."
_BASICS = """
#ifdef __HIP__
#include <tl_templates/hip/common.h>
#else
#include <tl_templates/cuda/common.h>
#endif
"""
"""TileLang 0.1.12 puts imported sources ahead of its own includes, and no line break between them."""


def _allow_python_loops() -> None:
    """Lets a kernel's `for` run over a list, a tuple or an iterator, which TileLang 0.1.12 refuses.

    It has to reach users' kernels, for `at_width`. Those that TileLang accepted are traced as before.
    """
    device_loop = Builder.ctx_for

    def loop(builder: Any, over: Any) -> Iterator[Any]:
        in_python = isinstance(over, list | tuple | Iterator)
        (loops := vars(builder).setdefault("tl_ext_loops", [])).append((len(builder.frames), in_python))
        if in_python:
            live = {name: frame for name, frame in builder.name_inside_frame.items() if frame in builder.frames}
            for value in over:
                builder.name_inside_frame = dict(live)  # Or it objects to names that an earlier loop or turn assigned.
                yield value
        else:
            yield from device_loop(builder, over)
        loops.pop()

    def guarded(leave: Callable[[Any], None]) -> Callable[[Any], None]:
        def checked(builder: Any) -> None:
            depth, in_python = (vars(builder).get("tl_ext_loops") or [(0, False)])[-1]
            if in_python and not any(type(frame).__name__ == "WhileFrame" for frame in builder.frames[depth:]):
                raise NotImplementedError("break and continue in a loop over Python's values need TileLang 0.1.16")
            leave(builder)

        return checked

    Builder.ctx_for = loop
    Builder.ctx_break, Builder.ctx_continue = guarded(Builder.ctx_break), guarded(Builder.ctx_continue)


if IS_OLDEST:
    _allow_python_loops()


def python_range(*bounds: int) -> list[int]:
    """Ints for a macro to repeat its code with. There TileLang 0.1.12 takes any `range` for a loop on the device."""
    return list(range(*bounds))


def macro_method(function: Callable[_P, None]) -> Callable[_P, None]:
    """`T.macro` for a method. TileLang's macros are objects, which do not bind `self`."""
    macro = T.macro(function)
    return wraps(function)(lambda *arguments, **options: macro(*arguments, **options))


@T.macro
def called_apart(function: Callable[[], Any]) -> Any:
    """For a kernel's lambda. TileLang would mistake a parameter for the variable of a loop that has ended."""
    return function()


def each(loop: Any) -> Iterator[Expr]:
    """A loop such as `T.serial`, for a generator that a macro's `for` then runs."""
    yield from Builder.current().ctx_for(loop)


def branches(value: Expr, choices: Sequence[int]) -> Iterator[int]:
    """A branch for each of the ascending `choices`. That of the least which reaches the value runs, or the last."""
    if len(choices) == 1:
        yield choices[0]
        return
    builder, half = Builder.current(), len(choices) // 2
    for condition in builder.ctx_if(value <= choices[half - 1]):
        for _ in builder.ctx_then(condition):
            yield from branches(value, choices[:half])
        for _ in builder.ctx_else(condition):
            yield from branches(value, choices[half:])


def alloc_barriers(counts: Sequence[Expr]) -> Buffer:
    """As `T.alloc_barrier`, whose counts must be constants."""
    barriers = T.sblock_alloc_buffer((len(counts),), "uint64", scope="shared.barrier")
    T.sblock_attr({"barrier_init": {barriers.data: [T.int32(0) + count for count in counts]}})
    return barriers


def call(name: str, *arguments: Expr) -> None:
    """Emits one of TileLang's intrinsics that has no function on `T`."""
    T.evaluate(T.call_intrin("handle", _tir.op.Op.get(f"tl.{name}"), *arguments))


def tvm_mfma(*arguments: Expr, dtype: str) -> Expr:
    """TileLang's function of this name, which moves between its modules."""
    return T.call_intrin(dtype, _tir.op.Op.get("tl.tvm_mfma"), *arguments)


def thread_extents() -> list[int]:
    """Those of the kernel being built, along x, y and z."""
    return list(map(int, T.KernelLaunchFrame.Current().get_thread_extents()))


class Region(NamedTuple):
    buffer: Buffer
    origin: list[Expr]
    extents: list[Expr] | None


def unpack(source: object) -> Region | None:
    """Takes `buffer`, `buffer[a:b, c:d]` or, with no extents, `buffer[a, c]`."""
    if isinstance(source, _tir.Var) and has_let_value(source):
        source = get_let_value(source)
    if isinstance(source, _tir.Buffer):
        return Region(source, [0] * len(source.shape), list(source.shape))
    if isinstance(source, _tir.BufferRegion):
        return Region(source.buffer, [r.min for r in source.region], [r.extent for r in source.region])
    if isinstance(source, _tir.BufferLoad):
        return Region(source.buffer, list(source.indices), None)
    return None


def is_buffer(source: object) -> bool:
    """A whole one, and no slice or element."""
    return isinstance(source, _tir.Buffer)


def is_local(source: object) -> bool:
    """A whole array in each thread's registers, and no fragment."""
    return isinstance(source, _tir.Buffer) and source.scope() == "local"


def _inlined(value: Expr) -> Expr:
    """The expression with what its variables were assigned."""
    assigned: dict[Expr, Expr] = {}

    def note(node: object) -> None:
        if isinstance(node, _tir.Var) and has_let_value(node):
            assigned[node] = _inlined(get_let_value(node))

    _tir.stmt_functor.post_order_visit(value, note)
    return _tir.stmt_functor.substitute(value, assigned) if assigned else value


def constant(value: Expr) -> int | None:
    """The value of an expression, if it has just one."""
    if isinstance(value, int):
        return value
    simple = tvm.arith.Analyzer().simplify(_inlined(value))
    return int(simple.value) if isinstance(simple, _tir.IntImm) else None


def is_multiple(value: Expr, factor: int) -> bool:
    """Whether that can be proved."""
    return constant(value % factor) == 0


def is_at_most(value: Expr, most: int) -> bool:
    """Likewise."""
    return value <= most if isinstance(value, int) else bool(tvm.arith.Analyzer().can_prove(_inlined(value) <= most))


def itemsize(buffer: Buffer) -> int:
    return int(tvm.DataType(buffer.dtype).bits) // 8


def as_vectors(buffer: Buffer, width: int) -> Buffer:
    """The same global memory, as rows of this width."""
    return _tir.decl_buffer((T.int64(2**32), width), buffer.dtype, buffer.name, data=buffer.data, scope="global")


def _word_at(registers: Buffer, at: Expr) -> Expr:
    count = 4 // itemsize(registers)
    return _tir.Ramp(at, 1, count) if count > 1 else at


def word(registers: Buffer, at: Expr) -> Expr:
    """The 32 bits of a local array that start at an element."""
    return T.reinterpret(registers[_word_at(registers, at)], "int32")


def set_word(registers: Buffer, at: Expr, value: Expr) -> None:
    index = _word_at(registers, at)
    T.buffer_store(registers, T.reinterpret(value, registers[index].dtype), [index])


def set_pair(registers: Buffer, at: Expr, pair: Expr) -> None:
    """Converts a vector of two to the array's dtype, by way of fp32 if that differs."""
    index = _tir.Ramp(at, 1, 2)
    if pair.dtype != registers[index].dtype:
        pair = T.cast(T.cast(pair, "float32x2"), registers[index].dtype)
    T.buffer_store(registers, pair, [index])


def fence(registers: Buffer, elements: int) -> None:
    """Keeps the compiler from moving accesses to these registers across an asynchronous instruction's start or end."""
    T.warpgroup_fence_operand(registers, num_regs=elements * itemsize(registers) // 4)


def keep_threads_in_place() -> None:
    """Stops TileLang from putting a producer warp ahead of the kernel's threads, by saying that it has its own roles.

    A fragment with an annotated layout would stay behind on the old threads, and loops over it would do nothing.
    """
    with T.attr(0, "warp_specialize", 1):
        T.evaluate(0)


def import_source(source: str) -> None:
    """As `T.import_source`, which a kernel can call only once, and that call is the user's."""
    with T.attr(0, "pragma_import_c", f"{_BASICS}{source}\n" if IS_OLDEST else source):
        T.evaluate(T.call_extern("handle", "(void)", 0))  # An empty body would be dropped, and the source with it.


def note_target(name: str) -> None:
    """Records in the kernel being built that it holds instructions of this target."""
    T.sblock_attr({_TARGET_NOTE + name: 1})


def noted_targets(program: Any) -> list[str]:
    names: list[str] = []

    def visit(node: Any) -> bool:
        keys = map(str, node.annotations) if isinstance(node, _tir.SBlock) else ()
        names.extend(key.removeprefix(_TARGET_NOTE) for key in keys if key.startswith(_TARGET_NOTE))
        return isinstance(node, _tir.Stmt)

    _tir.stmt_functor.pre_order_visit(program.body, visit)
    return names


def enclosing_architecture(target: object = None) -> str | None:
    """The name in a TVM target, or in the one that encloses this call."""
    target = target or tvm.target.Target.current(allow_none=True)
    if not isinstance(target, tvm.target.Target):
        return None
    return str(target.attrs.get("mcpu") or target.attrs.get("arch") or target.kind.name)


def active_warps(warp_size: int) -> list[int]:
    """The warps that reach the statement being built, as far as the enclosing conditions on the thread index say."""
    frames, thread = list(IRBuilder.current().frames), T.get_thread_binding()
    branches = [(_inlined(f.condition), type(g).__name__) for f, g in pairwise(frames) if hasattr(f, "then_stmts")]

    def reaches(lane: int) -> bool:
        at = {thread: T.cast(lane, thread.dtype)}
        return all(
            constant(_tir.stmt_functor.substitute(condition, at)) != (branch == "ElseFrame")
            for condition, branch in branches
        )

    return [first // warp_size for first in range(0, thread_extents()[0], warp_size) if reaches(first)]


def in_a_loop() -> bool:
    """Whether the statement being built is, within its kernel."""
    kinds = [type(frame).__name__ for frame in IRBuilder.current().frames]
    return "ForFrame" in kinds[kinds.index("SBlockFrame") :] or "WhileFrame" in kinds


def in_a_branch() -> bool:
    """Whether the statement being built is under an `if`."""
    return any(hasattr(frame, "then_stmts") for frame in IRBuilder.current().frames)


def cluster_size() -> int:
    """The blocks in a cluster of the kernel being built."""
    notes = (getattr(frame, "annotations", None) or {} for frame in IRBuilder.current().frames)
    return prod(int(size) for note in notes for size in note.get("cluster_dims", ()))


def is_first(use: str) -> bool:
    """Whether the kernel being built asks for the first time."""
    notes = [getattr(frame, "annotations", None) or {} for frame in IRBuilder.current().frames]
    T.sblock_attr({f"tl_ext.{use}": 1})
    return not any(f"tl_ext.{use}" in note for note in notes)


def remembered(what: str) -> dict[Any, Any]:
    """A table that lasts as long as the program being built."""
    return vars(Builder.current()).setdefault(f"tl_ext_{what}", {})  # type: ignore[no-any-return]


def annotated_layout(buffer: Buffer) -> Any:
    """The one that the buffer has been given so far, if any."""
    notes = (getattr(frame, "annotations", None) or {} for frame in IRBuilder.current().frames)
    return next(filter(None, (note.get("layout_map", {}).get(buffer.data) for note in notes)), None)


def offset_under(layout: Any) -> Callable[[Sequence[int]], int]:
    """From an element's indices to its place."""
    sizes = [int(size) for size in layout.get_output_shape()]
    return lambda at: sum(int(i) * prod(sizes[axis + 1 :]) for axis, i in enumerate(layout.map_forward_index(at)))


def annotated_registers(fragment: Buffer) -> tuple[int, int, Callable[[Expr, Expr], Expr]] | None:
    """If a fragment has been given a layout: its threads, the registers of each, and what a register holds."""
    layout = annotated_layout(fragment)
    if not isinstance(layout, T.Fragment):
        return None
    sizes, inverse = [int(size) for size in layout.get_output_shape()], layout.inverse()

    def element(thread: Expr, register: Expr) -> Expr:
        indices = inverse.map_forward_index([*unravel(register, sizes), thread])
        return fragment[tuple(indices)[: len(fragment.shape)]]  # A last index numbers the replicas.

    return int(layout.get_thread_size()), prod(sizes), element


def reads_fragments(expression: Callable[[], Expr]) -> bool:
    """Whether a function or a macro does. It is traced in a branch that never runs."""
    loads: list[Any] = []
    with T.If(T.bool(False)), T.Then() as branch:
        T.evaluate(called_apart(expression))
        for statement in branch.stmts:
            _tir.stmt_functor.post_order_visit(statement, loads.append)
    return any(isinstance(node, _tir.BufferLoad) and node.buffer.scope() == "local.fragment" for node in loads)


def unravel(offset: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(offset // prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def mention(buffer: Buffer) -> None:
    """Does nothing, but counts as a read for TileLang's pipelines and barriers."""
    T.evaluate(T.access_ptr(buffer, "r"))


def named(name: str, buffer: Buffer) -> Buffer:
    """Names a buffer in the generated source. TileLang does that only for those that a macro assigns."""
    return IRBuilder.name(name, buffer)


def meet(barrier: Expr, threads: int) -> Expr:
    """As `T.sync_threads`, whose barrier must be a constant."""
    return T.call_extern("handle", "tl::__sync_thread_partial", barrier, threads)


def held(name: str, value: Expr) -> Expr:
    """A variable with this value. TileLang would copy an assigned expression into each use, and simplify it there."""
    if isinstance(value, int):
        return value
    variable = named(name, T.alloc_var(value.dtype))
    T.buffer_store(variable, value, [0])
    return variable[0]


def uniform(name: str, value: Expr) -> Expr:
    """The first lane's value. After a shuffle ptxas knows that a warp's lanes agree.

    Only where it knows that of all the branches around a wgmma does it keep the descriptors in uniform registers.
    """
    return held(name, T.shfl_sync(value, 0))


def quotient(number: Expr, by: Expr) -> Expr:
    """Of values that are not negative. TileLang cannot prove that of run-time ones, and would test their signs."""
    return number // by if isinstance(by, int) else T.truncdiv(number, by)


def divide(number: Expr, by: Expr) -> tuple[Expr, Expr]:
    """Likewise, `divmod`."""
    if isinstance(by, int):
        return number // by, number % by
    return held("quotient", T.truncdiv(number, by)), held("rest", T.truncmod(number, by))


def least(a: Expr, b: Expr) -> Expr:
    """An int, if both are."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else T.min(a, b)


def select(condition: Expr, if_so: Expr, if_not: Expr) -> Expr:
    """With no code, if the condition is a bool."""
    return (if_so if condition else if_not) if isinstance(condition, bool) else T.Select(condition, if_so, if_not)


def parameter_count(function: Any) -> int:
    """Of a macro or a plain function."""
    return len(inspect.signature(getattr(function, "orig_func", function)).parameters)
