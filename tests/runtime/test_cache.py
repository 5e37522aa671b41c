"""The cache of builds, under concurrent, killed and corrupting writers."""

import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import tilelang
import torch
from calls import checked_linear, layer, random
from schemes import ONE_OF_EACH, quantised

import tl_ext
from tl_ext.files import cached
from tl_ext.gemm import Activation, GemmConfig, GemmDesc, gemm_kernel
from tl_ext.intrinsics.isa import BF16, FP32, TARGETS
from tl_ext.kernels.monarch import Stage
from tl_ext.ops.layer import layer_of
from tl_ext.ops.linear import forget_choices
from tl_ext.ops.prologue import prologue_kernel
from tl_ext.runtime import Kernel, build, build_all, context_of, launcher, toolchain
from tl_ext.runtime._tilelang import lowering
from tl_ext.runtime.build import Build
from tl_ext.weights.header import parse

TARGET, PACKAGE = TARGETS["sm_80"], Path(tl_ext.__file__).parent
DESC, CONFIG = GemmDesc(TARGET, BF16, BF16, FP32, b_preshuffle=True), GemmConfig("decode", (16, 8, 32), (1, 1), 2)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TL_EXT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def in_processes(count, make):
    """Their exit codes."""
    processes = [
        multiprocessing.get_context("fork").Process(target=cached, args=("kind", 1, make)) for _ in range(count)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_concurrent_processes_build_once(tmp_path, folder):
    def make(path):
        (tmp_path / f"built by {os.getpid()}").touch()
        time.sleep(0.3)
        path.write_bytes(b"whole")

    assert in_processes(4, make) == [0] * 4
    assert len(list(tmp_path.glob("built by *"))) == 1
    assert cached("kind", 1, None).read_bytes().startswith(b"whole")


def test_a_killed_writer_leaves_no_lock_and_no_litter(folder):
    def die(path):
        path.write_bytes(b"ha")
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_processes(1, die) == [-signal.SIGKILL]
    assert cached("kind", 1, lambda path: path.write_bytes(b"whole")).read_bytes().startswith(b"whole")
    assert not [path for path in (folder / "kind").iterdir() if path.is_dir()]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"W" + data[1:]])
def test_a_corrupt_entry_is_built_again(damage, folder):
    path = cached("kind", 1, lambda path: path.write_bytes(b"whole"))
    path.write_bytes(damage(path.read_bytes()))
    assert cached("kind", 1, lambda path: path.write_bytes(b"again")).read_bytes().startswith(b"again")


def test_a_cache_that_cannot_be_written(folder):
    folder.touch()
    with pytest.raises(RuntimeError, match="TL_EXT_CACHE_DIR"):
        cached("kind", 1, None)


@pytest.fixture
def builds(monkeypatch, folder):
    """Asks for a program's function, and says whether that built it. No build is real."""
    made = []
    monkeypatch.setattr(lowering, "export", lambda *given: made.append(given[-1].write_bytes(b"library")))
    monkeypatch.setattr(lowering, "load", lambda path: path)

    def builds(program, arch="sm_80", target=TARGET):
        made.clear()
        Build(program, target).function(arch)
        return bool(made)

    return builds


def test_a_kernel_is_built_again_only_when_something_changes(builds, monkeypatch):
    kernel = gemm_kernel(DESC, CONFIG)
    assert builds(kernel) and not builds(replace(kernel))
    assert builds(gemm_kernel(DESC, replace(CONFIG, stages=3))) and builds(kernel, "sm_90")
    assert builds(gemm_kernel(DESC, replace(CONFIG, splits=5))) and not builds(
        gemm_kernel(DESC, replace(CONFIG, splits=9))
    )
    assert not builds(kernel, target=replace(TARGET, processors=56))
    monkeypatch.setattr(build, "_SOURCE", "edited")
    assert builds(kernel)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    assert builds(kernel)


def test_a_users_program_is_known_by_its_text(builds, request, monkeypatch):
    def program(k=32):
        return tl_ext.tl_matmul(16, 16, k, "float16", "float32", "float32", target="sm_80")

    assert builds(program()) and not builds(program()) and builds(program(64))
    assert builds(program().with_attr("tilelang_compile_flags", ["-G"]))
    with monkeypatch.context() as patch:
        patch.setenv("TILELANG_DISABLE_CACHE", "1")
        assert builds(program())
    request.addfinalizer(lambda: tilelang.tvm.ffi.remove_global_func("tilelang_callback_cuda_postproc"))
    tilelang.register_cuda_postproc(lambda source, target: source + "// Edited")
    assert builds(program()) and builds(program())


