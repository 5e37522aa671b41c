import re
from itertools import product

import pytest
import tilelang.language as T
import torch
from calls import assert_product, bits, native, poisoned, random
from cases import sampled
from pass_kernels import F16, F32, gemm
from tilelang import tvm

import tl_ext
from tl_ext.bench.reference import compare
from tl_ext.intrinsics.isa.dtypes import E4M3, FP32
from tl_ext.passes import AutoSwizzle, PreshuffleOperand, shuffle_argument

TARGETS = "sm_80", "sm_90a", "gfx942"
RAGGED, ODD, WHOLE = (100, 204, 208), (70, 77, 139), (128, 128, 256)
N, K = 20, 72


def preshuffled(program, target="sm_80"):
    return PreshuffleOperand("B", target=target)(tvm.IRModule({"main": program}))["main"]


def check_gemm(target, shape, dtype, transposed, **options):
    """Emulated for a named target, and otherwise on the GPU. Gives the source."""
    (m, n, k), dtype = shape, native(dtype)
    name = str(dtype).removeprefix("torch.")
    program = preshuffled(gemm(target, shape, name, transposed=transposed, **options), target)
    a, b = random(m, k, dtype=dtype), random(n, k, dtype=dtype)
    weight = b if transposed else b.T.contiguous()
    shuffled = shuffle_argument(program, "B", weight)
    assert torch.equal(bits(shuffled), bits(tl_ext.shuffle_weight(weight, is_transpose=transposed, target=target)))
    kernel, c = tl_ext.compile(program, target), poisoned(m, n, dtype=torch.int32 if name == "int8" else torch.float32)
    (kernel.emulate if target else kernel)(a, shuffled, c)
    if "float8" in name:  # T.gemm leaves the whole sum in the short accumulator.
        assert not compare(c, a, b.T, E4M3, FP32, fast_accum=True).wrong
    else:
        assert_product(c, a, b.T)
    return kernel.get_kernel_source()


def assert_wide_loads(source, target):
    """B moves only in 16-byte vectors, and on NVIDIA only by cp.async."""
    lines = [line for line in source.splitlines() if re.search(r"\bB(\[| \+)", line)]
    wanted = r"\*\((u?int4|fp8_e4_16_t)\*\)\(B \+" if target == "gfx942" else r"cp_async_gs(_conditional)?<16>"
    assert lines and all(re.search(wanted, line) for line in lines)


GEMMS = [
    case
    for case in product(TARGETS, (RAGGED, ODD, WHOLE), ("float16", "bfloat16", "int8", "fp8"), (True, False))
    if case[::2] != ("sm_80", "fp8") and (case[1] == RAGGED or case[2] == "float16")
]
ALWAYS = [("sm_90a", RAGGED, "float16", False), ("gfx942", RAGGED, "int8", True), ("sm_80", RAGGED, "bfloat16", True)]


@pytest.mark.parametrize(("target", "shape", "dtype", "transposed"), sampled(GEMMS, ALWAYS))
def test_gemm(target, shape, dtype, transposed):
    with tl_ext.emulation(target):
        assert_wide_loads(check_gemm(target, shape, dtype, transposed, sliced=dtype == "bfloat16"), target)


@pytest.mark.parametrize(("target", "transposed"), sampled(list(product(TARGETS, (True, False))), [("sm_90a", True)]))
def test_few_rows_and_tiles_of_several_panels(target, transposed):
    tile = (16, 64, 128) if transposed else (16, 128, 128)
    with tl_ext.emulation(target):
        assert_wide_loads(check_gemm(target, (16, 204, 712), "float16", transposed, tile=tile), target)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dtype", "transposed", "tile"),
    [
        ((16, 204, 712), "float16", True, (16, 64, 128)),
        (RAGGED, "bfloat16", True, (64, 64, 64)),
        (RAGGED, "float16", False, (64, 64, 64)),
        (RAGGED, "int8", True, (64, 64, 64)),
    ],
)
def test_gemm_on_a_gpu(shape, dtype, transposed, tile):
    with torch.device("cuda"):
        assert_wide_loads(check_gemm(None, shape, dtype, transposed, tile=tile), None)


def reader(body, shape=(N, K), dtype=F16):
    """`body(B, C)` fills C, which is larger than B."""

    @T.prim_func
    def main(B: T.Tensor(shape, dtype), C: T.Tensor((32, 128), F32)):
        with T.Kernel(1, threads=128):
            body(B, C)

    return main


@T.macro
def in_parallel(B, C):
    for i, j in T.Parallel(32, 128):
        C[i, j] = B[i, j]


@T.macro
def in_every_way(B, C):
    """Each way fills some rows. The last takes them from five rows higher."""
    tile, fragment, own = T.alloc_shared((2, 8, 128), F16), T.alloc_fragment((8, 128), F32), T.alloc_local((8,), F16)
    thread = T.get_thread_binding()
    for i in T.serial(5):
        C[i, thread] = B[i, thread]
    T.copy(B[5:8, 0:128], C[5:8, :])
    T.copy(B[8, 0], fragment)
    T.copy(fragment, C[8, 0])
    T.copy(B[15:23, 0:128], tile[1, :, :])
    for i, j in T.Parallel(7, 128):
        C[16 + i, j] = tile[1, i + 1, j]
    for i in T.serial(23, 32):
        if thread < 16:
            T.copy(B[i - 5, thread * 8 : thread * 8 + 8], own)
            for j in T.serial(8):
                C[i, thread * 8 + j] = own[j]


@T.macro
def unguarded(B, C):
    T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
    tile = T.alloc_shared((32, 128), F16)
    T.copy(B[0, 0], tile)
    T.copy(tile, C)


