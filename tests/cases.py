"""The calls of tl_matmul that the tests build, run on a GPU, and emulate."""

import re
from dataclasses import replace
from itertools import combinations, product

import pytest

from tl_ext import Config
from tl_ext.bench.case import Case
from tl_ext.intrinsics.device import can_run
from tl_ext.intrinsics.isa.targets import TARGETS

NVIDIA = [name for name, target in TARGETS.items() if not target.is_amd]
AMD = [name for name, target in TARGETS.items() if target.is_amd]

FP8 = ["e4m3", "e5m2"]
WEIGHTS = {"plain": (False, False), "shuffled": (True, False), "direct": (True, True)}
FLAGS = [[False, True], [True, False], [1, 2], list(WEIGHTS)]

WHOLE = 256, 512, 640
RAGGED = 208, 336, 720  # Whole 16-byte vectors whichever way a matrix lies, but not whole tiles.
ODD = 129, 257, 1000
NAMED = [(1, 1, 1), (64, 64, 24), ODD]


def dtypes(target):
    """Those of a target. None stands for NVIDIA's oldest that has each, whose source also runs on later GPUs."""
    extra = {"sm_80": ["tf32"], "sm_86": ["tf32"], "gfx90a": [], "gfx1100": [], "gfx950": FP8, "gfx1201": FP8}
    extra["gfx942"] = ["tf32", "e4m3fnuz", "e5m2fnuz"]
    return ["fp16", "bf16", "int8", *extra.get(target, ["tf32", *FP8])]


def oldest(dtype):
    return "sm_89" if dtype in FP8 else "sm_80"


def skip_unless_runs(target):
    if not can_run(TARGETS[target]):
        pytest.skip(f"this GPU does not run {target}")


def gpu_mark(target):
    return pytest.mark.rocm if target in AMD else pytest.mark.cuda


def with_gpu_marks(cases, target_at=0):
    """Parameters, each for the GPU of the target among its values."""
    return [pytest.param(*each.values, marks=[*each.marks, gpu_mark(each.values[target_at])]) for each in cases]


def flagged(target, shape, dtype, a_transposed, b_transposed, k_pack, weight, out=None):
    flags = a_transposed, b_transposed, k_pack, *WEIGHTS[weight]
    return Case(*shape, dtype, out, None, *flags, target=target or oldest(dtype))


def label(case):
    flags = ["at"] * case.a_transposed + ["bt"] * case.b_transposed + [f"pack{case.k_pack}"]
    flags += ["direct"] if case.b_g2l_load else ["shuffled"] * case.b_preshuffle
    flags += [case.staging if isinstance(case.staging, str) else ",".join(case.staging)] if case.staging else []
    config = [
        f"{name}={value}".replace(" ", "")
        for name, value in vars(case.config).items()
        if value != getattr(Config(), name)
    ]
    types = ">".join(filter(None, [case.dtype, case.accum, case.out]))
    return "-".join([case.target, f"{case.m}x{case.n}x{case.k}", types, *flags, *config])


def moving_bases(ptx):
    """The registers that start at shared memory's address and change. ptxas 13.0 has taken one for that address."""
    starts = re.findall(r"mov\.u32\s+(%r\d+), buf_dyn_shmem;", ptx)
    return [each for each in starts if re.search(rf"add\.s32\s+{each},", ptx)]


def slowdowns(build):
    """What ptxas did that no result shows: it serialised wgmma, added a wait for it, or spilled."""
    serialised = re.findall(r"C75\d\d.*(?:are serialized|warpgroup\.wait is injected).*", build.assembly.log)
    return serialised + [f"spills {size} bytes" for size in [build.assembly.resources.spill_bytes] if size]


def sampled(cases, always):
    """Those that are not in `always` run only with --all."""
    return [pytest.param(*case, marks=[] if case in always else pytest.mark.exhaustive) for case in cases]


def one_in(step, cases):
    """The others run only with --all."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return sampled(rows, rows[::step])


def params(sample, rest=(), *, on_gpu=False):
    """`rest` runs only with --all."""

    def param(case):
        marks = [pytest.mark.exhaustive] * (case not in sample) + [gpu_mark(case.target)] * on_gpu
        return pytest.param(case, id=label(case), marks=marks)

    return [param(case) for case in dict.fromkeys([*sample, *rest])]


def covering(axes):
    """A few of the axes' combinations, among which every pair of values occurs."""
    candidates = {row: set(combinations(enumerate(row), 2)) for row in product(*axes)}
    missing = set().union(*candidates.values())
    while missing:
        best = max(candidates, key=lambda row: len(candidates[row] & missing))
        missing -= candidates[best]
        yield best


def pairwise(target):
    """Every pair of values, of the dtype, the flags, the output's dtype and the kind of shape."""
    rows = covering([dtypes(target), [WHOLE, RAGGED, ODD], *FLAGS, [None, "fp16", "fp32"]])
    return [flagged(target, shape, dtype, *rest) for dtype, shape, *rest in rows]