@pytest.mark.exhaustive
def test_flags_in_the_environment_reach_the_compiler(folder, monkeypatch):
    """TileLang has a cache of binaries too."""
    kernel = gemm_kernel(DESC, CONFIG)
    Build(kernel, TARGET).function("sm_80")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--no-such-flag")
    with pytest.raises(Exception, match="no-such-flag"):
        Build(kernel, TARGET).function("sm_80")


def test_builds_lower_in_parallel(monkeypatch):
    meeting = threading.Barrier(2, timeout=20)
    monkeypatch.setattr(lowering, "lower", lambda *given: meeting.wait())
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda program: Build(program, TARGET).lowered, "ab")) == {0, 1}


def test_a_plug_in_from_outside_is_known_by_what_it_traces(builds):
    def kernel(factor):
        class Times(Activation):
            function = reference = derivative = staticmethod(lambda x: x * factor)

        return gemm_kernel(replace(DESC, activations=(Times(),)), CONFIG)

    assert repr(kernel(2)) == repr(kernel(3))
    assert builds(kernel(2)) and builds(kernel(3)) and not builds(kernel(2))


def forbid_building(monkeypatch):
    for module, name in [(Kernel, "trace"), (tilelang, "lower"), (subprocess, "Popen"), (toolchain.shutil, "which")]:
        monkeypatch.setattr(module, name, lambda *given, name=name, **more: pytest.fail(f"called {name}"))


def test_a_hit_needs_no_lowering_and_no_compiler_wherever_the_cache_is(folder, tmp_path, monkeypatch):
    assert callable(Build(gemm_kernel(DESC, CONFIG), TARGET).function("sm_80"))
    monkeypatch.setenv("TL_EXT_CACHE_DIR", str(moved := shutil.move(folder, tmp_path / "elsewhere")))
    before = sorted(Path(moved).rglob("*"))
    forbid_building(monkeypatch)
    assert callable(Build(gemm_kernel(DESC, CONFIG), TARGET).function("sm_80"))
    assert sorted(Path(moved).rglob("*")) == before


def test_nor_does_an_emulated_one(monkeypatch):
    with tl_ext.emulation("gfx942"):
        x, weights = random(3, 712), layer()
        checked_linear(x, *weights)
        launcher.cache_clear(), forget_choices()
        with monkeypatch.context() as patch:
            forbid_building(patch)
            kernel = layer_of(parse(weights[1]._header), context := context_of(x.device, "gfx942"), x.dtype, x.dtype)
            launcher(gemm_kernel(kernel.desc, kernel.choose(3)), context)
        checked_linear(x, *weights)


def test_the_key_has_all_the_code_that_a_trace_runs_and_little_else():
    kernels, ran = [Stage.of(TARGET, BF16, 16, "alone", 1)], set()
    for target, kind, m in zip(("sm_90a", "sm_100a", "gfx942", "sm_90a"), ONE_OF_EACH, (1, 999, 999, 999), strict=True):
        with tl_ext.emulation(target):
            header, context = parse(quantised(kind, 8, 8)._header), context_of(torch.device("cpu"), target)
        found = layer_of(replace(header, n=4096, k=4096), context, torch.bfloat16, torch.bfloat16)
        kernels += filter(
            None, [gemm_kernel(found.desc, found.choose(m)), prologue_kernel(header, context, torch.bfloat16)]
        )
    gc.collect()  # Closing a generator runs its code.
    sys.setprofile(lambda frame, *_: ran.add(frame.f_code.co_filename))
    try:
        for kernel in kernels:
            replace(kernel).trace()
    finally:
        sys.setprofile(None)
    ours = {path for path in map(Path, ran) if path.is_relative_to(PACKAGE)}
    assert len(ours) > 40 and ours <= {*build.KERNEL_SOURCE, *build.LOWERING_SOURCE}
    folders = {part for path in build.KERNEL_SOURCE for part in path.relative_to(PACKAGE).parts[:-1]}
    assert not {"factory", "cost", "header", "integer_range"} & {path.stem for path in build.KERNEL_SOURCE}
    assert folders == {"intrinsics", "emit", "isa", "layout", "formats", "gemm", "kernels", "runtime"}


def test_parallel_builds_trace_one_at_a_time(monkeypatch):
    """Else Python 3.11's parser may raise a SystemError, when a collection lets another thread in."""
    inside, counts = [], []

    @dataclass(frozen=True)
    class Slow(Kernel):
        number: int
        name = signature = body = None

        def trace(self):
            inside.append(self)
            time.sleep(0.1)
            counts.append(len(inside))
            inside.remove(self)
            raise LookupError

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    with pytest.raises(LookupError):
        build_all((Slow(i), context_of(torch.device("cpu"), "sm_80")) for i in range(4))
    assert len(counts) > 1 and set(counts) == {1}
