"""One product's sums as the next one's operand, and what TileLang's own operations make of an accumulator."""

import re
from contextlib import suppress
from random import Random

import pytest
import tilelang.language as T
import torch
from cases import one_in, sampled, skip_unless_runs, with_gpu_marks

import tl_ext
from tl_ext.intrinsics import TmemEmitter, WarpEmitter, WarpgroupEmitter
from tl_ext.intrinsics.emit.chain import RegisterTile
from tl_ext.intrinsics.isa import TARGETS, as_dtype, mmas_on

M, N, K, WIDTH = 64, 64, 32, 32
EMITTERS = {"warp": WarpEmitter, "warpgroup": WarpgroupEmitter}


def chain(target, dtype="float16", kind="warp", first=(), second=(), both=(), form="tile", n=N):
    """(A B') V', of which the emitters' options and the `form` of the second product's calls vary."""
    accum, options = "int32" if dtype == "int8" else "float32", {"warps": (4, 1), "target": target, **dict(both)}
    one = EMITTERS[kind](dtype, accum, tile=(M, n, K), **options | dict(first))
    two = EMITTERS[kind](dtype, accum, tile=(M, WIDTH, n), **options | dict(second))
    dtype, steps = as_dtype(dtype).storage, list(range(two.k_steps * (form != "tile")))

    @T.prim_func
    def main(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((n, K), dtype),
        V: T.Tensor(two.b_shape, dtype),
        C: T.Tensor((M, WIDTH), accum),
    ):
        with T.Kernel(1, threads=one.threads):
            a, b, v = T.alloc_shared((M, K), dtype), T.alloc_shared((n, K), dtype), T.alloc_shared(two.b_shape, dtype)
            T.annotate_layout({a: one.swizzle_a(a), b: one.swizzle_b(b), v: two.swizzle_b(v)})
            T.copy(A, a)
            T.copy(B, b)
            T.copy(V, v)
            sums, out = one.alloc_acc(), two.alloc_acc()
            one.mma(a, b, sums, clear=True)
            one.wait(sums)
            operand = two.as_operand(sums)
            if form == "tile":
                two.mma(operand, v, out, clear=True)
            for step in steps:
                if form == "registers":
                    registers = two.alloc_b()
                    two.ldmatrix_b(registers, v, step)
                two.mma(operand, registers if form == "registers" else v, out, step=step, clear=step == 0)
            two.wait(out)
            two.stmatrix(out, C)

    return main


