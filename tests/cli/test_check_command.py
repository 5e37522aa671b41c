"""`tl-ext check`."""

import json
import re
from pathlib import Path

import pytest

FAULTY = Path(__file__).parents[1] / "faulty_kernels.py"
USERS = """
import tilelang, tilelang.language as T
from faulty_kernels import epilogue

print("loading")
number = 3

def pairs():
    return epilogue(lambda i, j: (i, j, j % 8 < 2))

@tilelang.jit(out_idx=[0])
def counting(size):
    @T.prim_func
    def main(Y: T.Tensor((size,), "int32")):
        with T.Kernel(1, threads=32):
            Y[T.get_thread_binding()] += 1
    return main

def broken():
    return 1 / 0
"""


@pytest.fixture
def users(tmp_path):
    (tmp_path / "mine.py").write_text(USERS)
    return tmp_path / "mine.py"


def test_a_fault_fails_and_a_warning_only_if_strict(command):
    status, out, _ = command(f"check {FAULTY}:mirror --target sm_80 --arg mended=false --json")
    (finding,) = json.loads(out)["findings"]
    assert (status, finding["kind"], finding["buffer"], finding["is_fault"]) == (1, "race", "line", True)
    line = f"check {FAULTY}:transpose --target sm_80 --arg mended=False"
    (status, out, _), (strict, _, _) = command(line), command(line + " --strict")
    assert (status, strict) == (0, 1)
    assert out.startswith("warning: bank_conflict in tile")
    assert out.endswith("Emulated for sm_80: no faults and 1 warning.\n")


def test_the_probe_and_a_jit_function(command, users):
    assert command(f"check {users}:pairs --target sm_80 --probe")[:2] == (
        1,
        "only columns ≡ 0, 1 (mod 8) are written\n",
    )
    status, out, _ = command(f"check {users}:counting --target sm_80 --arg size=32 --json")
    assert (status, [finding["kind"] for finding in json.loads(out)["findings"]]) == (1, ["uninitialised"])


@pytest.mark.exhaustive
def test_the_manuals_bug(command, tmp_path, monkeypatch):
    page = (FAULTY.parents[1] / "docs/debugging.md").read_text()
    source, calls = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], re.findall(r"\$ tl-ext (.*)\n([^$`]*)", page)
    assert len(calls) == 5
    monkeypatch.chdir(tmp_path)
    for number, (line, shown) in enumerate(calls):
        Path("mine.py").write_text(source if number < 3 else source.replace("lane % 4 + i", "lane % 4 * 2 + i"))
        status, out, _ = command(line)
        assert status == (number < 2)
        assert all(each in out for each in shown.splitlines()), out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("{}", "as file.py:function"),
        ("{}c:pairs", "there is no file"),
        ("{}:pears", "has no pears; it has epilogue, pairs, counting"),
        ("{}:number", "must be a PrimFunc or return one, not int"),
        ("{}:broken", "raised ZeroDivisionError"),
        ("{}:counting", "add --arg size=..."),
        ("{}:pairs --arg size", "--arg takes name=value"),
        ("{}:pairs --arg size=3", "the kernel has no 'size'"),
        ("{}:pairs --arg size=3 --probe", "takes no size"),
        ("{}:pairs --target sm_70", "unsupported target"),
    ],
)
def test_refusals(command, users, words, message):
    status, _, error = command("check --target sm_80 " + words.format(users))
    assert status == 2
    assert message in error
