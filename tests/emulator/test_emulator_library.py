"""TileLang's library: scans, reductions, votes, mathematics, atomics, narrow types and printing."""

import pytest
import tilelang.language as T
import torch
from cases import one_in
from places import E2M1, ON_HOPPER, newest, nibbles, run, unset

import tl_ext

VENDORS = pytest.mark.parametrize("target", ["sm_80", pytest.param("gfx942", marks=pytest.mark.exhaustive), ON_HOPPER])
NVIDIA = pytest.mark.parametrize("target", ["sm_90a", ON_HOPPER])


def scans():
    @T.prim_func
    def main(X: T.Tensor((70, 100), "int32"), Y: T.Tensor((4, 70, 100), "int32"), Z: T.Tensor((100,), "int32")):
        with T.Kernel(1, threads=128):
            tile, out, line = (
                T.alloc_shared((70, 100), "int32"),
                T.alloc_shared((70, 100), "int32"),
                T.alloc_shared((100,), "int32"),
            )
            T.copy(X, tile)
            T.cumsum(tile, out, dim=1)
            T.copy(out, Y[0, :, :])
            T.cumsum(tile, out, dim=0, reverse=True)
            T.copy(out, Y[1, :, :])
            T.cummax(tile, out, dim=0)
            T.copy(out, Y[2, :, :])
            T.cummax(tile, out, dim=1, reverse=True)
            T.copy(out, Y[3, :, :])
            T.copy(X[0, :], line)
            T.cumsum(line, dim=0)
            T.copy(line, Z)

    return main


@VENDORS
def test_scans(target):
    x = torch.randint(-999, 99, (70, 100), dtype=torch.int32)
    _, y, z = run(scans(), target, x, unset((4, 70, 100), torch.int32), unset((100,), torch.int32))
    expected = x.cumsum(1), x.flip(0).cumsum(0).flip(0), x.cummax(0)[0], x.flip(1).cummax(1)[0].flip(1)
    assert torch.equal(y, torch.stack(expected))
    assert torch.equal(z, x[0].cumsum(0))


@pytest.mark.exhaustive
def test_scans_are_clean():
    assert not tl_ext.check(scans(), "sm_80").faults


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        *one_in(4, [("sm_90a", "bfloat16"), ("sm_80", "float16"), ("sm_100a", "float32"), ("gfx942", "float16")]),
        pytest.param("cuda", "float16", marks=pytest.mark.cuda),
    ],
)
def test_reductions_in_16_bits(target, dtype):
    @T.prim_func
    def main(X: T.Tensor((8, 256), dtype), Y: T.Tensor((4, 8), dtype)):
        with T.Kernel(1, threads=128):
            x, y = T.alloc_fragment((8, 256), dtype), T.alloc_fragment((8,), dtype)
            T.copy(X, x)
            T.reduce_sum(x, y, dim=1)
            T.copy(y, Y[0, :])
            T.reduce_max(x, y, dim=1)
            T.copy(y, Y[1, :])
            T.reduce_min(x, y, dim=1)
            T.copy(y, Y[2, :])
            T.reduce_absmax(x, y, dim=1)
            T.copy(y, Y[3, :])

    x = (torch.randint(-1, 2, (8, 256)) + torch.randint(-40, 40, (8, 256)) * (torch.rand(8, 256) < 0.01)).to(
        getattr(torch, dtype)
    )
    _, y = run(main, target, x, unset((4, 8), x.dtype))
    assert torch.equal(y.double(), torch.stack([x.double().sum(1), x.amax(1), x.amin(1), x.abs().amax(1)]))


