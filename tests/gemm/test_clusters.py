"""Hopper's kernels at each width, with K split and with multicast, whether or not the model would choose that."""

from dataclasses import replace
from importlib import import_module
from itertools import product
from math import prod

import pytest
import torch
from calls import BF16, assert_product, poisoned, random
from cases import BOTH_TRANSPOSED, SHUFFLED, SHUFFLED_KN, label, persistent, sampled, skip_unless_runs
from schemes import activations, assert_linear, weight

import tl_ext
from tl_ext.bench.case import Case
from tl_ext.gemm import GemmConfig, GemmDesc, Shape, factory, gemm_kernel
from tl_ext.gemm.heuristics import candidates, ranked
from tl_ext.intrinsics.device import EMULATED
from tl_ext.intrinsics.isa import TARGETS, as_dtype
from tl_ext.ops import layer
from tl_ext.ops.linear import forget_choices
from tl_ext.ops.tensors import output_dtype
from tl_ext.runtime import context_of
from tl_ext.runtime.host_program import HostProgram
from tl_ext.weights.header import parse

TARGET, FP32 = "sm_90a", torch.float32
MOST_EMULATED = 2**28
matmul_module = import_module("tl_ext.ops.matmul")


def swapped(m, n, k, warpgroups, stages, **launch):
    return GemmConfig("persistent", (m, n, k), (1, 4 * warpgroups), stages, **launch)