WGMMA, ROWS, FAST = {"kind": "warpgroup"}, {"b_transposed": False}, {"fast_accum": True}
SQUARE, SWAPPED = {"warps": (2, 2)}, {"swap_operands": True}
WIDE = {"instruction": "v_mfma_f32_32x32x8_f16"}
CHAINS = [  # The target, how the sums must travel, and the rest.
    ("sm_80", "stay", {"second": ROWS, "form": "registers", "n": 48}),
    ("sm_90a", "shuffle", {**WGMMA, "dtype": "e4m3", "both": FAST}),
    ("gfx942", "stay", {"second": ROWS}),
    ("gfx1100", "shuffle", {"dtype": "bfloat16", "n": 32}),
    ("sm_80", "shared", {"both": SQUARE}),
    ("sm_90a", "stay", {**WGMMA, "second": ROWS, "form": "steps", "n": 80}),
    ("sm_80", "stay", {"both": {"warps": (2, 1), "k_pack": 2}, "dtype": "bfloat16"}),
    ("sm_80", "shuffle", {"dtype": "int8"}),
    ("sm_80", "shuffle", {"dtype": "tf32"}),
    ("sm_80", "shuffle", {"first": SWAPPED}),
    ("sm_80", "stay", {"second": SWAPPED}),
    ("sm_80", "shuffle", {"second": {"a_g2l_load": True}}),
    ("sm_80", "shared", {"first": {"warps": (1, 4)}, "second": {"a_transposed": True}}),
    ("sm_89", "shuffle", {"dtype": "e4m3"}),
    ("sm_90a", "stay", {**WGMMA, "dtype": "bfloat16", "second": {"k_pack": 2}}),
    ("sm_90a", "shuffle", {**WGMMA, "dtype": "int8"}),
    ("sm_90a", "shuffle", {**WGMMA, "dtype": "tf32", "form": "steps"}),
    ("sm_90a", "shared", {**WGMMA, "both": {"warps": (4, 2)}}),
    ("sm_90a", "shared", {**WGMMA, "first": {**SWAPPED, "warps": (1, 4)}}),
    ("sm_100a", "stay", {}),
    ("sm_120", "stay", {}),
    ("gfx90a", "stay", {"dtype": "bfloat16", "n": 48}),
    ("gfx942", "stay", {"dtype": "int8"}),
    ("gfx942", "stay", {"dtype": "float32"}),
    ("gfx942", "stay", {"both": {**WIDE, "warps": (2, 1)}}),
    ("gfx942", "shuffle", {"form": "registers"}),
    ("gfx942", "shuffle", {"both": {"warps": (2, 1)}, "first": WIDE}),
    ("gfx942", "shuffle", {"both": {"warps": (2, 1)}, "second": WIDE}),
    ("gfx942", "shared", {"both": SQUARE}),
    ("gfx950", "stay", {"second": ROWS}),
    ("gfx950", "stay", {"dtype": "e4m3"}),
    ("gfx1100", "shuffle", {"second": ROWS, "form": "registers", "n": 32}),
    ("gfx1100", "shuffle", {"dtype": "int8", "n": 32}),
    ("gfx1201", "stay", {"second": ROWS}),
    ("gfx1201", "stay", {"dtype": "e4m3"}),
]


def assert_chained(run, device, target, dtype="float16", second=(), n=N, **_):
    """A has few values that are not 0, so that every dtype holds the first sums exactly."""
    a, b, v = (torch.randint(-2, 3, shape, device=device) for shape in [(M, K), (n, K), (WIDTH, n)])
    a *= torch.rand(M, K, device=device).argsort(1) < 3
    expected = a.double() @ b.double().T @ v.double().T
    v = v if dict(second).get("b_transposed", True) else v.T.contiguous()
    c = torch.full((M, WIDTH), *([-(2**31)] if dtype == "int8" else [torch.nan]), device=device)
    c = c.int() if dtype == "int8" else c
    run(*(each.to(getattr(torch, as_dtype(dtype).storage)) for each in (a, b, v)), c)
    assert torch.equal(c.double(), expected)


@pytest.mark.parametrize(("target", "move", "options"), sampled(CHAINS, CHAINS[:5]), ids=str)
def test_emulated(target, move, options):
    kernel = tl_ext.compile(chain(target, **options))
    assert_chained(kernel.emulate, "cpu", target, **options)
    source = kernel.get_kernel_source()
    assert ("shared" if "exchange" in source else "shuffle" if "moved" in source else "stay") == move


@pytest.mark.parametrize(("target", "move", "options"), with_gpu_marks(one_in(4, CHAINS)), ids=str)
def test_on_a_gpu(target, move, options):
    skip_unless_runs(target)
    assert_chained(tl_ext.compile(chain(target, **options)), "cuda", target, **options)


@pytest.mark.parametrize(("target", "move", "options"), sampled([c for c in CHAINS if c[1] == "shared"], []), ids=str)
def test_the_way_through_shared_memory_has_its_own_barriers(target, move, options):
    assert len(re.findall(r"exchange|__syncthreads", tl_ext.compile(chain(target, **options)).get_kernel_source())) > 3
    tl_ext.assert_no_faults(chain(target, **options))