READS = list(product((in_parallel, in_every_way, unguarded), TARGETS))


@pytest.mark.parametrize(("body", "target"), sampled(READS, [(in_every_way, "sm_80"), (unguarded, "gfx942")]))
def test_other_reads_give_zeros_past_the_edges(body, target):
    program = preshuffled(reader(body), target)
    b, c = random(N, K, dtype=torch.float16), poisoned(32, 128, dtype=torch.float32)
    tl_ext.compile(program, target).emulate(shuffle_argument(program, "B", b), c)
    expected = torch.nn.functional.pad(b.float(), (0, 128 - K, 0, 32 - N))
    if body is in_every_way:
        expected[23:] = expected[18:27].clone()
    assert torch.equal(c, expected)


@T.macro
def written(B, C):
    B[0, 0] = C[0, 0]


@T.macro
def copied_into(B, C):
    T.copy(C[0:8, 0:8], B[0:8, 0:8])


@T.macro
def pointed_at(B, C):
    T.call_extern("handle", "consume", T.access_ptr(B[0, 0], "r"))


@T.macro
def pointed_at_by_name(B, C):
    address = T.address_of(B[0, 0])
    C[0, 0] = T.call_extern(F32, "consume", address)


@T.macro
def passed_bare(B, C):
    T.call_extern("handle", "consume", B.data)


@T.macro
def viewed(B, C):
    C[0, 0] = T.reshape(B, (N * K,))[3] + B[0, 0]


@T.macro
def from_the_end(B, C):
    C[0, 0] = B[-1 - T.get_thread_binding() % 2, 0]


@T.macro
def padded_with_ones(B, C):
    T.annotate_safe_value({B: 1})
    in_parallel(B, C)


@T.macro
def copied_asynchronously(B, C):
    T.async_copy(B[0, 0], T.alloc_shared((8, 64), F16))


@T.macro
def ignored(B, C):
    C[0, 0] = 0


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ((written,), "the kernel writes it"),
        ((copied_into,), "the kernel writes it"),
        ((pointed_at,), "its address goes to consume"),
        ((pointed_at_by_name,), "its address goes to consume"),
        ((passed_bare,), "its address goes to"),
        ((viewed,), "a view"),
        ((from_the_end,), "negative index"),
        ((padded_with_ones,), "safe_value"),
        ((copied_asynchronously,), "async_copy"),
        ((ignored,), "never reads it"),
        ((ignored, (N, K, 2)), "no matrix"),
        ((in_parallel, (T.dynamic("n"), K)), "symbolic"),
        ((in_parallel, (N, K), "int16"), "no preshuffled order for int16"),
    ],
)
def test_left_alone(arguments, why):
    program = reader(*arguments)
    tvm.ir.assert_structural_equal(preshuffled(program), program)
    (sentence,) = PreshuffleOperand("B", target="sm_80").explain(program)
    assert sentence.startswith("B is left alone") and why in sentence


def test_it_is_a_pass_and_a_second_run_changes_nothing():
    preshuffle, program = PreshuffleOperand("B", target="sm_80"), gemm("sm_80", transposed=False)
    assert isinstance(preshuffle, tvm.transform.Pass)
    module = tvm.IRModule({"main": program})
    twice = tvm.transform.Sequential([preshuffle, AutoSwizzle(target="sm_80"), preshuffle])(module)["main"]
    tvm.ir.assert_structural_equal(twice, preshuffle(program))
    assert module["main"].same_as(program)
    changed, turned = preshuffle.explain(module)
    assert "[200, 200] to [25, 7, 1, 1, 256]" in changed and turned.startswith("b_tile")
    assert "preshuffled already, for sm_80" in preshuffle.explain(twice)[0]


def test_a_module_may_hold_functions_without_the_parameter():
    module = tvm.IRModule({"first": gemm("sm_80"), "second": reader(in_parallel)})
    preshuffle = PreshuffleOperand("A", target="sm_80")
    tvm.ir.assert_structural_equal(preshuffle(module)["second"], module["second"])
    assert [sentence[:18] for sentence in preshuffle.explain(module)] == ["In first: A change", "In second: A is le"]


def test_no_target_is_the_emulated_one():
    with tl_ext.emulation("gfx942"):
        assert "gfx942" in PreshuffleOperand("B").explain(gemm(None))[0]


def test_refusals():
    plain, b = reader(in_parallel), random(N, K, dtype=torch.float16)
    program = preshuffled(plain)
    for error, message, call in [
        (ValueError, "no tensor parameter 'W'; use one of B, C", lambda: PreshuffleOperand("W", target="sm_80")(plain)),
        (TypeError, "by its name", lambda: PreshuffleOperand(1, target="sm_80")),
        (ValueError, "unsupported target", lambda: PreshuffleOperand("B", target="sm_70")),
        (TypeError, "IRModule or a PrimFunc", lambda: PreshuffleOperand("B", target="sm_80")(reader)),
        (TypeError, "takes a PrimFunc", lambda: shuffle_argument(tvm.IRModule({"main": program}), "B", b)),
        (ValueError, "use one of B, C", lambda: shuffle_argument(program, "W", b)),
        (ValueError, "takes B as it is", lambda: shuffle_argument(plain, "B", b)),
        (ValueError, r"shape \[20, 72\], not \[72, 20\]", lambda: shuffle_argument(program, "B", b.T)),
        (TypeError, "must be torch.float16", lambda: shuffle_argument(program, "B", b.float())),
        (TypeError, "torch tensor", lambda: shuffle_argument(program, "B", [1])),
        (ValueError, "shuffle_argument", lambda: tl_ext.compile(program, "sm_80").emulate(b, torch.empty(32, 128))),
    ]:
        with pytest.raises(error, match=message):
            call()
