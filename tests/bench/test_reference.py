"""The comparison that the other tests rely on must itself notice faults."""

import pytest
import torch

from tl_ext.bench.case import Case


def product(a, b):
    return a.double() @ b.double().T


def with_a_hole(a, b, c):
    c[:, :-1] = product(a, b)[:, :-1]


FAULTS = {
    "a dropped tail": lambda a, b, c: c.copy_(product(a[:, :-1], b[:, :-1])),
    "an unwritten column": with_a_hole,
    "swapped rows": lambda a, b, c: c.copy_(product(a, b).roll(1, 0)),
}
DTYPES = ["fp16", "bf16", "tf32", "int8", "e4m3"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("whole", [False, True])
def test_it_passes_the_product_and_fails_each_fault(dtype, whole):
    case = Case(24, 40, 1000, dtype)
    assert not case.check(lambda a, b, c: c.copy_(product(a, b)), "cpu", whole=whole).wrong
    assert [name for name, run in FAULTS.items() if not case.check(run, "cpu", whole=whole).wrong] == []


def test_it_fails_sums_in_a_narrower_accumulator():
    def run(a, b, c):
        c.copy_(sum(product(a[:, k : k + 16], b[:, k : k + 16]).to(torch.bfloat16) for k in range(0, 256, 16)))

    assert "differ from torch" in str(Case(24, 40, 256, "bf16", "fp32").check(run, "cpu"))
