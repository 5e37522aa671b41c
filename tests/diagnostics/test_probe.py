"""The probe, and its words for sets of indices."""

import pytest
import tilelang.language as T
import torch
from cases import persistent, sampled
from faulty_kernels import epilogue

import tl_ext
from tl_ext.bench.case import Case
from tl_ext.diagnostics.indices import chosen, coverage
from tl_ext.intrinsics.device import gpu_arch

BROKEN = {
    "pairs": (lambda i, j: (i, j, j % 8 < 2), ["only columns ≡ 0, 1 (mod 8) are written"]),
    "rows": (
        lambda i, j: (i + 8 * (T.cast(i // 8 == 1, "int32") - T.cast(i // 8 == 2, "int32")), j, True),
        ["rows 8–15 hold rows 16–23", "rows 16–23 hold rows 8–15"],
    ),
    "blocks": (lambda i, j: (i // 8 * 8 + j % 8, j // 8 * 8 + i % 8, True), ["each 8×8 block is transposed"]),
    "both": (
        lambda i, j: (i, j ^ 1, i < 24),
        [
            "only rows 0–23 are written",
            "columns ≡ 0 (mod 2) hold columns ≡ 1 (mod 2)",
            "columns ≡ 1 (mod 2) hold columns ≡ 0 (mod 2)",
        ],
    ),
    "skewed": (
        lambda i, j: (i, j ^ i % 2, True),
        [
            "rows ≡ 1 (mod 2) hold other elements' values: "
            + ", ".join(f"[1, {j}] holds [1, {j ^ 1}]" for j in range(6))
            + ", …"
        ],
    ),
}


def assert_named(name):
    place, patterns = BROKEN[name]
    found = tl_ext.probe(epilogue(place), "sm_80")
    assert found.patterns == patterns
    assert found.is_emulated == (gpu_arch() is None)
    if name == "rows":
        assert found.rows[:, 0].tolist() == [*range(8), *range(16, 24), *range(8, 16), *range(24, 32)]
        assert found.written.all()
        assert torch.equal(found.columns, torch.arange(48).expand(32, 48))


@pytest.mark.parametrize("name", sampled([(name,) for name in BROKEN], [("pairs",), ("rows",), ("blocks",)]))
def test_it_names_the_pattern(name):
    assert_named(name)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["pairs", "rows"])
def test_on_a_gpu(name):
    assert_named(name)


RIGHT = [
    persistent("bf16", (128, 256, 64), target="sm_100a", tile=(128, 256, 64), tma=False),
    Case(70, 70, 70, "e5m2", a_transposed=True, b_transposed=False, target="sm_89"),
    Case(64, 64, 64, "int8", b_transposed=False, k_pack=2, b_preshuffle=True, target="gfx942"),
    Case(64, 64, 64, "fp16", b_transposed=False, b_preshuffle=True, target="gfx942"),
    Case(1, 600, 24, "int8", "fp16", b_preshuffle=True, target="sm_80"),
]


@pytest.mark.parametrize("case", sampled([(case,) for case in RIGHT], [(RIGHT[0],)]))
def test_it_passes_right_kernels(case):
    found = tl_ext.probe(case.program())
    assert str(found) == "every element is written, and holds its own value"
    assert torch.equal(found.rows * case.n + found.columns, torch.arange(case.m * case.n).view(case.m, case.n))


def of_shapes(a, b, c):
    @T.prim_func
    def main(A: T.Tensor(a, "float16"), B: T.Tensor(b, "float16"), C: T.Tensor(c, "float16")):
        with T.Kernel(1, threads=1):
            C[(0,) * len(c)] = 100

    return main


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((8, 4), (4, 8), (2, 8, 8)), "with a 2-D C"),
        (((T.dynamic("m"), 4), (4, 8), (8, 8)), "of fixed shapes"),
        (((7, 4), (4, 8), (8, 8)), r"A must be \[M, K\] or \[K, M\]"),
        (((8, 4), (5, 8), (8, 8)), r"B must be \[8, 4\] or \[4, 8\]"),
        (((2**14, 4), (4, 2**14), (2**14, 2**14)), "67108864 elements in all"),
    ],
)
def test_refusals(shapes, message):
    with pytest.raises(ValueError, match=message):
        tl_ext.probe(of_shapes(*shapes), "sm_80")


def test_a_value_from_no_ramp():
    assert tl_ext.probe(of_shapes((8, 4), (4, 8), (8, 8)), "sm_80").patterns == [
        "only rows 0 and columns 0 are written",
        "rows 0 and columns 0 hold values that belong to no element",
    ]


def test_words():
    i, j = torch.arange(32)[:, None], torch.arange(40)
    assert chosen(j % 16 >= 8) == "≡ 8–15 (mod 16)"
    assert chosen((j < 3) | (j == 30)) == "0–2, 30"
    assert coverage((i // 8 != 1) & (j >= 0)) == "rows 8–15 are not written"
    assert coverage((i != 3) | (j != 5)) == "rows 3 and columns 5 are not written"
    assert coverage(i != j) == "32 elements are not written, within columns 0–31, first [0, 0]"
    assert coverage(j < 0) == "nothing is written"
