"""Eager-style and autotuned functions, files that want a GPU, views, narrow tensors and made-up indices."""

from functools import partial

import pytest
import tilelang
import tilelang.language as T
import torch

import tl_ext

SCRIPT = """
import sys, tilelang, tilelang.language as T, torch

assert torch.cuda.is_available() and len(sys.argv) == 1
WIDTH = torch.cuda.get_device_properties(0).warp_size
WEIGHTS = torch.ones(3, device="cuda").cuda().to("cuda:0")

@tilelang.autotune(configs=[{"rows": 2}, {"rows": 4}])
@tilelang.jit
def fill(X, rows, short=0):
    M = T.const("M")
    X: T.Tensor((M, WIDTH), "float32")
    Y = T.empty((M, WIDTH), "float32")
    with T.Kernel(M // rows, threads=WIDTH) as block:
        for i in T.serial(rows - short):
            Y[block * rows + i, T.get_thread_binding()] = X[block * rows + i, T.get_thread_binding()]
    return Y

assert fill(torch.empty(2**20, WIDTH, device="cuda")) is None
"""


@tilelang.jit
def scaled(X, factor: T.float32, block):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), "float32")
    Y = T.empty((M, N), "float32")
    with T.Kernel(M // block, threads=32) as b:
        for i, j in T.Parallel(block, N):
            Y[b * block + i, j] = X[b * block + i, j] * factor
    return Y


def tuned(configs):
    return tilelang.autotune(configs=configs)(scaled)


def test_an_eager_function_takes_tensors_or_their_sizes():
    x = torch.randn(8, 32)
    assert torch.equal(tl_ext.compile(partial(scaled, x, 2.0, 4), "sm_80").emulate(x, 2.0), 2 * x)
    for kernel, inputs, notes in (
        (partial(scaled, x, 2.0, 3), None, []),
        (partial(scaled, block=3), [x, 2.0], []),
        (partial(scaled, block=3), {"X": x}, ["Assumed factor = 1.0."]),
        (partial(scaled, block=3, M=8, N=32), None, ["Assumed factor = 1.0."]),
    ):
        report = tl_ext.check(kernel, "sm_80", inputs=inputs)
        assert ([(each.kind, each.indices) for each in report.faults], report.notes) == ([("unwritten", (6, 0))], notes)
    with pytest.raises(TypeError, match=r"partial\(function, block=..., M=..., N=...\)"):
        tl_ext.check(scaled, "sm_80")


@pytest.mark.parametrize("configs", [[{"block": 3}, {"block": 4}], lambda **sizes: [{"block": sizes["M"] - 5}]])
def test_an_autotuned_function_takes_its_first_config(configs):
    report = tl_ext.check(partial(tuned(configs), M=8, N=32), "sm_80")
    assert report.faults and report.notes[0] == "Took block = 3 from the first config."
    report = tl_ext.check(partial(tuned(configs), M=8, N=32, block=4), "sm_80")
    assert not report.faults and report.notes == ["Assumed factor = 1.0."]
    with pytest.warns(UserWarning, match="Took block = 3"):
        tl_ext.compile(partial(tuned(configs), M=8, N=32), "sm_80")


def test_a_config_brings_its_pass_configs():
    @tilelang.autotune(configs=[{"size": 64, "pass_configs": {"tl.disable_thread_storage_sync": True}}])
    @tilelang.jit
    def mirror(X, size):
        X: T.Tensor((size,), "float32")
        with T.Kernel(1, threads=size):
            i, line = T.get_thread_binding(), T.alloc_shared((size,), "float32")
            line[i] = X[i]
            X[i] = line[size - 1 - i]

    assert "race" in {each.kind for each in tl_ext.check(mirror, "sm_80").faults}


def test_the_command_runs_a_script_up_to_its_launch(command, tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    status, out, _ = command(f"check {path}:fill --target gfx90a --arg M=4 --arg short=1")
    assert status == 1 and "Y[1, 0] is the first of 128" in out
    assert f"Ran {path} up to the launch at line 19.\nTook rows = 2 from the first config.\n" in out
    status, _, error = command(f"check {path}:fill --target gfx90a")
    assert status == 2 and "add --arg M=..." in error


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU is real")
def test_the_command_asks_for_a_target(command, tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    assert "name one with --target" in command(f"check {path}:fill")[2]


@pytest.mark.parametrize(("target", "capability"), [("sm_100a", (10, 0)), ("gfx942", (9, 4))])
def test_a_pretend_gpu_emulates_launches_and_is_undone(target, capability):
    def state():
        return torch.cuda.is_available, torch.version.hip, tilelang.utils.device.IS_CUDA, torch.ones(1).is_cuda

    before = state()
    with pytest.raises(KeyError), tl_ext.pretend_gpu(target):
        with torch.cuda.device(0):
            assert torch.cuda.get_device_capability() == capability
        assert isinstance(torch.cuda.device(0), torch.cuda.device)
        assert bool(torch.version.hip) == target.startswith("gfx")
        x = torch.nn.Linear(32, 8).cuda().weight.to(torch.device(0)).detach()
        assert x.is_cuda and torch.equal(tuned([{"block": 4}])(x, 2.0), 2 * x)
        assert torch.equal(tl_ext.linear(x.half(), tl_ext.pack(torch.eye(32).half())), x.half())
        raise KeyError
    assert state() == before
    assert not scaled._kernel_cache  # noqa: SLF001


def test_tensors_that_a_macro_or_a_view_renames_stay_apart():
    @T.macro
    def add_one(source, target):
        with T.Kernel(1, threads=32):
            target[T.get_thread_binding()] = source[T.get_thread_binding()] + 1

    @T.prim_func
    def main(X: T.Tensor((32,), "float32"), U: T.Tensor((32,), "float32"), Y: T.Tensor((4, 8), "float32")):
        first, second = T.alloc_global((32,), "float32"), T.alloc_global((32,), "float32")
        flat = T.Tensor((32,), "float32", Y.data)
        add_one(X, first)
        add_one(first, U)
        add_one(U, second)
        add_one(second, flat)

    x, u, y = torch.randint(-99, 99, (32,)).float(), torch.full((32,), torch.nan), torch.full((4, 8), torch.nan)
    tl_ext.compile(main, "sm_80").emulate(x, u, y)
    assert torch.equal(u, x + 2) and torch.equal(y.flatten(), x + 4)
    assert not tl_ext.check(main, "sm_80", inputs={"X": x, "U": u, "Y": y}).findings


def test_made_up_indices_cause_no_fault():
    @T.prim_func
    def main(Ends: T.Tensor((2,), "int32"), Values: T.Tensor((32,), "int32"), Y: T.Tensor((2, 32), "int32")):
        with T.Kernel(2, threads=32) as row:
            ends, end = T.alloc_shared((2,), "int32"), T.alloc_var("int32")
            T.copy(Ends, ends)
            end = ends[row]
            if T.get_thread_binding() < end:
                Y[row, T.get_thread_binding()] = Values[T.get_thread_binding()]

    report = tl_ext.check(main, "sm_80")
    assert [(each.kind, each.is_fault) for each in report.findings] == [("unwritten", False)]
    assert report.notes[0].startswith("Made up Ends, which")
    for ends, faults in (([32, 31], 1), ([32, 32], 0)):
        report = tl_ext.check(main, "sm_80", inputs={"Ends": ends})
        assert (len(report.faults), report.notes) == (faults, [])
    (finding,) = tl_ext.check(main, "sm_80", inputs={"Ends": [32, 31], "Y": torch.zeros(2, 32).int()}).findings
    assert (finding.kind, finding.is_fault) == ("unwritten", False)


def test_four_bit_tensors_hold_two_to_a_byte():
    width = T.dynamic("width")

    @T.prim_func
    def main(X: T.Tensor((2, width), "float4_e2m1fn"), Y: T.Tensor((2, width), "float4_e2m1fn")):
        with T.Kernel(width // 32, threads=2) as block:
            for i in T.vectorized(32):
                Y[T.get_thread_binding(), block * 32 + i] = X[1 - T.get_thread_binding(), block * 32 + i]

    kernel, x = (
        tl_ext.compile(main.with_attr("tilelang_out_idx", [1]), "sm_100a"),
        torch.randint(-128, 128, (2, 32)).char(),
    )
    assert torch.equal(kernel.emulate(x).view(torch.int8), x.flip(0))
    assert not tl_ext.check(main, "sm_100a", inputs={"X": x}).findings
    with pytest.raises(ValueError, match=r"shape \[2, 64\], not \[2, 128\]; a byte counts as 2"):
        tl_ext.check(main, "sm_100a", inputs=[x, x.repeat(1, 2)])


def test_shapes_that_are_expressions():
    rows = T.dynamic("rows")

    @T.prim_func
    def main(X: T.Tensor((rows + 1,), "float32"), Y: T.Tensor((rows,), "float32")):
        with T.Kernel(rows, threads=1) as i:
            Y[i] = X[i + 1] - X[i]

    assert not tl_ext.check(main, "sm_80", inputs={"rows": 5}).findings


def test_loops_whose_lengths_follow_an_outer_one_are_not_overcounted(monkeypatch):
    @T.macro
    def butterflies(X, levels):
        for level in T.serial(levels):
            size = 1 << (level + 1)
            for group in T.serial(1024 // size):
                for i in T.serial(size // 2):
                    X[size * group + size // 2 + i] += X[size * group + i]

    @T.prim_func
    def main(X: T.Tensor((1024,), "float32"), Y: T.Tensor((1024,), "float32"), Levels: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            butterflies(X, 10)
            butterflies(Y, Levels[0])

    monkeypatch.setenv("TL_EXT_EMULATION_LIMIT", "6000")
    tl_ext.compile(main, "sm_80").emulate(x := torch.ones(1024), y := torch.ones(1024), torch.tensor([10]).int())
    assert x.tolist() == y.tolist() == [2 ** i.bit_count() for i in range(1024)]