def every_flag(target):
    return [flagged(target, RAGGED, *values) for values in product(dtypes(target), *FLAGS)]


def named(target):
    wanted = [dtype for dtype in dtypes(target) if dtype in ("bf16", "int8", "e4m3", "e4m3fnuz")]
    return [Case(*shape, dtype, target=target or oldest(dtype)) for shape in NAMED for dtype in wanted]


def persistent(dtype, shape=RAGGED, *, out=None, accum=None, flags=(), target="sm_90a", **config):
    return Case(*shape, dtype, out, accum, *flags, target=target, config=Config(schedule="persistent", **config))


def tiled(dtype, shape=RAGGED, *, out=None, accum=None, flags=(), target=None, **config):
    case = Case(*shape, dtype, out, accum, *flags, target=target or oldest(dtype))
    return replace(case, config=Config(schedule="tiled", **config))


BOTH_TRANSPOSED, SHUFFLED, SHUFFLED_KN = (True, False), (False, True, 1, True), (False, False, 2, True)
TALL = 1168, 528, 320  # Several panels of tiles, of which the last is lower.

# The large shapes' tiles at small sizes, few blocks with many tiles each, and tiles that are no powers of two.
CONFIGURED = [
    *(persistent(d, TALL, tile=(128, 256, k), blocks=4) for d, k in [("bf16", 64), ("int8", 128), ("e4m3", 128)]),
    persistent("tf32", TALL, tile=(128, 128, 64), blocks=2, stages=2),
    persistent("fp16", TALL, flags=BOTH_TRANSPOSED, tile=(128, 256, 64), blocks=6, panel=3),
    persistent("bf16", TALL, flags=BOTH_TRANSPOSED, tile=(256, 96, 32), warps=(8, 1), blocks=3),
    persistent("bf16", TALL, flags=SHUFFLED, tile=(128, 192, 128), blocks=4),
    persistent("int8", TALL, flags=SHUFFLED_KN, tile=(64, 96, 64), warps=(4, 2), blocks=2),
    persistent("e5m2", TALL, tile=(256, 128, 256), warps=(8, 1), blocks=3),
    persistent("e4m3", TALL, tile=(128, 192, 128), warps=(8, 1), blocks=2),  # Its warpgroups alternate.
    persistent("e4m3", TALL, tile=(128, 256, 128), fast_accum=True, blocks=5),
    persistent("fp16", TALL, accum="fp16", tile=(128, 176, 16), blocks=1, stages=5),
    persistent("bf16", (200, 257, 320), tile=(64, 24, 64), blocks=2),
    persistent("int8", out="bf16", tile=(64, 512, 32), warps=(4, 2)),
    tiled("bf16", TALL, tile=(128, 256, 32), warps=(2, 4), panel=3),
    tiled("bf16", flags=BOTH_TRANSPOSED, tile=(96, 72, 48), warps=(2, 3), stages=2),
    tiled("fp16", accum="fp16", tile=(16, 8, 16), warps=(1, 1), stages=5),
    tiled("int8", ODD, flags=(False, True, 1, True, True), tile=(48, 96, 192), warps=(1, 4)),
    tiled("e4m3", tile=(128, 128, 64), warps=(2, 2), fast_accum=True),
    tiled("bf16", TALL, target="sm_90a", tile=(128, 128, 64), warps=(2, 2)),
    tiled("tf32", (67, 35, 99), flags=BOTH_TRANSPOSED),
    tiled("int8", (67, 35, 99)),
]
CONFIGURED += [
    persistent("bf16", ODD, tile=(128, 256, 64), tma=False, blocks=2),
    persistent("int8", flags=SHUFFLED, tma=False),
    *(persistent(d, TALL, target="sm_100a", tile=(128, 256, k), blocks=4) for d, k in [("bf16", 64), ("int8", 128)]),
    persistent("bf16", (128, 256, 64), target="sm_100a", tile=(128, 256, 64), tma=False),
    persistent("fp16", ODD, target="sm_100a", flags=BOTH_TRANSPOSED, tile=(128, 256, 64), tma=False, blocks=1),
    persistent("e4m3", TALL, target="sm_100a", flags=BOTH_TRANSPOSED, tile=(256, 96, 64), blocks=3),
    persistent("e5m2", TALL, target="sm_100a", flags=SHUFFLED_KN, tile=(256, 128, 128), warps=(8, 1), blocks=2),
    persistent("tf32", TALL, target="sm_100a", tile=(128, 96, 64), warps=(4, 2), blocks=5, stages=2),
    Case(*RAGGED, "fp16", None, "fp16", target="sm_100a"),
    Case(*RAGGED, "e4m3", target="sm_120"),
    Case(*RAGGED, "int8", target="sm_86"),
    tiled("fp16", TALL, target="gfx942", tile=(256, 256, 32), warps=(2, 4), panel=3),
    tiled("int8", TALL, target="gfx950", flags=SHUFFLED, tile=(256, 128, 128), warps=(4, 2), stages=3),
    tiled("bf16", target="gfx90a", flags=BOTH_TRANSPOSED, tile=(96, 48, 48), warps=(2, 3)),
    tiled("fp16", target="gfx1100", accum="fp16", tile=(48, 96, 16), warps=(1, 2)),
    tiled("bf16", (67, 35, 99), target="gfx1201", accum="bf16"),
]
# Hopper's own choice for a small M, and with one field given.
CONFIGURED += [
    *(persistent(d, (m, 200, 4112)) for d, m in [("bf16", 19), ("int8", 1), ("e4m3", 70), ("tf32", 8)]),
    *(persistent("bf16", TALL, **field) for field in [{"blocks": 3}, {"panel": 3}, {"stages": 2}, {"warps": (1, 8)}]),
    persistent("bf16", ODD, tile=(48, 64, 64), warps=(1, 4), tma=False),
    persistent("bf16", (104, 328, 72), tile=(16, 64, 64), warps=(1, 4), blocks=1),  # More tiles than a warp has lanes.
]