@NVIDIA
def test_votes_and_bits(target):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((8, 64), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            x = X[t]
            Y[0, t] = T.cast(T.popcount(T.cast(x, "uint32")), "int32")
            Y[1, t] = T.clz(x)
            Y[2, t] = T.syncthreads_count(x < 0)
            Y[3, t] = T.cast(T.syncthreads_or(x == 5) != 0, "int32") + 2 * T.cast(
                T.syncthreads_and(x == 5) != 0, "int32"
            )
            Y[4, t] = T.cast(T.match_any_sync(x % 4), "int32")
            Y[5, t] = T.call_extern("int32", "__reduce_add_sync", T.uint32(2**32 - 1), x)
            Y[6, t] = T.call_extern("int32", "__vsubss4", x, 0x7F80_0102)
            if t % 3 == 0:
                Y[7, t] = T.cast(T.activemask(), "int32")

    x, t = torch.randint(-(2**31), 2**31, (64,), dtype=torch.int32), torch.arange(64)
    x[:3] = torch.tensor([0, 5, -1])
    _, y = run(main, target, x, unset((8, 64), torch.int32))
    words, same_warp = [word % 2**32 for word in x.tolist()], t[:, None] // 32 == t // 32
    bytewise = x.view(torch.int8).view(64, 4) - torch.tensor([2, 1, -128, 127])
    expected = (
        [word.bit_count() for word in words],
        [32 - word.bit_length() for word in words],
        [int((x < 0).sum())] * 64,
        [1] * 64,
        ((same_warp & (x[:, None] % 4 == x % 4)) * 2 ** (t % 32)).sum(1).int().tolist(),
        (same_warp * x).sum(1).int().tolist(),
        bytewise.clamp(-128, 127).to(torch.int8).view(torch.int32)[:, 0].tolist(),
        torch.where(t % 3 == 0, ((same_warp & (t % 3 == 0)) * 2 ** (t % 32)).sum(1), -1).int().tolist(),
    )
    assert y.tolist() == list(expected)


@pytest.mark.parametrize("target", ["sm_80", pytest.param("gfx942", marks=pytest.mark.exhaustive)])
def test_a_reduction_across_threads(target):
    @T.prim_func
    def main(X: T.Tensor((4, 32), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=(32, 4)):
            col, row, total = T.get_thread_binding(0), T.get_thread_binding(1), T.alloc_local((1,), "float32")
            with T.attr(
                T.comm_reducer(lambda x, y: x + y, [T.float32(0)]), "reduce_scope", T.reinterpret(T.uint64(0), "handle")
            ):
                T.evaluate(T.tvm_thread_allreduce(T.uint32(1), X[row, col], True, total[0], col, dtype="handle"))
            if col == 0:
                Y[row] = total[0]

    x = torch.randint(-99, 100, (4, 32)).float()
    assert torch.equal(run(main, target, x, unset((4,), x.dtype))[1], x.sum(1))
    assert not tl_ext.check(main, target).faults


@newest
@pytest.mark.parametrize("dtype", one_in(2, ["float16", "bfloat16"]))
def test_mathematics_in_16_bits(dtype):
    names = "exp2", "log10", "log1p", "tan", "atan", "sinh", "erf", "rsqrt", "floor", "abs"

    @T.prim_func
    def main(X: T.Tensor((2, 64), dtype), Y: T.Tensor((len(names) + 3, 64), dtype)):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            for row, name in enumerate(names):
                Y[row, t] = getattr(T, name)(X[0, t])
            Y[10, t] = T.max(X[0, t], X[1, t])
            Y[11, t] = T.atan2(X[0, t], X[1, t])
            Y[12, t] = T.ieee_fmaf(X[0, t], X[1, t], X[1, t])

    a, b = x = torch.stack([torch.rand(64) * 3 + 0.1, torch.randn(64)]).to(getattr(torch, dtype))
    _, y = run(main, "sm_80", x, unset((13, 64), x.dtype))
    a, b = a.double(), b.double()
    expected = torch.stack([*(getattr(a, name)() for name in names), a.maximum(b), a.atan2(b), a * b + b])
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(x.dtype).eps / 2 * 1.001, atol=0)


@newest
@NVIDIA
def test_vector_atomics(target):
    @T.prim_func
    def main(
        X: T.Tensor((3, 128), "float32"),
        H: T.Tensor((3, 128), "float16"),
        Y: T.Tensor((128,), "float32"),
        Z: T.Tensor((128,), "float16"),
    ):
        with T.Kernel(3, threads=32) as block:
            t = T.get_thread_binding()
            T.atomic_addx4(Y[4 * t], X[block, 4 * t])
            T.atomic_addx2(Z[4 * t], H[block, 4 * t])
            T.atomic_addx2(Z[4 * t + 2], H[block, 4 * t + 2])

    x = torch.randint(-99, 100, (4, 128)).float()
    *_, y, z = run(main, target, x[:3], x[:3].half(), x[3].clone(), x[3].half())
    assert torch.equal(y, x.sum(0))
    assert torch.equal(z.float(), x.sum(0))


def narrow_types(dtype):
    @T.prim_func
    def main(
        P: T.Tensor((256,), "float4_e2m1fn"),
        Q: T.Tensor((256,), "int4"),
        X: T.Tensor((256,), dtype),
        Wide: T.Tensor((4, 256), dtype),
        Codes: T.Tensor((2, 256), "float4_e2m1fn"),
        Scales: T.Tensor((256,), "float8_e8m0fnu"),
    ):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            for i in T.Parallel(256):
                Wide[0, i] = T.cast(P[i], dtype)
            for i in T.Parallel(256):
                Codes[0, i] = T.cast(X[i], "float4_e2m1fn")
            for i in T.serial(8):
                Wide[1, 8 * t + i] = T.cast(T.cast(P[8 * t + i], "float32"), dtype)
                Wide[2, 8 * t + i] = T.cast(T.cast(Q[8 * t + i], "int32"), dtype)
                Codes[1, 8 * t + i] = T.cast(T.cast(X[8 * t + i], "float32"), "float4_e2m1fn")
                Scales[8 * t + i] = T.cast(T.cast(X[8 * t + i], "float32"), "float8_e8m0fnu")
                Wide[3, 8 * t + i] = T.cast(T.cast(Scales[8 * t + i], "float32"), dtype)

    return main


@newest
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        *one_in(3, [("sm_100a", "bfloat16"), ("sm_90a", "float16"), ("sm_90a", "float32")]),
        pytest.param("cuda", "bfloat16", marks=pytest.mark.cuda),
    ],
)
def test_narrow_types(target, dtype):
    p, x = (
        torch.randint(256, (128,), dtype=torch.uint8),
        (torch.randint(1, 64, (256,)) / 8 * (torch.randint(2, (256,)) * 2 - 1)).to(getattr(torch, dtype)),
    )
    outputs = unset((4, 256), x.dtype), unset((2, 128), torch.float4_e2m1fn_x2), unset((256,), torch.float8_e8m0fnu)
    *_, wide, codes, _ = run(
        narrow_types(dtype), target, p.view(torch.float4_e2m1fn_x2), p.view(torch.int8), x, *outputs
    )
    expected = E2M1[nibbles(p)], E2M1[nibbles(p)], (nibbles(p) + 8) % 16 - 8, x.float().abs().log2().ceil().exp2()
    assert torch.equal(wide.float(), torch.stack(expected))
    nearest = ((x.abs()[:, None] - E2M1[:8]).abs() + torch.arange(8) % 2 / 100).argmin(1) + 8 * (x < 0)
    assert torch.equal(nibbles(codes.view(torch.uint8)), nearest.expand(2, 256))


