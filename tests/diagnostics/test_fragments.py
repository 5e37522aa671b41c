"""Dumping registers and decoding them. Data is random and signed, in eighths, so that every product is exact."""

import re

import pytest
import tilelang.language as T
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tl_ext
from tl_ext.diagnostics.debugger import MOST_CHARACTERS
from tl_ext.intrinsics import WarpEmitter, WarpgroupEmitter, dump_fragment, dump_shape, isa
from tl_ext.intrinsics.isa.targets import TARGETS

MMA, MFMA, WMMA = "mma.sync.m16n8k16.bf16.fp32", "v_mfma_f32_16x16x16_bf16", "v_wmma_f32_16x16x16_bf16"
BF16 = "bfloat16"
exhaustive = pytest.mark.exhaustive


def eighths(*shape, dtype=torch.bfloat16):
    return (torch.randint(-64, 64, shape) / 8).to(dtype)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def by_hand():
    """One m16n8k16, with the indices of the PTX manual."""

    @T.prim_func
    def main(
        A: T.Tensor((16, 16), BF16),
        B: T.Tensor((8, 16), BF16),
        DumpA: T.Tensor((32, 8), BF16),
        DumpB: T.Tensor((32, 4), BF16),
        DumpC: T.Tensor((32, 4), "float32"),
    ):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            a, b, c = T.alloc_local((8,), BF16), T.alloc_local((4,), BF16), T.alloc_local((4,), "float32")
            for i in T.unroll(8):
                a[i] = A[lane // 4 + i // 2 % 2 * 8, lane % 4 * 2 + i % 2 + i // 4 * 8]
            for i in T.unroll(4):
                b[i] = B[lane // 4, lane % 4 * 2 + i % 2 + i // 2 * 8]
                c[i] = 0
            T.ptx_mma(
                "float32",
                "m16n8k16",
                "row",
                "col",
                "bf16",
                "bf16",
                "fp32",
                a.data,
                0,
                b.data,
                0,
                c.data,
                0,
                T.bool(False),
            )
            dump_fragment(a, DumpA)
            dump_fragment(b, DumpB)
            dump_fragment(c, DumpC)

    return main


def on_emitter(emitter, dtype=BF16, accum="float32"):
    """Dumps the last step and the accumulator."""
    m, n, k = emitter.tile

    @T.prim_func
    def main(
        A: T.Tensor((m, k), dtype),
        B: T.Tensor((n, k), dtype),
        DumpA: T.Tensor(dump_shape(emitter, "A"), dtype),
        DumpB: T.Tensor(dump_shape(emitter, "B"), dtype),
        DumpC: T.Tensor(dump_shape(emitter, "C"), accum),
    ):
        with T.Kernel(1, threads=emitter.threads):
            a_tile, b_tile = T.alloc_shared((m, k), dtype), T.alloc_shared((n, k), dtype)
            a, b, acc = emitter.alloc_a(), emitter.alloc_b(), emitter.alloc_acc()
            T.clear(acc)
            T.copy(A, a_tile)
            T.copy(B, b_tile)
            for step in T.serial(emitter.k_steps):
                emitter.ldmatrix_a(a, a_tile, step)
                emitter.ldmatrix_b(b, b_tile, step)
                emitter.mma(a, b, acc)
            dump_fragment(a, DumpA)
            dump_fragment(b, DumpB)
            dump_fragment(acc, DumpC)

    return main


def assert_decodes(run, emitter, decoders, device="cpu", dtype=torch.bfloat16, accum=torch.float32):
    m, n, k = emitter.tile
    a, b = (eighths(rows, k, dtype=dtype) for rows in (m, n))
    dtypes = dtype, dtype, accum
    dumps = [torch.full(dump_shape(emitter, x), 99.0).to(device, kind) for x, kind in zip("ABC", dtypes, strict=True)]
    run(a.to(device), b.to(device), *dumps)
    last = slice(k - k // emitter.k_steps, k)
    for operand, dump, matrix in zip("ABC", dumps, (a[:, last], b[:, last], a.double() @ b.double().T), strict=True):
        for decoder in decoders:
            decoded = tl_ext.decode_fragment(dump, decoder, operand)
            assert decoded.matrix.dtype == dump.dtype
            assert torch.equal(decoded.matrix.double(), matrix.double())
            assert not decoded.disagreements
            assert_same_bits(decoded.registers, dump.cpu())


def one_instruction(kind, target):
    emitter = WarpEmitter(BF16, "float32", tile=(16, 8, 16), warps=(1, 1), target=target)
    return emitter, tl_ext.compile(by_hand() if kind == "by hand" else on_emitter(emitter), target)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["by hand", "emitter"])
def test_m16n8k16_on_a_gpu(kind):
    emitter, kernel = one_instruction(kind, None)
    assert_decodes(kernel, emitter, [MMA, emitter], "cuda")


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("by hand", "sm_80"),
        ("emitter", "sm_80"),
        pytest.param("by hand", "sm_90a", marks=exhaustive),
        pytest.param("emitter", "sm_90a", marks=exhaustive),
    ],
)
def test_m16n8k16_emulated(kind, target):
    emitter, kernel = one_instruction(kind, target)
    assert_decodes(kernel.emulate, emitter, [MMA, emitter])


