"""The tuner and tuning files."""

import json
import shutil
from dataclasses import replace
from itertools import product
from math import prod
from pathlib import Path
from types import SimpleNamespace

import pytest
from calls import K, N, checked_linear, layer, random
from cases import sampled, skip_unless_runs

import tl_ext
from tl_ext.bench import tuner
from tl_ext.bench.calls import PackedCase, run_linear
from tl_ext.formats import FORMATS
from tl_ext.gemm import GemmConfig, Shape, built, gemm_kernel
from tl_ext.gemm.heuristics import candidates, choose, exists, ranked, tuning
from tl_ext.gemm.heuristics.cost import nanoseconds
from tl_ext.gemm.heuristics.demand import demand_of
from tl_ext.ops.launch import GemmLaunch
from tl_ext.ops.linear import forget_choices

RELEASED = Path(__file__).parents[1] / "released" / "tuning-1.json"


@pytest.fixture(autouse=True)
def fresh_choices():
    forget_choices()
    yield
    forget_choices()


@pytest.mark.parametrize("scheme", [None, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in FORMATS)])
def test_later_calls_use_the_winner(monkeypatch, scheme):
    """No GPU times the kernels here, so the last one wins."""
    monkeypatch.setattr(tuner, "race", lambda entrants: {name: -i for i, name in enumerate(entrants)})
    monkeypatch.setattr(tuner, "copies", lambda w: [w])
    with tl_ext.emulation("gfx942"):
        case = PackedCase(40, N, K, "bf16", scheme=scheme)
        before = [case.layer.choose(m) for m in (40, 4000)]
        winner, _, _ = tuner.tune_case(case, 2)
        assert tuning.read(tuning.location()) == [winner]
        assert winner.config != before[0]
        assert [case.layer.choose(m) for m in (21, 40)] == [winner.config] * 2
        assert built(case.layer.desc, case.layer.choose(4000)) != built(case.layer.desc, winner.config)
        assert not case.check(run_linear, "cpu").wrong


def test_a_wrong_candidate_stops_the_tuner(monkeypatch):
    monkeypatch.setattr(GemmLaunch, "__call__", lambda *arguments: None)
    with tl_ext.emulation("gfx942"), pytest.raises(RuntimeError, match="wrong result from"):
        tuner.tune_case(PackedCase(40, N, K, "bf16"), 1)
    assert not tuning.location().exists()


def test_winners_do_not_add_kernels():
    with tl_ext.emulation("sm_90a"):
        case = PackedCase(1, N, K, "bf16")
        configs = {2**i: config for i, config in enumerate(candidates(case.layer.desc)[:20])}
        tuning.add([tuning.Winner(case.layer.key, m, config) for m, config in configs.items()], tuning.location())
        forget_choices()
        assert (
            len({built(case.layer.desc, case.layer.choose(m)) for m in (*configs, *range(1, 5000, 7))})
            <= choose.MOST_KERNELS
        )


@pytest.mark.parametrize("default_time", [0, 2])
def test_a_layer_with_no_room_stores_only_what_beats_the_kernel_in_use(monkeypatch, default_time):
    monkeypatch.setattr(tuner, "Contest", lambda case: SimpleNamespace(entrants=lambda case, configs: configs))
    monkeypatch.setattr(tuner, "race", lambda configs: dict.fromkeys(configs, 1) | {configs[0]: default_time})
    with tl_ext.emulation("sm_90a"):
        case = PackedCase(4096, 4096, 4096, "bf16")
        smallest = sorted(
            {built(case.layer.desc, each) for each in candidates(case.layer.desc)}, key=lambda each: prod(each.tile[:2])
        )
        full = [tuning.Winner(case.layer.key, m, each) for m, each in enumerate(smallest[: choose.MOST_WINNERS], 1)]
        tuning.add(full, tuning.location())
        forget_choices()
        default = case.layer.choose(case.m)
        winner, time, before = tuner.tune_case(case, 4)
        assert time <= before and case.layer.choose(case.m) == winner.config
        assert (winner.config == default) == (default_time == 0)
        assert tuning.read(tuning.location()) == full + [winner] * (default_time > 0)


def test_winners_that_migrate_to_one_kernel_take_one_place(monkeypatch):
    monkeypatch.setattr(tuner, "Contest", lambda case: SimpleNamespace(entrants=lambda case, configs: configs))
    monkeypatch.setattr(tuner, "race", lambda configs: {config: -i for i, config in enumerate(configs)})
    with tl_ext.emulation("sm_90a"):
        case = PackedCase(4096, 4096, 4096, "bf16")
        gone = {m: GemmConfig("decode", (16, 16, 128), (1, 1), m + 1, 2) for m in range(1, choose.MOST_WINNERS + 1)}
        tuning.add([tuning.Winner(case.layer.key, *each) for each in gone.items()], tuning.location())
        forget_choices()
        winner, time, before = tuner.tune_case(case, 4)
        assert time < before and case.layer.choose(case.m) == winner.config


def test_a_winner_with_more_splits_than_k_allows_gives_a_launch_that_exists():
    """The partials of 7 splits take more room than those of 8."""
    with tl_ext.emulation("sm_90a"):
        case, config = PackedCase(128, 128, 448, "bf16"), GemmConfig("persistent", (128, 256, 64), (1, 8), 4, 8, 128)
        tuning.add([tuning.Winner(case.layer.key, case.m, config)], tuning.location())
        forget_choices()
        desc, shape = case.layer.desc, Shape(case.m, case.n, case.k)
        assert exists(desc, config, shape) and not exists(desc, config.fitted(shape), shape)
        assert exists(desc, case.layer.choose(case.m), shape)


