"""`tl-ext layout`, as a user runs it."""

import re
import sys
from xml.etree import ElementTree

import pytest
import torch

import tl_ext
from tl_ext.cli import main
from tl_ext.diagnostics.instructions import instructions_on
from tl_ext.intrinsics import WarpEmitter, dump_shape
from tl_ext.intrinsics.isa.targets import TARGETS

MMA = "mma.sync.m16n8k16.bf16.fp32"


@pytest.fixture
def layout(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["layout", *line.split()])
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return out + err

    return run


def cells(text):
    """By (row, first column), over all panels."""
    found = {}
    for panel in text.split("\n\n")[1:]:
        (_, *headings), *rows = map(str.split, panel.splitlines())
        for row, *labels in rows:
            found |= {(int(row), first(at)): label for at, label in zip(headings, labels, strict=True)}
    return found


def first(span):
    return int(span.split("-")[0])


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_lists_and_draws_in_80_columns(layout, target):
    listed = layout(f"--target {target}")
    assert all(row.name in listed for row in instructions_on(TARGETS[target]))
    layout(listed.split("tl-ext layout ")[1])
    for view in ("lanes --operand A", "swizzle", "preshuffle", "partition"):
        text = layout(f"--target {target} {view}")
        assert cells(text)
        assert max(map(len, text.splitlines())) <= 80
        assert "\x1b" not in text


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "gfx90a", "gfx950", "gfx1100", "gfx1201"])
def test_every_instruction_draws(layout, target):
    for row in instructions_on(TARGETS[target]):
        views = ["lanes"]
        if hasattr(row, "unit"):
            views += ["partition", "swizzle", "swizzle --operand B"]
            views += ["lanes --operand A", "lanes --operand B"] * (row.unit == "warp")
            views += ["swizzle --mn-major"] * (row.unit == "warp" or row.transposes)
        for view in views:
            assert cells(layout(f"{view} --target {target} --instruction {row.name}"))


def test_lane_maps_are_the_manuals(layout):
    drawn = cells(layout(f"lanes --instruction {MMA}"))
    assert drawn == {(m, n): f"{m % 8 * 4 + n // 2}:{m // 8 * 2 + n % 2}" for m in range(16) for n in range(8)}
    assert cells(layout("lanes --target gfx1100 --operand a"))[3, 4] == "3,19:4-5"


@pytest.mark.parametrize("instruction", [MMA, "wgmma.m64k16.bf16.fp32"])
def test_the_128_byte_swizzle(layout, instruction):
    text = layout(f"swizzle --target sm_90a --instruction {instruction}")
    assert all(first(banks) == (k // 8 ^ m % 8) * 4 for (m, k), banks in cells(text).items())
    assert "no conflicts (row-major: 8-way conflicts)" in " ".join(text.split())


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx1100"])
@pytest.mark.parametrize("k_major", [True, False])
def test_preshuffle_is_shuffle_weights(layout, target, k_major):
    weight = torch.randn((24, 72) if k_major else (72, 24)).half()
    flat = tl_ext.shuffle_weight(weight, is_transpose=k_major, target=target).flatten()
    drawn = cells(layout(f"preshuffle --target {target} -n 24 -k 72 {'--k-major' if k_major else '--mn-major'}"))
    runs = [flat[first(span) : int(span.split("-")[-1]) + 1] for _, span in sorted(drawn.items())]
    assert torch.equal(torch.cat(runs), weight.flatten())


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_partition_is_the_decoders(layout, target):
    emitter = WarpEmitter("fp16", "fp32", tile=(48, 32, 32), warps=(1, 2), target=target)
    dump = torch.randn(dump_shape(emitter, "C"))
    matrix = tl_ext.decode_fragment(dump, emitter, "C").matrix
    for element, label in cells(layout(f"partition --target {target} --tile 48x32x32 --warps 1x2")).items():
        assert matrix[element] == dump[tuple(map(first, label.split(":")))]


def test_pictures(layout, tmp_path):
    for name in ("a.svg", "a.png"):
        assert layout(f"lanes --instruction {MMA} --operand B -o {name}") == ""
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "31:2-3" in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "a.svg"]


def test_pictures_need_the_extra(layout, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "tl-ext[plot]" in layout("lanes --target sm_80 -o a.png", 1)


def test_decode(layout, tmp_path):
    a = torch.randint(-99, 99, (16, 16), dtype=torch.int8)
    lines = [" ".join(map(str, words)) for words in a.view(torch.int32).tolist() * 2]
    (file := tmp_path / "words").write_text("\n".join(lines))
    line = "decode words --instruction v_wmma_i32_16x16x16_iu8 --operand A --target gfx1100"
    drawn = cells(layout(line).split("the matrix")[1])
    assert drawn == {(m, k): str(int(a[m, k])) for m in range(16) for k in range(16)}
    file.write_text("\n".join([*lines[:-1], "0 0 0 0"]))
    assert "in lane 31" in layout(line, 1)
    file.write_bytes(b"1 2 3 4\n\xff\x00")
    assert "error: line 2" in layout(line, 2)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("--target sm_70", 2, "use one of sm_80"),
        ("lanes --target gfx942 --instruction mfma", 2, "on gfx942; use one of v_mfma_f32_16x16x16_f16"),
        ("lanes --target sm_80 --dtype e4m3", 2, "it has float16"),
        ("lanes --target sm_80 --operand X", 2, "A, B or C"),
        ("lanes --target sm_80 -o a.jpg", 2, r"\.svg or \.png"),
        ("lanes --target sm_80 -o no/a.svg", 1, "there is no folder"),
        ("swizzle --target sm_80 --operand C", 2, "A's or B's"),
        ("swizzle --target sm_80 --tile 32x32x65536", 2, "1 to 256 elements along a side"),
        ("partition --target sm_80 --tile 64x64", 2, "such as 64x64x32"),
        ("partition --target sm_80 --tile 40x64x32", 2, "M must be a multiple of 32"),
        ("partition --target gfx942 --tile 256x256x32", 2, "at most 32768"),
        ("preshuffle --target sm_80 -n 0", 2, "1 to 256"),
        (f"decode absent --instruction {MMA} --operand A", 2, "absent"),
    ],
)
def test_refusals(layout, line, status, message):
    assert re.search(message, layout(line, status))