@exhaustive
@pytest.mark.parametrize("kind", ["by hand", "emitter"])
def test_m16n8k16_assembles_for_hopper(kind):
    assert "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" in one_instruction(kind, "sm_90a")[1].get_assembly()


@pytest.mark.parametrize(
    ("target", "dtype", "accum", "tile"),
    [
        ("gfx942", BF16, "float32", (96, 32, 64)),
        pytest.param("sm_80", BF16, "float32", (96, 48, 32), marks=exhaustive),
        pytest.param("gfx1100", BF16, "float32", (64, 32, 32), marks=exhaustive),
        pytest.param("gfx1201", "int8", "int32", (32, 64, 64), marks=exhaustive),
        pytest.param("gfx942", "float8_e4m3fnuz", "float32", (32, 32, 64), marks=exhaustive),
    ],
)
def test_a_whole_step_emulated(target, dtype, accum, tile):
    emitter = WarpEmitter(dtype, accum, tile=tile, warps=(2, 2), target=target)
    run = tl_ext.compile(on_emitter(emitter, dtype, accum)).emulate
    assert_decodes(run, emitter, [emitter], dtype=getattr(torch, dtype), accum=getattr(torch, accum))


@exhaustive
def test_a_warpgroup_beside_an_idle_one():
    emitter = WarpgroupEmitter(BF16, "float32", tile=(64, 24, 64), warps=(4, 1), target="sm_90a")

    @T.prim_func
    def main(A: T.Tensor((64, 64), BF16), B: T.Tensor((24, 64), BF16), Dump: T.Tensor((256, 12), "float32")):
        with T.Kernel(1, threads=256):
            a_tile, b_tile, acc = T.alloc_shared((64, 64), BF16), T.alloc_shared((24, 64), BF16), emitter.alloc_acc()
            T.copy(A, a_tile)
            T.copy(B, b_tile)
            T.fence_proxy_async()
            T.sync_threads()
            if T.get_thread_binding() < emitter.threads:
                emitter.mma(a_tile, b_tile, acc, clear=True)
                emitter.wait(acc)
            dump_fragment(acc, Dump)

    a, b, dump = eighths(64, 64), eighths(24, 64), torch.zeros(256, 12)
    tl_ext.compile(main).emulate(a, b, dump)
    for decoded in (
        tl_ext.decode_fragment(dump, emitter, "C"),
        tl_ext.decode_fragment(dump[:128], "wgmma.m64k16.bf16.fp32", "C"),
        tl_ext.decode_fragment(as_text(words_of(dump[:128]), "threads"), "wgmma.m64k16.bf16.fp32", "C"),
    ):
        assert torch.equal(decoded.matrix, a.float() @ b.float().T)


@exhaustive
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_bits_survive_from_any_array_and_block(target):
    @T.prim_func
    def main(X: T.Tensor((2, 64, 6), BF16), Dump: T.Tensor((2, 64, 6), BF16)):
        with T.Kernel(2, threads=(16, 4)) as block:
            held = T.alloc_local((2, 3), BF16)
            for i, j in T.grid(2, 3):
                held[i, j] = X[block, T.get_thread_binding(0) + 16 * T.get_thread_binding(1), i * 3 + j]
            dump_fragment(held, Dump[block, :, :])

    bits = torch.randint(-(2**15), 2**15, (2, 64, 6), dtype=torch.int16)
    bits[0, 0, :3] = torch.tensor([0x7F81, -1, -(2**15)])  # Two NaNs and -0.
    tl_ext.compile(main, target).emulate(x := bits.view(torch.bfloat16), dump := torch.zeros_like(x))
    assert_same_bits(dump, x)