def traced(body, kind=WarpEmitter, target="sm_80", tile=(64, 32, 64), **options):
    one = (TmemEmitter if target == "sm_100a" else kind)(
        "fp16", "fp32", tile=(128, 64, 32), warps=(4, 1), target=target
    )
    two = kind("fp16", "fp32", tile=tile, target=target, **{"warps": (4, 1)} | options)

    @T.prim_func
    def main(V: T.Tensor(two.b_shape, "float16")):
        with T.Kernel(1, threads=128):
            body(one, two, V)


FITS = {"tile": (128, 32, 64)}


@pytest.mark.parametrize(
    ("body", "options", "error", "message"),
    [
        (lambda one, two, v: two.as_operand(one.alloc_acc()), {}, ValueError, r"A is \(64, 64\) in 128 threads"),
        (lambda one, two, v: two.as_operand(T.alloc_fragment((64, 64), "float32")), {}, TypeError, "an emitter's acc"),
        (lambda one, two, v: two.as_operand(one.alloc_acc()), {**FITS, "target": "sm_100a"}, TypeError, "in registers"),
        (lambda one, two, v: two.as_operand(7), {}, TypeError, "must be a buffer"),
        (
            lambda one, two, v: two.mma(two.as_operand(one.alloc_acc()), two.alloc_b(), two.alloc_acc()),
            FITS,
            ValueError,
            "say which with step=",
        ),
        (
            lambda one, two, v: two.mma(two.as_operand(one.alloc_acc()), v, two.alloc_acc(), step=4),
            FITS,
            ValueError,
            "no step 4",
        ),
        (
            lambda one, two, v: one.mma(two.as_operand(one.alloc_acc()), v, one.alloc_acc()),
            FITS,
            ValueError,
            "this emitter's as_operand",
        ),
        (
            lambda one, two, v: two.as_operand(one.alloc_acc()),
            {"kind": WarpgroupEmitter, "target": "sm_90a", "tile": (128, 64, 64), "warps": (1, 4), **SWAPPED},
            ValueError,
            "leave out swap_operands",
        ),
    ],
)
def test_misuse(body, options, error, message):
    with pytest.raises(error, match=message):
        traced(body, **options)


def reductions(target, kind, warps):
    emitter = EMITTERS[kind]("float16", "float32", tile=(M, N, K), warps=warps, target=target)

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((M + 3, N), "float32")):
        with T.Kernel(1, threads=emitter.threads):
            a, b, acc = T.alloc_shared((M, K), "float16"), T.alloc_shared((N, K), "float16"), emitter.alloc_acc()
            largest, sums, least = [T.alloc_fragment((size,), "float32") for size in (M, M, N)]
            T.annotate_layout({a: emitter.swizzle_a(a), b: emitter.swizzle_b(b)})
            T.copy(A, a)
            T.copy(B, b)
            emitter.mma(a, b, acc, clear=True)
            emitter.wait(acc)
            T.reduce_max(acc, largest, dim=1)
            for i, j in T.Parallel(M, N):
                acc[i, j] -= largest[i]
            T.reduce_sum(acc, sums, dim=1)
            T.reduce_min(acc, least, dim=0)
            emitter.stmatrix(acc, C[3, 0], epilogue=lambda value, row, col: value * sums[row - 3] + least[col])

    return main


REDUCTIONS = [(target, "warp", warps) for target in TARGETS for warps in [(2, 2), (4, 1), (1, 4)]]
REDUCTIONS += [("sm_90a", "warpgroup", warps) for warps in [(4, 1), (4, 2)]]


def assert_reduced(run, device):
    a, b = (torch.randint(-3, 4, (rows, K), device=device).half() for rows in (M, N))
    run(a, b, c := torch.full((M + 3, N), torch.nan, device=device))
    sums = a.double() @ b.double().T
    sums -= sums.amax(1, keepdim=True)
    assert torch.equal(c[3:].double(), sums * sums.sum(1, keepdim=True) + sums.amin(0))
    assert c[:3].isnan().all()


@pytest.mark.parametrize(("target", "kind", "warps"), one_in(21, REDUCTIONS), ids=str)
def test_reductions_and_an_epilogue_that_reads_them(target, kind, warps):
    assert_reduced(tl_ext.compile(reductions(target, kind, warps)).emulate, "cpu")