@newest
@pytest.mark.exhaustive
def test_a_store_of_four_bits_reads_nothing():
    assert not tl_ext.check(narrow_types("float16"), "sm_90a").faults


def test_printing_and_asserting(capfd):
    @T.prim_func
    def main(X: T.Tensor((2,), "float16"), limit: T.int32):
        with T.Kernel(1, threads=2):
            t, held = T.get_thread_binding(), T.alloc_local((1,), "float16")
            held[0] = X[t]
            T.print(t - 1, msg="own")
            T.print(held, msg="100%")
            T.call_extern("handle", "device_assert_with_msg", t < limit, "too many")

    kernel, x = tl_ext.compile(main, "sm_80"), torch.tensor([1.5, -2]).half()
    kernel.emulate(x, 2)
    assert capfd.readouterr().out.splitlines()[-2:] == [
        "msg='own' BlockIdx=(0, 0, 0), ThreadIdx=(1, 0, 0): dtype=int value=0",
        "msg='100%' BlockIdx=(0, 0, 0), ThreadIdx=(1, 0, 0): buffer=held, index=0, dtype=half_t value=-2.000000",
    ]
    with pytest.raises(RuntimeError, match=r"thread 1 of block \(0, 0, 0\): its assertion fails: too many"):
        kernel.emulate(x, 1)
    assert "value=1.500000" in capfd.readouterr().out
    assert not tl_ext.check(main, "sm_80", inputs={"limit": 2}).faults
    assert "msg=" not in capfd.readouterr().out