def unswapped(m, n, k, stages, **launch):
    return GemmConfig("persistent", (m, n, k), (m // 16, 1), stages, **launch)


def both_places(cases, always):
    """Without --all, the first few are emulated, and two in three run on a GPU."""
    marks = [[pytest.mark.exhaustive] * (i >= always) for i in range(len(cases))]
    emulated = [pytest.param(TARGET, *case, marks=each) for case, each in zip(cases, marks, strict=True)]
    marks = [[pytest.mark.cuda, *[pytest.mark.exhaustive] * (i % 3 == 2)] for i in range(len(cases))]
    return emulated + [pytest.param("cuda", *case, marks=each) for case, each in zip(cases, marks, strict=True)]


def name(value):
    return label(value) if isinstance(value, Case) else str(value)


@pytest.fixture
def device(place):
    if place == "cuda":
        skip_unless_runs(TARGET)
    return "cuda" if place == "cuda" else "cpu"


@pytest.fixture
def force(monkeypatch):
    """Makes `linear`, `matmul` and `tl_matmul` take a configuration."""

    def forget():
        forget_choices()
        matmul_module._launch.cache_clear()  # noqa: SLF001

    def force(config):
        forget()
        monkeypatch.setattr(layer, "shortlist", lambda *_: [])
        for module in (layer, matmul_module, factory):
            monkeypatch.setattr(module, "fastest", lambda *_: config)

    yield force
    forget()


def launches(kernel):
    """Each with its M, its whole tiles along N, and its tiles along K, which no count of splits divides."""
    config, widths = kernel.config, kernel.widths
    for width in widths:
        yield replace(config, width=width), width - 3, 1, 3
    for splits in (2, 3, 5, 8):
        if fitting := [width for width in widths if kernel.splits_fit(splits, width)]:
            yield replace(config, splits=splits, width=fitting[0]), 3, 0, 11  # One rank owns every row.
            yield replace(config, splits=splits, width=fitting[-1]), 2 * fitting[-1] - 11, 1, 11
    yield replace(config, multicast=True), 2 * widths[-1] - 11, 1, 11
    # More tiles than blocks, in two panels.
    yield replace(config, multicast=True, width=widths[0]), 10 * widths[0] - 3, kernel.blocks // 10 + 1, 3


LINEAR = [  # The weight, the kernel, the output's dtype, and the columns of the last tile.
    ("bf16", swapped(16, 64, 64, 1, 5), None, 8),
    ("bf16", swapped(32, 128, 64, 2, 5), FP32, 3),
    ("bf16", swapped(256, 128, 64, 2, 4), None, 8),
    ("bf16", swapped(128, 256, 64, 2, 4), FP32, 8),
    ("bf16", unswapped(128, 256, 64, 4), None, 8),
    ("fp16", swapped(64, 192, 64, 3, 6), None, 3),
    ("plain int8", swapped(64, 128, 128, 2, 4), None, 8),
    ("plain int8", swapped(128, 192, 128, 3, 5), None, 3),
    ("plain fp8", swapped(64, 64, 128, 1, 6), None, 8),
    ("plain fp8", swapped(96, 256, 128, 2, 4), FP32, 8),
    ("int4", swapped(32, 128, 256, 2, 3), None, 8),
    ("int4", swapped(128, 256, 128, 2, 4), None, 3),
    ("int4 zeros 32", swapped(64, 192, 256, 3, 3), None, 8),
    ("int4 64", swapped(64, 64, 128, 1, 5), FP32, 3),
    ("int4 zeros row", swapped(192, 192, 64, 3, 6), None, 8),
    ("int4 act-order", swapped(32, 64, 256, 1, 4), None, 8),
    ("int8", swapped(32, 128, 128, 2, 5), None, 8),
    ("fp8", swapped(128, 128, 128, 2, 6), None, 8),
    ("block", swapped(32, 128, 128, 2, 5), None, 8),
    ("block", swapped(64, 192, 128, 3, 6), None, 3),
    ("block", swapped(96, 256, 128, 2, 4), None, 8),
    ("block", swapped(128, 64, 128, 1, 8), FP32, 8),
    ("block", unswapped(128, 160, 128, 4), None, 8),
    ("block", unswapped(64, 48, 128, 12), FP32, 3),
    ("bf16", unswapped(128, 72, 64, 8), None, 3),
    ("int8", unswapped(64, 40, 256, 8), None, 8),
]


def linear_kernel(kind, config, out, n):
    w = weight(kind, n, 128)
    out, context = output_dtype(w.dtype, out), context_of(w.device, EMULATED.get())
    return gemm_kernel(layer.desc_of(parse(w._header), context, w.dtype, out, None), config), out


@pytest.mark.parametrize(
    ("place", "kind", "config", "out", "rest"), both_places(LINEAR, 1), indirect=["place"], ids=str
)
def test_linear(device, kind, config, out, rest, force):
    kernel, out = linear_kernel(kind, config, out, rest)
    assert any(launch.splits > 1 for launch, *_ in launches(kernel)) == kernel.can_split
    for launch, m, cols, k_tiles in launches(kernel):
        n, k = cols * config.tile[1] + rest, k_tiles * config.tile[2] - 24
        if device == "cuda" or m * n * k <= MOST_EMULATED:
            force(launch)
            x, bias = activations(w := weight(kind, n, k), m), random(n).to(out)
            first, second = (
                tl_ext.linear(x, w, bias, activation=activation, out_dtype=out, out=poisoned(m, n, dtype=out))
                for activation in (None, "relu")
            )
            assert_linear(first, x, w, bias)
            assert torch.equal(first.relu(), second), launch


def test_those_kernels_have_one_block_to_an_sm_or_two():
    with tl_ext.emulation(TARGET):
        assert [linear_kernel(*case)[0].occupancy for case in LINEAR[:3]] == [2, 2, 1]


MATMUL = [  # The dtype, the kernel, and whether A and B are transposed.
    (BF16, swapped(32, 64, 64, 1, 4), True, False),
    (BF16, swapped(64, 128, 64, 2, 4), False, False),
    (BF16, swapped(64, 192, 64, 3, 4), True, True),
    (torch.float16, swapped(32, 128, 64, 2, 5), False, True),
    (torch.int8, swapped(32, 64, 128, 1, 4), False, True),
    (torch.float8_e5m2, swapped(32, 128, 128, 2, 5), False, True),
    (BF16, unswapped(128, 112, 64, 5), True, True),
]


@pytest.mark.parametrize(
    ("place", "dtype", "config", "a_transposed", "b_transposed"), both_places(MATMUL, 0), indirect=["place"], ids=str
)
def test_matmul_with_batches(device, dtype, config, a_transposed, b_transposed, force):
    (rows, cols, depth), out = config.tile, output_dtype(dtype, None)
    m, n, k = 2 * rows - 8, cols + 24, 7 * depth - 16
    splits = [replace(config, splits=count) for count in (2, 5)]
    for launch in (config, replace(config, multicast=True), *splits):
        force(launch)
        for left, right in [(3, 3), (1, 2)]:
            a = random(left, k, m, dtype=dtype).mT if a_transposed else random(left, m, k, dtype=dtype)
            b = random(right, n, k, dtype=dtype).mT if b_transposed else random(right, k, n, dtype=dtype)
            assert_product(tl_ext.matmul(a, b, out=poisoned(right, m, n, dtype=out)), a, b)


FACTORY = [
    (persistent("bf16", (19, 136, 680)), swapped(32, 64, 64, 1, 4, splits=5, width=24)),
    (persistent("bf16", (75, 136, 200)), swapped(32, 64, 64, 1, 2, multicast=True, width=24)),
    (persistent("bf16", (77, 1736, 136)), swapped(64, 128, 64, 2, 8, multicast=True, width=8)),
    (persistent("bf16", (1, 257, 680), out="fp32"), swapped(32, 128, 64, 2, 5, splits=8, width=8)),
    (persistent("bf16", (390, 200, 680), flags=SHUFFLED), swapped(256, 128, 64, 2, 4, splits=2, width=200)),
    (persistent("fp16", (88, 200, 680), flags=BOTH_TRANSPOSED), swapped(64, 192, 64, 3, 6, splits=3)),
    (persistent("fp16", (120, 200, 680), flags=BOTH_TRANSPOSED), swapped(64, 64, 64, 1, 3, multicast=True)),
    (persistent("fp16", (91, 203, 680), accum="fp16"), swapped(64, 128, 64, 2, 4, multicast=True, width=48)),
    (persistent("tf32", (43, 136, 340)), swapped(64, 128, 32, 2, 4, splits=3, width=48)),
    (persistent("int8", (37, 200, 1360), flags=SHUFFLED_KN), swapped(64, 128, 128, 2, 4, splits=5, width=48)),
    (persistent("int8", (37, 203, 1360), out="bf16"), swapped(32, 64, 128, 1, 4, splits=2, width=24)),
    (persistent("e4m3", (141, 264, 1360)), swapped(96, 256, 128, 2, 4, splits=3, width=72)),
    (persistent("e4m3", (100, 264, 400)), swapped(64, 128, 128, 2, 3, multicast=True, width=56)),
    (persistent("e5m2", (9, 72, 1360), fast_accum=True), swapped(16, 64, 128, 1, 4, splits=8, fast_accum=True)),
    (persistent("bf16", (139, 203, 680)), unswapped(128, 80, 64, 6, splits=3)),
    (persistent("e4m3", (50, 136, 1360)), unswapped(64, 64, 128, 8, splits=4)),
    (persistent("bf16", (500, 264, 328)), unswapped(128, 256, 64, 3, multicast=True, panel=2)),
]


@pytest.mark.parametrize(("place", "case", "config"), both_places(FACTORY, 0), indirect=["place"], ids=name)
def test_the_factory(device, case, config, force):
    force(config)
    kernel = tl_ext.compile(case.program())
    for whole in (False, True):
        verdict = case.check(kernel if device == "cuda" else kernel.emulate, device, whole=whole)
        assert not verdict.wrong, verdict


@pytest.mark.parametrize(("case", "config"), sampled(FACTORY, [*FACTORY[:2], FACTORY[-2]]), ids=name)
def test_check_finds_no_fault_in_them(case, config, force):
    force(config)
    tl_ext.assert_no_faults(case.program())


def launch_of(case):
    kernel = tl_ext.compile(case.program())
    (launch,) = HostProgram(kernel._build.lowered, {}, 32).launches  # noqa: SLF001
    return launch


@pytest.mark.parametrize("dtype", ["bf16", *(pytest.param(d, marks=pytest.mark.exhaustive) for d in ("int8", "e4m3"))])
def test_the_factory_splits_a_long_k_under_few_tiles(dtype):
    assert launch_of(Case(16, 256, 16384, dtype, target=TARGET)).cluster[0] > 1


@pytest.mark.parametrize("shape", [(16, 256, 16384), (512, 4096, 4096)], ids=str)
@pytest.mark.parametrize(
    "fields",
    [{"blocks": 5}, {"panel": 3}, {"panel": 4}, {"stages": 3}, {"tile": (128, 96, 64)}, {"warps": (4, 1)}],
    ids=str,
)
def test_a_field_of_config_holds_when_it_is_given_alone(shape, fields):
    """In every launch that the model could choose. Multicast pairs the neighbours in a panel."""
    desc = GemmDesc(TARGETS[TARGET], *map(as_dtype, ("bf16", "bf16", "fp32")), shape=Shape(*shape))
    configs = ranked(desc, candidates(desc, tl_ext.Config(**fields)), desc.shape)
    assert configs
    for config in configs:
        assert {field: getattr(config, field) for field in fields} == fields
        assert not ("blocks" in fields and config.cluster > 1)
        assert not ("tile" in fields and config.width)
        assert not (config.multicast and config.panel % 2)


@pytest.mark.parametrize(("dtype", "a_transposed"), [("bf16", False), ("bf16", True), ("int8", False), ("e4m3", False)])
def test_every_launch_that_the_model_ranks_can_be_made(dtype, a_transposed):
    dtypes = map(as_dtype, (dtype, "bf16", "int32" if dtype == "int8" else "fp32"))
    desc = GemmDesc(TARGETS[TARGET], *dtypes, a_transposed=a_transposed)
    for shape in product((1, 100, 300), (256, 1280, 2112), [8192]):
        for config in ranked(desc, candidates(desc), Shape(*shape)):
            assert gemm_kernel(desc, config).config.tile == config.tile
            assert config.arguments(Shape(*shape))["splits"] == config.splits


@pytest.mark.parametrize("processors", [131, 132])
def test_multicast_needs_a_grid_of_whole_pairs(processors):
    target, shape = replace(TARGETS[TARGET], processors=processors), Shape(257, 28672, 4096)
    desc = GemmDesc(target, *map(as_dtype, ("bf16", "bf16", "fp32")), shape=shape)
    assert any(config.multicast for config in ranked(desc, candidates(desc), shape)) == (processors == 132)


def test_a_gpu_with_no_room_for_clusters_gets_none():
    target = replace(TARGETS[TARGET], processors=16, clusters=((16, *[0] * 7), (32, *[0] * 7)))
    desc = GemmDesc(target, *map(as_dtype, ("bf16", "bf16", "fp32")))
    assert {config.cluster for config in ranked(desc, candidates(desc), Shape(256, 256, 4096))} == {1}


@pytest.mark.parametrize("schedule", [None, "persistent"])
def test_many_stages_keep_the_persistent_schedule(schedule):
    desc = GemmDesc(TARGETS[TARGET], *map(as_dtype, ("fp16", "fp16", "fp32")), shape=Shape(1024, 1024, 512))
    configs = candidates(desc, tl_ext.Config(schedule=schedule, stages=13))
    assert {(config.schedule, config.stages) for config in configs} == {("persistent", 13)}


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(16, 1024, 16384), (512, 4096, 4096)], ids=str)
def test_no_more_blocks_are_launched_than_config_allows(shape):
    assert prod(launch_of(persistent("bf16", shape, blocks=5)).grid) == 5