@pytest.mark.parametrize(("target", "kind", "warps"), with_gpu_marks(one_in(17, REDUCTIONS)), ids=str)
def test_reductions_on_a_gpu(target, kind, warps):
    skip_unless_runs(target)
    assert_reduced(tl_ext.compile(reductions(target, kind, warps)), "cuda")


@pytest.mark.parametrize("target", one_in(3, ["sm_90a", "gfx90a", "gfx950", "gfx942", "gfx1100", "gfx1201"]))
def test_every_lane_gets_its_own_element(target):
    """The moves are derived from a few lanes. Here any lane of any pair of emitters is followed, with no kernel."""
    draw, rows, followed = Random(target), mmas_on(TARGETS[target], "warp"), 0
    while followed < 8:
        (m, n), made = (draw.choice([32, 64, 96, 192]) for _ in range(2)), []
        for tile in (m, n, 64), (m, 32, n):
            row, warps = draw.choice(rows), draw.choice([(2, 1), (2, 1), (1, 2)])
            options = {"instruction": row.name, "swap_operands": draw.random() < 0.3, "k_pack": draw.choice([1, 2])}
            with suppress(ValueError):
                made.append(
                    WarpEmitter(row.dtype.name, row.accum.name, tile=tile, warps=warps, target=target, **options)
                )
        if len(made) < 2:
            continue
        (partition, two), count = (made[0].partition, made[1]), made[1].k_steps * made[1].elements(made[1].a)
        tile = RegisterTile(two._in_order_of(partition), torch.empty(count))  # noqa: SLF001
        if how := tile._conversion(lambda _, at: partition.owner(*at)):  # noqa: B023, SLF001
            followed += 1
            for thread, i in ((draw.randrange(two.threads), draw.randrange(count)) for _ in range(200)):
                lane = thread % partition.lanes
                xor, register = how.sources[i][lane & how.choosers]
                source = thread - lane + (how.lanes(lane=lane)[0] ^ xor)
                assert partition.element(source, register) == tile._element(thread, i)  # noqa: SLF001


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "warps"), [("sm_80", (2, 2)), ("gfx942", (1, 4)), ("sm_100a", (4, 1))])
@pytest.mark.parametrize("shift", [0, 1])
def test_sums_in_an_array_or_in_tensor_memory_meet_a_fragment(target, warps, shift):
    """A thread may read only those elements of the fragment that it can hold."""
    kind, options = (TmemEmitter, {}) if target == "sm_100a" else (WarpEmitter, {"local": True})
    emitter = kind("float16", "float32", tile=(128, N, K), warps=warps, target=target)

    @T.prim_func
    def main(A: T.Tensor((128, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((128, N), "float32")):
        with T.Kernel(1, threads=emitter.threads):
            a, b, acc = (
                T.alloc_shared((128, K), "float16"),
                T.alloc_shared((N, K), "float16"),
                emitter.alloc_acc(**options),
            )
            T.annotate_layout({a: emitter.swizzle_a(a), b: emitter.swizzle_b(b)})
            ramp = T.alloc_fragment((128,), "float32")
            for i in T.Parallel(128):
                ramp[i] = i
            T.copy(A, a)
            T.copy(B, b)
            emitter.mma(a, b, acc, clear=True)
            emitter.wait(acc)
            emitter.stmatrix(acc, C, epilogue=lambda value, row, col: value + ramp[row] * ramp[(row + shift) % 128])

    if shift:
        with pytest.raises(Exception, match=r"ramp|[Ll]ayout"):
            tl_ext.compile(main)
        return
    a, b = (torch.randint(-3, 4, (rows, K)).half() for rows in (128, N))
    tl_ext.compile(main).emulate(a, b, c := torch.full((128, N), torch.nan))
    assert torch.equal(c.double(), a.double() @ b.double().T + torch.arange(128)[:, None] ** 2)