@pytest.mark.parametrize(
    ("scheme", "shape", "old"),
    [
        (None, Shape(256, 1280, 8192), GemmConfig("persistent", (128, 80, 64), (8, 1), 8, 4)),
        ("w8a8_int8", Shape(4096, 4096, 4096), GemmConfig("persistent", (256, 128, 128), (8, 1), 4)),
        ("w8a8_int8", Shape(256, 1536, 8960), GemmConfig("persistent", (64, 48, 256), (4, 1), 7)),
    ],
    ids=["more clusters than run at once", "it spills", "the nearest tile takes two waves"],
)
def test_an_old_winner_that_can_still_be_built_migrates_to_within_10_percent_of_the_default(scheme, shape, old):
    with tl_ext.emulation("sm_90a"):
        case = PackedCase(*shape[:3], "bf16", scheme=scheme)
        desc, default = case.layer.desc, case.layer.choose(case.m)
        tuning.add([tuning.Winner(case.layer.key, case.m, old)], tuning.location())
        forget_choices()
        migrated = case.layer.choose(case.m)
    assert gemm_kernel(desc, old) and migrated != old and migrated in ranked(desc, candidates(desc), shape)
    after, before = (nanoseconds(demand_of(gemm_kernel(desc, each), each, shape)) for each in (migrated, default))
    assert after <= 1.1 * before


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx942"])
def test_whatever_the_tuner_can_store_is_kept(target):
    for scheme, m, (n, k) in product([None, "w4a16"], (1, 48, 203, 3000), [(512, 7168), (7168, 512)]):
        with tl_ext.emulation(target):
            desc, shape = PackedCase(m, 8, 128, "bf16", scheme=scheme).layer.desc, Shape(m, n, k)
        assert all(exists(desc, config, shape) for config in ranked(desc, candidates(desc), shape)[:12])


def test_version_1_still_opens():
    """This file is what a released tl-ext wrote. It is never made again."""
    shutil.copy(RELEASED, tuning.location())
    winners = tuning.read(tuning.location())
    assert [(winner.m, winner.config) for winner in winners] == [
        (1, GemmConfig("decode", (16, 16, 128), (1, 1), 8, 4)),
        (64, GemmConfig("tiled", (64, 64, 32), (2, 2), 3)),
        (256, GemmConfig("persistent", (128, 64, 64), (8, 1), 4, 8)),
    ]
    with tl_ext.emulation("sm_90a"):
        layer = PackedCase(1, 256, 4096, "bf16").layer
    assert layer.choose(64) == winners[1].config
    for m in (1, 256):  # These had a second kernel, and now have clusters.
        assert layer.choose(m).splits > 1 and not gemm_kernel(layer.desc, layer.choose(m)).has_partials
    assert layer.choose(256).tile[1] == winners[2].config.tile[1]


@pytest.mark.parametrize("place", ["sm_90a", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize(("version", "m"), sampled(product([1, 2], [1, 64, 256]), [(1, 1), (1, 64)]))
def test_each_released_winner_runs(place, version, m):
    if place == "cuda":
        skip_unless_runs("sm_90a")
    key = PackedCase(m, 256, 4096, "bf16").layer.key
    winners = tuning.read(RELEASED.with_name(f"tuning-{version}.json"))
    tuning.add([replace(winner, key=key) for winner in winners], tuning.location())
    forget_choices()
    checked_linear(random(m, 4096), *layer(256, 4096))


def test_version_2_is_used_and_written_as_it_was():
    winners = tuning.read(released := RELEASED.with_name("tuning-2.json"))
    tuning.add(winners, tuning.location())
    assert tuning.location().read_text() == released.read_text()
    with tl_ext.emulation("sm_90a"):
        layer = PackedCase(1, 256, 4096, "bf16").layer
    assert [layer.choose(winner.m) for winner in winners] == [winner.config for winner in winners]
    assert [layer.choose(m).multicast for m in (256, 192)] == [True, False]  # Three tiles make no pairs.


def test_version_1_is_written_again_as_version_2():
    shutil.copy(RELEASED, tuning.location())
    tuning.add([], tuning.location())
    assert json.loads(tuning.location().read_text())["version"] == 2
    assert tuning.read(tuning.location()) == tuning.read(RELEASED)


@pytest.mark.parametrize(
    ("version", "old", "new", "message"),
    [
        (1, '"version": 1', '"version": 3', "upgrade"),
        (1, '"version": 1', '"version": 2', "damaged"),
        (1, "]}", "", "damaged"),
        (1, '"tiled"', '"other"', "damaged"),
        (1, '"stages": 3', '"stages": 3, "panel": 4', "damaged"),
        (1, '"m": 64', '"m": []', "damaged"),
        (1, '"m": 64', f'"m": {2**64}', "at most"),
        (1, "[64, 64, 32]", f"[64, 64, {2**64}]", "at most"),
        (2, '"width": 64', '"width": -8', "damaged"),
        (2, '"width": 64', '"width": null', "damaged"),
        (2, '"multicast": true', '"multicast": 1', "damaged"),
    ],
)
def test_a_bad_file_is_neither_used_nor_overwritten(version, old, new, message):
    tuning.location().write_text(text := RELEASED.with_name(f"tuning-{version}.json").read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        tuning.add([], tuning.location())
    with tl_ext.emulation("sm_90a"), pytest.warns(UserWarning, match=message):
        assert PackedCase(1, 256, 4096, "bf16").layer.choose(64).schedule != "tiled"
    assert tuning.location().read_text() == text
