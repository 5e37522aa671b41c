"""The command, the demo and the examples, as a user runs them."""

import runpy
from pathlib import Path

import pytest
import torch
from cases import one_in

from tl_ext.cli.demo import demo
from tl_ext.intrinsics.isa.targets import TARGETS

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")
ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize(("emit", "text"), [("source", "__global__"), ("tir", "T.prim_func"), ("assembly", "mma.sync")])
def test_dump(command, emit, text):
    status, out, _ = command(f"dump --target sm_80 -m 64 -n 64 -k 64 --dtype int8 --preshuffle --emit {emit}")
    assert status == 0
    assert text in out
    assert "TileLang:" not in out


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("dump --target sm_70", 2, "unsupported target 'sm_70'"),
        ("dump --target sm_80 --dtype float32", 2, "tf32"),
        ("dump --target sm_80 --linear --preshuffle", 2, "are for tl_matmul"),
        ("dump --target sm_80 --linear -k 0", 2, "K must be from 1"),
        ("dump --target gfx90a --scheme w8a8_fp8", 2, "has no instruction for"),
        ("run --target sm_80 -m 0", 2, "M must be from 1"),
        ("bench -m 4", 2, "all of -m, -n and -k"),
        ("bench --call linear --preshuffle", 2, "are for tl_matmul"),
        ("bench --scheme w3a16", 2, "scheme must be one of w4a16"),
        ("bench --scheme w4a16 --call matmul", 2, "--scheme is for linear"),
        ("bench --shapes missing.csv", 2, "cannot read missing.csv"),
        ("bench --plot missing/plot.png", 1, "there is no folder"),
        ("bench --json /dev/null", 1, "a pipe or a device"),
        ("bench --model missing", 2, "cannot read missing"),
        ("bench --model a --shapes b", 2, "or --model, or none"),
        ("bench --model a:0", 2, "at least one rank"),
        ("bench --tensor-parallel 2", 2, "name one with --model"),
        ("bench --seed 1", 2, "draw Ms for layers"),
        ("bench --call tl_matmul --batch-invariant", 2, "is for linear and matmul"),
        ("tune", 2, "name the shapes"),
        pytest.param("tune -m 1 -n 8 -k 8", 1, "no GPU found", marks=without_gpu),
        pytest.param(f"tune --model {ROOT}/benchmarks/models/llama-3-70b.json:8", 1, "no GPU", marks=without_gpu),
        pytest.param("dump", 1, "name a target", marks=without_gpu),
        pytest.param("run -m 65536 -n 65536 -k 65536", 2, "set TL_EXT_EMULATION_LIMIT=", marks=without_gpu),
        pytest.param("bench", 1, "no GPU found", marks=without_gpu),
    ],
)
def test_an_error_is_one_line(command, line, status, message):
    code, out, err = command(line)
    assert (code, out, err.count("\n")) == (status, "", 1)
    assert message in err


@without_gpu
@pytest.mark.parametrize("target", one_in(4, ["", *(f"--target {name}" for name in TARGETS)]))
def test_run_emulates_without_a_gpu(command, target):
    status, out, _ = command(f"run {target} -m 100 -n 72 -k 320 --dtype int8 --preshuffle")
    assert status == 0
    assert "Emulated on the CPU, not run on a GPU: the result equals torch exactly" in out


@without_gpu
def test_the_demo_without_a_gpu(capsys):
    demo()
    out = capsys.readouterr().out
    assert [text for text in ("__global__", "0 bytes spilled", "Emulated", "matches torch") if text not in out] == []


@without_gpu
@pytest.mark.parametrize("path", one_in(4, EXAMPLES), ids=lambda path: path.name)
def test_an_example_without_a_gpu(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    out = capsys.readouterr().out
    assert "__global__" in out or path.name == "staging.py"
    assert "On cpu, the result equals" in out


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("run -m 100 -n 200 -k 320 --dtype int8 --preshuffle", "equals torch exactly"),
        ("bench -m 512 -n 512 -k 512 --dtype fp16", "Speed-up over cuBLAS"),
        ("bench --call linear -m 4 -n 512 -k 512", "Speed-up over cuBLAS"),
        ("bench --call matmul -m 512 -n 512 -k 512 --dtype e4m3", "Speed-up over torch._scaled_mm"),
        ("bench --scheme w8a8_int8 -m 32 -n 512 -k 512", "Speed-up over torch._int_mm"),
        pytest.param(
            f"bench --model {ROOT}/benchmarks/models/qwen2.5-1.5b.json:4 --per-band 1",
            "above 1024",
            marks=pytest.mark.exhaustive,
        ),
        ("tune -m 64 -n 512 -k 2048 --candidates 2", "The winners are in"),
        ("tune --scheme w4a16 -m 4 -n 512 -k 2048 --candidates 2", "The winners are in"),
    ],
)
def test_commands_on_a_gpu(command, line, text):
    status, out, _ = command(line)
    assert status == 0
    assert text in out


@pytest.mark.cuda
def test_the_demo_on_a_gpu(capsys):
    demo()
    out = capsys.readouterr().out
    assert "matches torch" in out
    assert "cuBLAS takes" in out


@pytest.mark.cuda
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_with_a_gpu(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "the result equals" in capsys.readouterr().out