# The preshuffled MFMA matmul, and what goes silently wrong in kernels of its kind.
MFMA = [
    *(
        flagged("gfx942", (256, 256, 256 * k_pack), "int8", False, b_transposed, k_pack, weight)
        for k_pack, b_transposed, weight in product([1, 2], [True, False], ["shuffled", "direct"])
    ),
    flagged("gfx942", (256, 256, 256), "int8", False, True, 1, "plain"),
    flagged("gfx942", (256, 256, 256), "fp16", False, True, 1, "shuffled"),
    flagged("gfx942", (256, 256, 256), "fp16", False, True, 2, "shuffled"),
    flagged("gfx942", (256, 256, 384), "int8", False, True, 2, "shuffled"),
    flagged("gfx942", (250, 203, 256), "int8", False, True, 1, "direct"),
    flagged("gfx942", (256, 256, 256), "int8", True, True, 1, "shuffled"),
]

WAYS = ["streamed", "resident", "direct"]
STAGING_NAMES = ["ref_ref", "load_ref", "load_load"]


def staged(target, a, b, shape=RAGGED, dtype="fp16", flags=(False, False), **config):
    """A block with a resident operand takes several tiles."""
    config = {"blocks": 3} | config if "resident" in (a, b) else config
    case = Case(*shape, dtype, None, None, *flags, target=target, config=Config(**config), staging=(a, b))
    return replace(case, b_preshuffle=case.b_preshuffle or b == "direct")


STAGED_SAMPLE = [
    staged("sm_80", "resident", "direct"),
    staged("sm_80", "direct", "streamed", ODD),
    staged("sm_80", "streamed", "resident", ODD, "int8"),
    staged("gfx942", "resident", "streamed", ODD),
    staged("gfx942", "direct", "resident"),
    staged("gfx942", "resident", "resident", dtype="int8"),
    staged("sm_90a", "resident", "streamed", TALL, "e4m3", (False, True)),
    staged("sm_90a", "streamed", "resident", TALL, flags=SHUFFLED),
    staged("sm_100a", "resident", "streamed", TALL, flags=BOTH_TRANSPOSED),
]
STAGED = STAGED_SAMPLE + [
    staged(target, a, b, shape)
    for target, a, b, shape in product(["sm_80", "sm_90a", "gfx942"], WAYS, WAYS, [RAGGED, ODD])
    if target != "sm_90a" or shape is RAGGED
]
STAGED += [
    *(
        Case(256, 256, 256, "fp16", b_transposed=False, target=t, staging=name)
        for t in TARGETS
        for name in STAGING_NAMES
    ),
    staged("sm_90a", "resident", "streamed", ODD, schedule="persistent", tma=False),
    staged("sm_90a", "streamed", "resident", schedule="tiled"),
    staged("sm_90a", "streamed", "resident", tile=(48, 64, 64), warps=(1, 4)),
    staged("sm_90a", "direct", "resident", dtype="e4m3", flags=(False, True)),
    staged("sm_100a", "resident", "resident", tma=False),
    staged("sm_100a", "streamed", "resident", TALL, "int8", SHUFFLED),
    staged("sm_80", "direct", "streamed", flags=BOTH_TRANSPOSED),
    staged("sm_80", "direct", "resident", dtype="tf32"),
    staged("sm_80", "direct", "streamed", dtype="int8", flags=SHUFFLED_KN),
    staged("sm_80", "resident", "streamed", (1, 1, 1)),
    staged("gfx1100", "direct", "resident", ODD, flags=BOTH_TRANSPOSED),
    staged("gfx950", "resident", "direct", TALL, "e4m3", stages=3),
]

GROUPS = [None, "sm_90a", "sm_100a", *AMD]
CASES = [case for target in GROUPS for case in pairwise(target) + named(target)] + CONFIGURED + MFMA + STAGED
EVERY_FLAG = [case for target in GROUPS for case in every_flag(target)]
