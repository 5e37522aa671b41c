"""Times each way of staging in fp16, with B as [K, N]. It needs a GPU."""

from contextlib import suppress
from functools import partial

import tl_ext
from tl_ext.bench.case import Case
from tl_ext.bench.race import race

S, R, D = "streamed", "resident", "direct"
SHAPES = [
    (256, 256, 256),
    (8192, 8192, 128),
    (8192, 8192, 512),
    (4096, 4096, 2048),
    (65536, 256, 256),
    (128, 65536, 512),
    (16, 28672, 4096),
]
STAGINGS = [(S, S), (R, S), (S, R), (R, R), (D, S), (S, D), (D, D)]
COPIES = 16


def cases(shape):
    """A direct B is preshuffled."""
    flags = {"b_transposed": False}
    return {
        ", ".join(ways): Case(*shape, "fp16", **flags, b_preshuffle=ways[1] == D, staging=ways) for ways in STAGINGS
    }


def entrants(named_cases):
    found = {}
    for name, case in named_cases.items():
        with suppress(ValueError):  # The panels do not fit.
            kernel = tl_ext.compile(case.program())
            assert not case.check(kernel).wrong, name
            a, b, c = case.arguments(*case.operands())
            found[name] = [partial(kernel, a, b.clone(), c) for _ in range(COPIES)]
    return found


if __name__ == "__main__":
    for shape in SHAPES:
        print("x".join(map(str, shape)))
        for name, time in race(entrants(cases(shape))).items():
            print(f"  {name}: {time:.1f} us")
