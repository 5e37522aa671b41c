"""Inline PTX, against exact arithmetic and against a GPU."""

import math
import operator
import struct
from bisect import bisect_right
from fractions import Fraction
from functools import cache, partial
from inspect import signature

import pytest
import tilelang.language as T
import torch
from cases import skip_unless_runs

import tl_ext
from tl_ext.emulator.asm import without_assembly

N, WORD = 256, 2**32 - 1
FORMATS = {
    "f32": (8, 23),
    "tf32": (8, 10),
    "f16": (5, 10),
    "bf16": (8, 7),
    "e4m3": (4, 3),
    "e5m2": (5, 2),
    "e2m1": (2, 1),
}


def signed(word, bits=32):
    return (word + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def value(kind, code):
    """As if the highest exponent held numbers too."""
    exponent_bits, mantissa_bits = FORMATS[kind]
    rest, mantissa = divmod(code % 2 ** (1 + exponent_bits + mantissa_bits), 2**mantissa_bits)
    sign, exponent = divmod(rest, 2**exponent_bits)
    scale = Fraction(2) ** (max(exponent, 1) - 2 ** (exponent_bits - 1) + 1 - mantissa_bits)
    return (-1) ** sign * (mantissa + bool(exponent) * 2**mantissa_bits) * scale


def code_of(kind, x, mode="rn", saturates=False):
    """By a search among the codes."""
    exponent_bits, mantissa_bits = FORMATS[kind]
    sign = 2 ** (exponent_bits + mantissa_bits)
    largest = {"e4m3": 0x7E, "e2m1": 7}.get(kind, sign - 2**mantissa_bits - 1)
    below = bisect_right(range(largest + 1), abs(x), key=partial(value, kind)) - 1
    past, short = abs(x) - value(kind, below), (value(kind, below + 1) if below + 1 < sign else math.inf) - abs(x)
    goes_up = {"rn": (past, below % 2) > (short, 0), "rna": past >= short, "rz": False, "rm": x < 0, "rp": x > 0}[mode]
    return min(below + bool(past and goes_up), largest + (not saturates)) + sign * (x < 0)


def floats(kind, function, mode="rn"):
    """On each part of the words."""
    bits = 1 + sum(FORMATS[kind])

    def on_words(*words):
        parts = ((at, function(*(value(kind, word >> at) for word in words))) for at in range(0, 32, bits))
        return sum(code_of(kind, x, mode) << at for at, x in parts)

    on_words.__signature__ = signature(function)
    return on_words


def narrowed(kind, mode="rn", saturates=False, least=-math.inf):
    def on_words(a, b):
        high, low = (code_of(kind, max(value("f32", word), least), mode, saturates) for word in (a, b))
        return high << (1 + sum(FORMATS[kind])) | low

    return on_words


def widened(kind):
    bits = 1 + sum(FORMATS[kind])
    return lambda a: sum(code_of("f16", value(kind, (a & mask) >> i * bits)) << 16 * i for i in range(2))


mask = 0x7777_3737
"""It leaves no NaN, infinity or negative zero among narrow floats."""


def permuted(a, b, c):
    picked = [(struct.pack("<II", a, b)[c >> at & 7], c >> at & 8) for at in range(0, 16, 4)]
    return int.from_bytes(bytes(255 * (byte >> 7) if is_sign else byte for byte, is_sign in picked), "little")


def field(a, start, length, is_signed):
    bits = [a >> min(start + i, 31) & (is_signed or start + i < 32) for i in range(length)]
    return sum(bit << i for i, bit in enumerate((bits + [is_signed and length and bits[-1]] * 32)[:32]))


def dot(a, b, c):
    return c + sum(map(operator.mul, struct.unpack("4b", a.to_bytes(4)), b.to_bytes(4)))


def fused(a, b, c):
    return a * b + c


def in_16_bits(instruction):
    return f"{{.reg .b16 h; {instruction}; mov.b32 %0, {{h, 0}};}}"


def with_16_bits(instruction):
    return f"{{.reg .b32 t; .reg .b16 low, high; and.b32 t, %1, {mask}; mov.b32 {{low, high}}, t; {instruction};}}"


SMALL = "{.reg .b32 s<2>; and.b32 s0, %2, 63; shr.u32 s1, %3, 26; "
INTEGERS = {
    "lop3.b32 %0, %1, %2, %3, 0xea;": lambda a, b, c: a & b | c,
    "lop3.b32 %0, %1, %2, %3, 0b10011010;": lambda a, b, c: (a & ~b) ^ c,
    "prmt.b32": permuted,
    "xor.b32": operator.xor,
    "not.b32": operator.invert,
    SMALL + "shl.b32 %0, %1, s0;}": lambda a, b: a << b % 64,
    SMALL + "shr.s32 %0, %1, s0;}": lambda a, b: signed(a) >> b % 64,
    SMALL + "shr.u32 %0, %1, s0;}": lambda a, b: a >> b % 64,
    SMALL + "bfe.u32 %0, %1, s0, s1;}": lambda a, b, c: field(a, b % 64, c >> 26, False),
    SMALL + "bfe.s32 %0, %1, s0, s1;}": lambda a, b, c: field(a, b % 64, c >> 26, True),
    "bfi.b32 %0, %1, %2, 20, 16;": lambda a, b: a << 20 | b % 2**20,
    "shf.l.wrap.b32": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    SMALL + "shf.r.clamp.b32 %0, %1, %3, s0;}": lambda a, b, c: (c << 32 | a) >> min(b % 64, 32),
    "popc.b32": lambda a: a.bit_count(),
    "clz.b32": lambda a: 32 - a.bit_length(),
    "bfind.s32": lambda a: max(signed(a), ~signed(a)).bit_length() - 1,
    "brev.b32": lambda a: int(f"{a:032b}"[::-1], 2),
    "sub.sat.s32": lambda a, b: min(max(signed(a) - signed(b), -(2**31)), 2**31 - 1),
    "mul.hi.s32": lambda a, b: signed(a) * signed(b) >> 32,
    "mad.lo.u32": fused,
    "{.reg .u64 w; .reg .b32 low; mul.wide.u32 w, %1, %2; mov.b64 {low, %0}, w;}": lambda a, b: a * b >> 32,
    "div.s32 %0, %1, -7;": lambda a: int(Fraction(signed(a), -7)),
    "rem.u32 %0, %1, 010;": lambda a: a % 8,
    "min.s32": lambda a, b: min(signed(a), signed(b)),
    "max.u32": lambda a, b: max(a, b),
    "abs.s32": lambda a: abs(signed(a)),
    "dp4a.s32.u32": dot,
    "cvt.s32.s8": lambda a: signed(a, 8),
    "cvt.sat.u8.s32": lambda a: min(max(signed(a), 0), 255),
    "{.reg .pred p; setp.lt.s32 p, %1, %2; selp.b32 %0, %3, 5, p;}": lambda a, b, c: c if signed(a) < signed(b) else 5,
    "{.reg .pred p; setp.hi.u32 p, %1, %2; @p mov.b32 %0, 1; @!p mov.b32 %0, %2;}": lambda a, b: 1 if a > b else b,
    "{.reg .b32 t; mov.b32 t, %1; {.reg .b32 t; mov.b32 t, 0;} add.s32 %0, t, 1;}": lambda a: a + 1,
    **{f"cvt.{m}.f32.s32": lambda a, m=m: code_of("f32", signed(a), m) for m in ("rn", "rz", "rm")},
}
FLOATS = {
    **{f"add.{kind}x2": floats(kind, operator.add) for kind in ("f16", "bf16")},
    **{f"sub.{kind}x2": floats(kind, operator.sub) for kind in ("f16", "bf16")},
    **{f"mul.{kind}x2": floats(kind, operator.mul) for kind in ("f16", "bf16")},
    **{f"fma.rn.{kind}x2": floats(kind, fused) for kind in ("f16", "bf16")},
    **{f"fma.{mode}.f32": floats("f32", fused, mode) for mode in ("rn", "rz", "rm", "rp")},
    "fma.rn.relu.f16x2": floats("f16", lambda a, b, c: max(a * b + c, 0)),
    "add.rp.f32": floats("f32", operator.add, "rp"),
    "mul.sat.f32": floats("f32", lambda a, b: min(max(a * b, 0), 1)),
    "div.rz.f32": floats("f32", operator.truediv, "rz"),
    "rcp.rn.f32": floats("f32", lambda a: 1 / a),
    "neg.bf16x2": floats("bf16", operator.neg),
    "max.f16x2": floats("f16", lambda a, b: max(a, b)),
    "min.xorsign.abs.f32": floats("f32", lambda a, b: min(abs(a), abs(b)) * (1 if a * b > 0 else -1)),
    "fma.rn.f32 %0, %1, 0f3FC00000, -0.75;": floats("f32", lambda a: a * Fraction(3, 2) - Fraction(3, 4)),
    "{.reg .pred p; setp.geu.f32 p, %1, %2; selp.f32 %0, %1, %2, p;}": floats("f32", lambda a, b: max(a, b)),
    "cvt.rn.f16x2.f32": narrowed("f16"),
    "cvt.rz.bf16x2.f32": narrowed("bf16", "rz"),
    "cvt.rn.relu.satfinite.f16x2.f32": narrowed("f16", saturates=True, least=0),
    in_16_bits("cvt.rn.satfinite.e4m3x2.f32 h, %1, %2"): narrowed("e4m3", saturates=True),
    in_16_bits("cvt.rn.satfinite.e5m2x2.f32 h, %1, %2"): narrowed("e5m2", saturates=True),
    with_16_bits("cvt.rn.f16x2.e4m3x2 %0, low"): widened("e4m3"),
    with_16_bits("cvt.f32.f16 %0, high"): lambda a: code_of("f32", value("f16", (a & mask) >> 16)),
    "cvt.rna.tf32.f32": lambda a: code_of("tf32", value("f32", a), "rna") << 13,
    "cvt.rni.s32.f32": lambda a: min(max(round(value("f32", a)), -(2**31)), 2**31 - 1),
    "cvt.rmi.u8.f32": lambda a: min(max(math.floor(value("f32", a)), 0), 255),
}
ONLY_ON_BLACKWELL = {
    "{.reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, %1, %2; cvt.u32.u8 %0, t;}": narrowed("e2m1", saturates=True),
    with_16_bits(".reg .b8 x, y; mov.b16 {x, y}, low; cvt.rn.f16x2.e2m1x2 %0, x"): widened("e2m1"),
    in_16_bits("cvt.rp.satfinite.ue8m0x2.f32 h, 0f00000000, %1"): lambda a: (
        127 + math.ceil(math.log2(abs(value("f32", a))))
    ),
}
APPROXIMATE = {
    "ex2.approx.ftz.f32": torch.exp2,
    "lg2.approx.f32": torch.log2,
    "rcp.approx.ftz.f32": torch.reciprocal,
    "rsqrt.approx.f32": torch.rsqrt,
    "sin.approx.f32": torch.sin,
    "tanh.approx.f32": torch.tanh,
}
ON_HOPPER = {**INTEGERS, **FLOATS, **dict.fromkeys(APPROXIMATE, operator.neg)}


def program_of(function, rows):
    """Thread t calls `function(X, Y, t)`. X has three rows."""

    @T.prim_func
    def main(X: T.Tensor((3, N), "int32"), Y: T.Tensor((rows, N), "int32")):
        with T.Kernel(1, threads=N):
            T.import_source(f"__device__ void own(const int* X, int* Y, int t) {{\n{function}\n}}\n")
            T.call_extern("handle", "own", T.address_of(X[0, 0]), T.address_of(Y[0, 0]), T.get_thread_binding())

    return main


@cache
def kernel_of(target):
    instructions, lines = ON_HOPPER | (ONLY_ON_BLACKWELL if target == "sm_100a" else {}), []
    for row, (text, reference) in enumerate(instructions.items()):
        whole = text if "%" in text else f"{text} %0, {', '.join(f'%{i + 1}' for i in range(sources(reference)))};"
        inputs = ", ".join(f'"r"(X[{i * N} + t])' for i in range(3))
        lines.append(f'asm volatile("{whole}" : "=r"(Y[{row * N} + t])\n    : {inputs});')
    return list(instructions), tl_ext.compile(program_of("\n".join(lines), len(lines)), target)


def sources(reference):
    return sum(each.default is each.empty for each in signature(reference).parameters.values())


def results(target, x, run="emulate"):
    names, kernel = kernel_of(target)
    getattr(kernel, run)(x, y := torch.full((len(names), N), -12345, dtype=torch.int32, device=x.device))
    return dict(zip(names, y.cpu(), strict=True))


def words():
    x = torch.randint(-(2**31), 2**31, (3, N), dtype=torch.int32)
    x[:, :64] = torch.cartesian_prod(*[torch.tensor([0, -1, 2**31 - 1, -(2**31)])] * 3).T
    return x


def finite_words():
    """As f32, f16 or bf16 they are finite and not 0, over a wide range."""
    halves = torch.randint(0x0001, 0x7C00, (3, N, 2))
    halves[:, N // 4 :] = torch.randint(0x3A00, 0x4500, (3, N - N // 4, 2))
    return (halves - 0x8000 * torch.randint(2, halves.shape)).short().view(torch.int32)[..., 0]


@pytest.mark.parametrize(
    ("instructions", "inputs"),
    [(INTEGERS, words), (FLOATS | ONLY_ON_BLACKWELL, finite_words)],
    ids=["integers", "floats"],
)
def test_instructions_are_exact(instructions, inputs):
    got = results("sm_100a", x := inputs())
    columns = (x.long() & WORD).T.tolist()
    for name, reference in instructions.items():
        expected = [signed(reference(*column[: sources(reference)])) for column in columns]
        assert got[name].tolist() == expected, name


def test_approximate_instructions():
    got = results("sm_100a", (x := torch.rand(3, N) * 3 + 0.01).view(torch.int32))
    for name, reference in APPROXIMATE.items():
        assert torch.equal(got[name].view(torch.float32), reference(x[0].double()).float()), name


@pytest.mark.cuda
def test_instructions_give_a_gpus_bits():
    skip_unless_runs("sm_90a")
    specials = torch.tensor([0, -0x8000, 1, 0x3C00, 0x7BFF, 0x7C00, 0x7F80, -0x80, 0x7FFF, -0x7FFF], dtype=torch.int16)
    different = set()
    for x in words(), finite_words(), specials[torch.randint(len(specials), (3, 2 * N))].view(torch.int32):
        emulated, real = results("sm_90a", x), results("sm_90a", x.cuda(), "__call__")
        for name in (*INTEGERS, *FLOATS):
            same = emulated[name] == real[name]
            if name.startswith(("cvt.rna", "neg")) or "cvt.f32.f16" in name:  # The manual leaves their NaNs open.
                kind = torch.bfloat16 if name.startswith("neg") else torch.float32
                same |= x[0].view(kind).isnan().view(N, -1).any(1) | real[name].view(torch.float32).isnan()
            different |= {
                (name, *map(hex, (*x[:, at].tolist(), emulated[name][at], real[name][at])))
                for at in (~same).nonzero()[:2, 0]
            }
    assert not different, sorted(different)
    x = (torch.rand(3, N) * 3 + 0.01).view(torch.int32)
    emulated, real = results("sm_90a", x), results("sm_90a", x.cuda(), "__call__")
    for name in APPROXIMATE:  # Within the manual's bounds.
        error = 2**-11 if "tanh" in name else 2**-20
        torch.testing.assert_close(
            emulated[name].view(torch.float32), real[name].view(torch.float32), rtol=error, atol=2**-20
        )


TOGETHER = r"""
  int v[4], lane, a[4], b[2], sums[4] = {};
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  asm("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4 + 16];"
      : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "l"(X + t / 4 * 4));
  asm("st.global.u32 [%0], %1;" :: "l"(Y + t), "r"(v[t % 4]) : "memory");
  asm("{ .reg .b32 x; ld.s8 x, [%1]; shfl.sync.bfly.b32 %0, x, 5, 31, -1; }" : "=r"(Y[256 + t]) : "l"(X + t));
  asm("{ .reg .pred p; shfl.sync.up.b32 %0|p, %1, 3, 0x1800, -1; @!p mov.b32 %0, 0; }" : "=r"(Y[512 + t]) : "r"(X[t]));
  asm("{ .reg .pred p; setp.lt.s32 p, %1, 0; vote.sync.ballot.b32 %0, !p, -1; }" : "=r"(Y[768 + t]) : "r"(X[t]));
  asm("redux.sync.max.s32 %0, %1, 0xffffffff;" : "=r"(Y[1024 + t]) : "r"(X[t]));
  Y[1280 + t] = 0;
  unsigned tile;
  asm("{ .reg .u64 wide; cvta.to.shared.u64 wide, %1; cvt.u32.u64 %0, wide; }" : "=r"(tile) : "l"(shared));
  asm volatile("{ .reg .pred skips; setp.eq.s32 skips, %2, 255; cp.async.ca.shared.global [%0], [%1], 4, skips; }"
      :: "r"(tile + 4 * t), "l"(X + t), "r"(t) : "memory");
  asm volatile("cp.async.commit_group;\n\t" /* a comment, with a ) */ "cp.async.wait_group 0;" ::: "memory");
  asm volatile("membar.cta;" ::: "memory");
  asm volatile("bar.sync 1, 256;" ::: "memory");
  asm volatile("red.global.add.s32 [%0], %1;" :: "l"(Y + 1280 + lane), "r"(t) : "memory");
  asm volatile("ld.shared.u32 %0, [%1 + -4];" : "=r"(Y[1536 + t]) : "r"(tile + 4 * (256 - t)));
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(tile + lane % 16 * 32 + lane / 16 * 16));
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
      : "=r"(b[0]), "=r"(b[1])
      : "r"(unsigned(__cvta_generic_to_shared(shared + 128)) + lane % 8 * 32 + lane / 8 % 2 * 16));
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  Y[1792 + t] = sums[t / 32 % 4];
"""


def together(function=TOGETHER):
    @T.prim_func
    def main(X: T.Tensor((3, N), "int32"), Y: T.Tensor((8, N), "int32")):
        with T.Kernel(1, threads=N):
            tile = T.alloc_shared((N,), "int32")
            T.import_source(f"__device__ void own(const int* X, int* Y, int* shared, int t) {{{function}}}\n")
            places = T.address_of(X[0, 0]), T.address_of(Y[0, 0]), T.access_ptr(tile, "rw")
            T.call_extern("handle", "own", *places, T.get_thread_binding())

    return main


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_instructions_on_memory_and_warps(device):
    target = "sm_80" if device == "cpu" else skip_unless_runs("sm_90a") or "sm_90a"
    kernel, x, y = (
        tl_ext.compile(together(), target),
        words(),
        torch.full((8, N), -12345, dtype=torch.int32, device=device),
    )
    kernel.emulate(x, y) if device == "cpu" else kernel(x.cuda(), y)
    t, row = torch.arange(N), x[0].long()
    matrices = x[0].view(torch.int8).view(-1, 32).long()
    product = matrices[:16] @ matrices[16:24].T
    expected = (
        x.view(-1)[4 : N + 4],
        row.to(torch.int8)[t ^ 5],
        torch.where(t % 8 >= 3, row[t - 3], 0),
        ((row >= 0) * 2 ** (t % 32)).view(-1, 32).sum(1)[t // 32],
        row.view(-1, 32).amax(1)[t // 32],
        torch.cat([t.view(-1, 32).sum(0), torch.zeros(N - 32)]),
        row.flip(0) * (t > 0),
        product[t % 32 // 4 + t // 64 % 2 * 8, t % 4 * 2 + t // 32 % 2],
    )
    assert y.tolist() == [each.int().tolist() for each in expected]


def test_check_follows_inline_assembly():
    assert not tl_ext.check(together(), "sm_80").faults
    faulty = TOGETHER.replace("bar.sync 1, 256;", "").replace("[%4 + 16]", "[%4]")
    assert ("race", "tile") in {(each.kind, each.buffer) for each in tl_ext.check(together(faulty), "sm_80").faults}


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("mul24.lo.s32 %0, %0, %0;", "the instruction mul24.lo.s32"),
        ("add.cc.u32 %0, %0, %0;", "the instruction add.cc.u32"),
        ("add.s32 %0, %0;", "the instruction add.s32"),
        ("AGAIN: bra AGAIN;", "the label AGAIN"),
        ("mov.u32 %0, %%clock;", "the operand %%clock"),
        ("mov.u32 %0, %1;", "the operand %1"),
        ("add.f32 %0, %0, 1;", "the integer 1 as an operand of f32"),
        (r"mov.u32 %0, \");abort();", "the operand"),
        ("v_mov_b32 %0, 0", "the text v_mov_b32 %0 0"),
    ],
)
def test_other_assembly_is_refused_by_name(template, words):
    code = without_assembly(f'asm("{template}"\n : "+r"(x));\n')
    assert code.startswith(f'emu::unsupported("{words}')
    assert code.endswith(' in inline assembly");\n\n')
    assert code.count('"') == 2


def test_only_statements_are_taken_for_assembly():
    source = '// asm("a")\n/* asm("b") */ f("asm(", \'"\'); int plasm(int);\n'
    assert without_assembly(source) == source
    for hidden in 'asm("add." #type " %0, %0, 1;" : "+r"(x));', "#define PTX asm volatile\n", 'asm goto("ret;");':
        with pytest.raises(RuntimeError, match="does not support inline assembly that"):
            without_assembly(hidden)