@exhaustive
def test_an_annotated_fragment_with_replicas():
    layout = T.Fragment((16, 4), forward_fn=lambda i, j, copy: (i + 16 * copy, j % 2 * 2 + j // 2), replicate=2)

    @T.prim_func
    def main(X: T.Tensor((16, 4), "float32"), Dump: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=32):
            held = T.alloc_fragment((16, 4), "float32")
            T.annotate_layout({held: layout})
            T.copy(X, held)
            dump_fragment(held, Dump)

    tl_ext.compile(main, "sm_80").emulate(x := torch.randn(16, 4), dump := torch.zeros(32, 4))
    assert torch.equal(dump, x[:, [0, 2, 1, 3]].repeat(2, 1))


@pytest.mark.parametrize(
    ("allocate", "shape", "dtype", "tile", "message"),
    [
        (T.alloc_local, (32, 4), BF16, lambda out: out, r"must have the shape \(32, 8\)"),
        (T.alloc_local, (256,), BF16, lambda out: out, r"must have the shape \(32, 8\)"),
        (T.alloc_local, (32, 8), BF16, lambda out: out[0, 1], r"needs room for \(32, 8\)"),
        (T.alloc_local, (32, 8), BF16, lambda out: out[32, 0], r"needs room for \(32, 8\)"),
        (T.alloc_local, (32, 8), "float16", lambda out: out, "must be bfloat16"),
        (T.alloc_shared, (32, 8), BF16, lambda out: out, "held is in shared"),
        (T.alloc_fragment, (32, 8), BF16, lambda out: out, "held is a T.alloc_fragment with no annotated layout"),
    ],
)
def test_a_dump_is_refused(allocate, shape, dtype, tile, message):
    with pytest.raises((ValueError, TypeError), match=message):

        @T.prim_func
        def main(Dump: T.Tensor(shape, dtype)):
            with T.Kernel(1, threads=32):
                held = allocate((8,), BF16)
                dump_fragment(held, tile(Dump))


def spread(matrix, lanes):
    """As lanes x registers."""
    return matrix[lanes(lane=torch.arange(lanes.size("lane"))[:, None], reg=torch.arange(lanes.size("reg")))]


def words_of(registers):
    return registers.contiguous().view(torch.int32).tolist()


def as_text(words, style):
    def hexes(values, between=" "):
        return between.join(hex(value % 2**32) for value in values)

    def registers(values):
        return "\n".join(f"R{4 + i:<13} {hexes([value])}\t{value}" for i, value in enumerate(values))

    focus = (
        "[Switching focus to CUDA kernel 0, grid 1, block (0,0,0), thread ({},0,0), device 0, sm 0, warp 1, lane {}]"
    )
    lanes, vectors = list(enumerate(words)), list(enumerate(zip(*words, strict=True)))
    wrapped = ", \n  "
    return "\n".join(
        {
            "plain": [hexes(held) for held in words],
            "signed": [f"${lane + 1} = {{{str(held)[1:-1]}}}" for lane, held in lanes],
            "scalars": [f"$7 = {word}" for held in words for word in held],
            "lanes": [f"lane {lane}: {hexes(held)}\r" for lane, held in reversed(lanes)],
            "threads": [f"thread {len(words) + lane}: {hexes(held)}" for lane, held in lanes],
            "memory": [f"0xfffc40 <a+16>:\t{hexes(held)}" for held in words],
            "registers": [registers(held) for held in words],
            "session": [
                f"(cuda-gdb) cuda lane {lane}\n{focus.format(len(words) + lane, lane % 32)}\n"
                f"0x7fff20 in main_kernel<<<(1,1,1),(64,1,1)>>> ()\n23\t  }}\n"
                f"(cuda-gdb) info registers $R4 $R5\n{registers(held)}"
                for lane, held in reversed(lanes)
            ],
            "rocgdb": [f"v{i:<13} {{{hexes(vector, ', ')}}}" for i, vector in vectors],
            "rocgdb print": [f"(gdb) p/x $v{i}\n${i + 1} = {{{hexes(vector, wrapped)}}}" for i, vector in vectors],
        }[style]
    )


@pytest.mark.parametrize(("name", "target"), [(MMA, "sm_80"), (MFMA, "gfx942")])
@pytest.mark.parametrize(
    "style",
    ["plain", "signed", "scalars", "lanes", "threads", "memory", "registers", "session", "rocgdb", "rocgdb print"],
)
def test_debuggers_styles(name, target, style):
    a = eighths(16, 16)
    text = as_text(words_of(spread(a, isa.find_mma(TARGETS[target], "warp", isa.dtypes.BF16).a)), style)
    assert_same_bits(tl_ext.decode_fragment(text, name, "A").matrix, a)


def test_the_low_half_comes_first_and_repeats_expand():
    text = "v0 {0xc0003f80, 0x0 <repeats 63 times>}\nv1 {0 <repeats 63 times>, -1082130432}"
    matrix = tl_ext.decode_fragment(text, MFMA, "A").matrix
    assert (matrix[0, 0], matrix[0, 1], matrix[15, 15], matrix.count_nonzero()) == (1, -2, -1, 3)


@pytest.mark.parametrize("target", TARGETS)
def test_words_of_every_warp_instruction(target):
    for row in isa.mmas_on(TARGETS[target], "warp"):
        for operand, lanes, dtype in ("A", row.a, row.dtype), ("B", row.b, row.b_dtype), ("C", row.c, row.accum):
            bits = torch.randint(-128, 128, (*lanes.shape, dtype.itemsize), dtype=torch.int8)
            held = spread(bits, lanes)
            if operand == "C" and row.c_stride == 2:
                held = torch.cat([held, torch.full_like(held, 77)], -1)
            decoded = tl_ext.decode_fragment(held.flatten(1).view(torch.int32), row.name, operand, target=target)
            assert_same_bits(decoded.matrix, bits.flatten(1).view(getattr(torch, dtype.storage)))
            assert not decoded.disagreements


def test_duplicated_lanes_that_disagree_are_reported():
    a = eighths(16, 16)
    dump = a.repeat(2, 1)
    dump[19, 5] = 100
    decoded = tl_ext.decode_fragment(dump, WMMA, "A", target="gfx1100")
    assert decoded.disagreements == [((3, 5), (3, 5), (19, 5))]
    assert torch.equal(decoded.matrix, a)
    assert f"[3, 5] is {a[3, 5]:g} in lane 3, register 5, but 100 in lane 19, register 5" in str(decoded)
    assert max(map(len, str(decoded).splitlines())) <= 80


@pytest.mark.parametrize(
    ("dump", "name", "operand", "message"),
    [
        (torch.zeros(32, 8).half(), MMA, "A", "is torch.bfloat16"),
        (torch.zeros(32, 4).bfloat16(), MMA, "A", r"has the shape \[32, 8\]"),
        (torch.zeros(128), MMA, "C", "a row of registers for each lane"),
        (torch.zeros(128, 7), "wgmma.m64k16.bf16.fp32", "C", r"has the shape \[128, 8\]"),
        ([1, 2], MMA, "C", "not list"),
        ("", 5, "C", "emitter"),
        ("", MMA, "Q", "A, B or C"),
        ("", "mma", "A", f"use one of .*{MMA}"),
        ("", "ldmatrix.x4", "A", "only copies"),
        ("", "wgmma.m64k16.bf16.fp32", "A", "from shared memory"),
        ("", WMMA, "A", "differs between gfx1100 and gfx1201"),
        ("", MMA, "B", "line 1: .* no register words"),
        ("1 2\n3 0x100000000", MMA, "B", "line 2: '0x100000000' is not a 32-bit word"),
        ("1 2\n\n$1 = {1.5, 2}", MMA, "B", "line 3: '1.5'"),
        ("00000010 00000011", MMA, "B", "line 1: '00000010'"),
        ("1 2\n3\n4 5", MMA, "B", "line 3: lane 1 takes 2 words, and gets 3 from line 2 on"),
        ("1 2\n" * 31, MMA, "B", "line 31: lane 31 takes 2 words, and gets 0"),
        ("1 2\n" * 33, MMA, "B", "line 33: there is no lane 32"),
        ("lane 0: 1 2\nlane 0: 1 2", MMA, "B", "line 2: lane 0 takes 2 words"),
        ("R0 0x10 17", MMA, "B", "line 1: R0 must have one value"),
        ("R0 1\nR1 1\nR2 1", MMA, "B", "line 3: lane 1 has R2 where others have R0"),
        ("v0 {0 <repeats 32 times>}", MFMA, "B", "line 1: .* each of 64 lanes, not 32"),
        ("v0 {0 <repeats 64 times>}", MFMA, "B", "line 1: .* 2 vector registers, not 1"),
        ("v0 {0 <repeats 999999999 times>}", MFMA, "B", "line 1: .* limit of 262144 words"),
        pytest.param("\n" + "1" * MOST_CHARACTERS, MMA, "B", "line 2: .* limit of 4194304", id="long"),
    ],
)
def test_decoding_is_refused(dump, name, operand, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tl_ext.decode_fragment(dump, name, operand)


PIECES = ["\n", " ", ",", "{", "}", "$1 = ", "R4 ", "v0 ", "lane 3:", "0x3f80", "-7", " <repeats 32 times>", "(gdb)"]


@settings(max_examples=150)
@given(
    st.sampled_from(["plain", "lanes", "session", "rocgdb", "rocgdb print"]),
    st.floats(0, 1),
    st.sampled_from([0, 1, 9, 10**6]),
    st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8),
)
def test_any_text_decodes_or_names_a_line(style, where, cut, pieces):
    text = as_text([[lane, -lane] for lane in range(32)], style)
    at = int(where * len(text))
    text = text[:at] + "".join(pieces) + text[at + cut :]
    try:
        assert tl_ext.decode_fragment(text, MMA, "B").matrix.shape == (8, 16)
    except ValueError as error:
        assert 1 <= int(re.match(r"line (\d+): ", str(error))[1]) <= text.count("\n") + 1