@pytest.mark.parametrize("target", one_in(2, ["sm_100a", "sm_120"]))
def test_clearing_shared_memory(target):
    @T.prim_func
    def main(X: T.Tensor((48, 64), "float16"), Y: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            T.clear(tile)
            T.sync_threads()  # TileLang 0.1.12 leaves it out.
            for i, j in T.Parallel(48, 64):
                tile[i, j] = X[i, j]
            for i, j in T.Parallel(64, 64):
                Y[i, j] = tile[63 - i, j]

    x, y = run(main, target, torch.randn(48, 64).half(), unset((64, 64), torch.float16))
    assert torch.equal(y.flip(0), torch.cat([x, torch.zeros(16, 64)]))
    assert not tl_ext.check(main, target).faults


def test_random_numbers():
    @T.prim_func
    def main(Words: T.Tensor((2, 6), "uint32"), Floats: T.Tensor((2, 4096), "float32")):
        with T.Kernel(1, threads=1):
            for offset in T.serial(2):
                T.rng_init(0, 0, 3 * offset)
                for i in T.serial(6):
                    Words[offset, i] = T.rng_rand()
            for i in T.serial(4096):
                Floats[0, i] = T.rng_rand_float()
                Floats[1, i] = T.rng_rand_float(dist="normal")

    words, floats = run(main, "sm_80", unset((2, 6), torch.uint32), unset((2, 4096), torch.float32))
    assert words[0, :4].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's known answer.
    assert words[1, :3].tolist() == words[0, 3:].tolist()
    shares = torch.stack([floats[0], torch.special.ndtr(floats[1])]).sort().values
    assert (shares - torch.linspace(0, 1, 4096)).abs().max() < 1.95 / 64  # Kolmogorov's bound at 0.1%.


def across_the_grid(blocks, waits=True):
    @T.prim_func
    def main(X: T.Tensor((blocks, 64), "int32"), Y: T.Tensor((blocks, 64), "int32")):
        with T.Kernel(blocks, threads=64) as block:
            t = T.get_thread_binding()
            X[block, t] += 1
            T.sync_grid()
            Y[block, t] = X[blocks - 1 - block, 63 - t]
            if waits:
                T.sync_grid()
            X[block, t] = 0

    return main


def test_the_grids_barrier():
    x = torch.randint(-99, 99, (5, 64), dtype=torch.int32)
    assert torch.equal(run(across_the_grid(5), "sm_80", x.clone(), unset((5, 64), x.dtype))[1], x.flip(0, 1) + 1)
    assert not tl_ext.check(across_the_grid(5), "sm_80").findings
    assert [each.kind for each in tl_ext.check(across_the_grid(5, waits=False), "sm_80").faults] == ["race"]
    with pytest.raises(RuntimeError, match=r"T.sync_grid only .* up to 16 blocks"):
        tl_ext.check(across_the_grid(17), "sm_80")


@pytest.mark.exhaustive
def test_the_grids_barrier_needs_a_cooperative_launch():
    """TileLang asks for one only on NVIDIA."""
    with pytest.raises(RuntimeError, match="the launch is not cooperative"):
        tl_ext.check(across_the_grid(5), "gfx942")


def test_check_sees_a_store_of_what_a_call_returns():
    @T.prim_func
    def main(X: T.Tensor((32,), "float16"), Y: T.Tensor((32,), "float16")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            T.import_source("__device__ half_t twice(half_t x) { return x + x; }\n")
            Y[t // 2] = T.call_extern("float16", "twice", X[t])

    assert {each.kind for each in tl_ext.check(main, "sm_80").faults} == {"overwritten", "unwritten"}


@newest
def test_a_table_of_pointers_is_refused():
    @T.prim_func
    def main(Table: T.Tensor((1,), T.ptr)):
        with T.Kernel(1, threads=1):
            line = T.make_tensor(Table[0], (4,), "float32")
            line[0] = 1

    with pytest.raises(RuntimeError, match="does not support a tensor at an address that is a number"):
        tl_ext.compile(main, "sm_80").emulate(torch.zeros(1, dtype=torch.int64))
