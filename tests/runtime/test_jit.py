"""Kernels in TileLang's other forms keep their settings."""

from functools import partial

import pytest
import tilelang
import tilelang.language as T
import torch
from tilelang import PassConfigKey

import tl_ext
from tl_ext.passes import PreshuffleOperand

NO_SYNC = "tl.disable_thread_storage_sync"
SM_80 = {"kind": "cuda", "arch": "sm_80"}


def rotation(size=64, configs=()):
    own = dict(configs)

    @T.prim_func
    def main(X: T.Tensor((size,), "float32"), Y: T.Tensor((size,), "float32")):
        T.annotate_pass_configs(own)
        with T.Kernel(1, threads=size):
            i, line = T.get_thread_binding(), T.alloc_shared((size,), "float32")
            line[i] = X[i]
            Y[i] = line[(i + 32) % size]

    return main


def shifted(header=""):
    @T.prim_func
    def main(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float32")):
        T.annotate_compile_flags(["-DSHIFT=1"])
        with T.Kernel(1, threads=32):
            T.import_source(f"{header}\n#ifndef SHIFT\n#define SHIFT 0\n#endif\n#define MOVED(x) ((x) + SHIFT)\n")
            i = T.get_thread_binding()
            Y[i] = T.call_extern("float32", "MOVED", X[i])

    return main


def jit(function=rotation, **settings):
    return tilelang.jit(**settings)(function)


def racy(**settings):
    return jit(pass_configs={NO_SYNC: True}, **settings)


@pytest.mark.parametrize(
    ("configs", "own", "has_barrier"),
    [
        ({PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}, {NO_SYNC: False}, False),
        ({NO_SYNC: False}, {PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}, True),
        (
            {"tl.config_index_bitwidth": 64, "tl.Simplify": {"enable_simplify_let_inline": False}},
            {NO_SYNC: True},
            False,
        ),
    ],
)
def test_the_source_is_tilelangs(configs, own, has_barrier):
    factory = partial(jit(pass_configs=configs, out_idx=-1, target=SM_80), 64, configs=tuple(own.items()))
    theirs = factory().get_kernel_source()
    assert ("__syncthreads" in theirs) == has_barrier
    assert tl_ext.compile(factory).get_kernel_source() == tl_ext.compile(factory()).get_kernel_source() == theirs


@pytest.mark.parametrize(
    "form",
    [racy, lambda: partial(racy(), size=64), lambda: racy(target=SM_80)()],
    ids=["jit", "partial", "compiled"],
)
def test_every_form_is_checked_with_its_settings(form):
    assert "race" in {fault.kind for fault in tl_ext.check(form(), "sm_80").faults}


def compiled(size):
    return racy()(size)


@pytest.mark.parametrize("name", ["racy", "compiled"])
def test_the_command_calls_a_function_that_gives_a_kernel(command, name):
    status, out, _ = command(f"check {__file__}:{name} --target sm_80 --arg size=64")
    assert status == 1 and "fault: race" in out


def test_results_and_the_kernels_own_target():
    kernel, x = tl_ext.compile(jit(out_idx=[1], target={"kind": "hip", "mcpu": "gfx942"})), torch.randn(64)
    assert "hip" in kernel.get_kernel_source()
    assert torch.equal(kernel.emulate(x), x.roll(32))


def test_a_jit_function_remembers_no_target_of_ours():
    def matmul():
        return tl_ext.tl_matmul(16, 16, 32, "float16", "float32", "float32")

    factory = jit(matmul, out_idx=-1)
    assert "mfma" in tl_ext.compile(factory, "gfx942").get_kernel_source()
    assert not tl_ext.probe(factory, "sm_80").patterns


def test_macros_reach_the_emulator_in_tilelangs_order():
    settings = {
        "pass_configs": {"tl.device_compile_flags": "-USHIFT"},
        "compile_flags": ["-O3 -U SHIFT", "-DA,SHIFT=5"],
    }
    x = torch.randn(32)
    assert torch.equal(tl_ext.compile(jit(shifted, out_idx=1, **settings), "sm_80").emulate(x), x + 5)


def test_a_changed_header_is_read_again(tmp_path):
    factory, x = jit(shifted, out_idx=1, compile_flags=["-USHIFT", f"-I{tmp_path}"]), torch.randn(32)
    for shift in (2, 3):
        (tmp_path / "mine.h").write_text(f"#define SHIFT {shift}\n")
        assert torch.equal(tl_ext.compile(partial(factory, '#include "mine.h"'), "sm_80").emulate(x), x + shift)


def needs_a_size(size):
    return rotation(size)


def preshuffled():
    @T.prim_func
    def main(B: T.Tensor((20, 64), "float16"), C: T.Tensor((32, 64), "float16")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32, 64), "float16")
            T.copy(B[0, 0], tile)
            T.copy(tile, C)

    return PreshuffleOperand("B")(main)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (jit(needs_a_size), r"pass functools.partial\(function, size=...\)"),
        (jit(target={"kind": "cuda", "arch": "sm_90"}), "own target is sm_90a, not sm_80"),
        (jit(target="hip"), "own target is hip, not sm_80"),
        (jit(target="llvm"), "target is 'llvm'"),
        (jit(target=SM_80 | {"thread_warp_size": 16}), "thread_warp_size=16"),
        (jit(execution_backend="cutedsl"), "execution_backend='cutedsl'"),
        (jit(compile_flags=["-include", "mine.h"]), "compile flag '-include'"),
        (jit(compile_flags="-Xcompiler -funsigned-char"), "-funsigned-char"),
        (jit(pass_configs={"tl.no_such_key": True}), "pass_configs: .*tl.no_such_key"),
        (jit(out_idx=2), "out_idx=2 must name different ones of the kernel's 2"),
        (jit(out_idx=[1, -1]), "must name different ones"),
        (jit(preshuffled, pass_configs={"tl.disable_safe_memory_legalize": True}), "after PreshuffleOperand"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(kernel, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tl_ext.check(kernel, "sm_80")


def test_a_compiled_kernel_that_forgot_its_settings_is_refused():
    kernel = racy(target=SM_80)(96)
    kernel.pass_configs = {}
    with pytest.raises(ValueError, match="source is not what"):
        tl_ext.check(kernel)
