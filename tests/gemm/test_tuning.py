"""The tuner and tuning files."""

import shutil
from pathlib import Path

import pytest
from calls import K, N

import tl_ext
from tl_ext.bench import tuner
from tl_ext.bench.calls import PackedCase, run_linear
from tl_ext.formats import FORMATS
from tl_ext.gemm.config import GemmConfig
from tl_ext.gemm.heuristics import choose, tuning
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
        assert case.layer.choose(4000).built != winner.config.built
        assert not case.check(run_linear, "cpu").wrong


def test_a_wrong_candidate_stops_the_tuner(monkeypatch):
    monkeypatch.setattr(GemmLaunch, "__call__", lambda *arguments: None)
    with tl_ext.emulation("gfx942"), pytest.raises(RuntimeError, match="wrong result from"):
        tuner.tune_case(PackedCase(40, N, K, "bf16"), 1)
    assert not tuning.location().exists()


def test_winners_do_not_add_kernels():
    with tl_ext.emulation("sm_90a"):
        case = PackedCase(1, N, K, "bf16")
        configs = {2**i: GemmConfig("persistent", (64, 8 * i, 64), (4, 1), 2) for i in range(1, 12)}
        tuning.add([tuning.Winner(case.layer.key, m, config) for m, config in configs.items()], tuning.location())
        forget_choices()
        assert len({case.layer.choose(m).built for m in range(1, 5000, 7)}) <= choose.MOST_KERNELS


def test_version_1_still_opens():
    """This file is what a released tl-ext wrote. It is never made again."""
    shutil.copy(RELEASED, tuning.location())
    winners = tuning.read(tuning.location())
    assert [winner.config.schedule for winner in winners] == ["decode", "tiled", "persistent"]
    with tl_ext.emulation("sm_90a"):
        for winner in winners:
            choice = PackedCase(winner.m, 256, 4096, "bf16").layer.choose(winner.m)
            assert choice == winner.config


def test_a_file_is_written_as_version_1_was():
    tuning.add(tuning.read(RELEASED), tuning.location())
    assert tuning.location().read_text() == RELEASED.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "upgrade"),
        ("]}", "", "damaged"),
        ('"tiled"', '"other"', "damaged"),
        ('"stages": 3', '"stages": 3, "panel": 4', "damaged"),
        ('"m": 64', '"m": []', "damaged"),
    ],
)
def test_a_bad_file_is_neither_used_nor_overwritten(old, new, message):
    tuning.location().write_text(text := RELEASED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        tuning.add([], tuning.location())
    with tl_ext.emulation("sm_90a"), pytest.warns(UserWarning, match=message):
        assert PackedCase(1, 256, 4096, "bf16").layer.choose(64).schedule != "tiled"
    assert tuning.location().read_text() == text
