"""The cache of builds, under concurrent, killed and corrupting writers."""

import multiprocessing
import os
import signal
import time

import pytest
import torch

from tl_ext.compiler import _tilelang, library, toolchain
from tl_ext.files import cached
from tl_ext.intrinsics.isa.dtypes import BF16, FP32
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.kernels.plan import Recipe
from tl_ext.kernels.problem import Problem
from tl_ext.ops.build import build_all
from tl_ext.ops.launch import Program
from tl_ext.ops.place import place_of


@pytest.fixture(autouse=True)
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


def test_concurrent_processes_build_once(tmp_path):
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
def test_a_corrupt_entry_is_built_again(damage):
    path = cached("kind", 1, lambda path: path.write_bytes(b"whole"))
    path.write_bytes(damage(path.read_bytes()))
    assert cached("kind", 1, lambda path: path.write_bytes(b"again")).read_bytes().startswith(b"again")


def test_a_cache_that_cannot_be_written(folder):
    folder.touch()
    with pytest.raises(RuntimeError, match="TL_EXT_CACHE_DIR"):
        cached("kind", 1, None)


def test_a_library_is_built_again_only_when_something_changes(monkeypatch, tmp_path):
    target, builds, export = TARGETS["sm_80"], [], _tilelang.export
    program = Program(
        Problem(target, BF16, BF16, FP32, b_preshuffle=True), Recipe("decode", (16, 8, 32), (1, 1), 2), True
    )

    def count(traced, target, path):
        builds.append(path)
        if len(builds) == 1:
            export(traced, target, first := tmp_path / "first.so")
            assert first.stat().st_size
        path.write_bytes((tmp_path / "first.so").read_bytes())

    def function(key="a"):
        assert callable(library.function("tl_matmul", key, program.trace, target))
        return len(builds)

    monkeypatch.setattr(_tilelang, "export", count)
    assert [function(), function(), function("b")] == [1, 1, 2]
    monkeypatch.setattr(library, "_SOURCE", "edited")
    assert function() == 3
    monkeypatch.setattr(toolchain, "nvcc", toolchain.host_compiler)
    assert function() == 4
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    assert function() == 5


def test_parallel_builds_trace_one_at_a_time(monkeypatch):
    """Else Python 3.11's parser may raise a SystemError, when a collection lets another thread in."""
    inside, counts = [], []

    class Slow:
        def trace(self):
            inside.append(self)
            time.sleep(0.1)
            counts.append(len(inside))
            inside.remove(self)
            raise LookupError

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    with pytest.raises(LookupError):
        build_all((Slow(), place_of(torch.device("cpu"), "sm_80")) for _ in range(4))
    assert len(counts) > 1 and set(counts) == {1}
