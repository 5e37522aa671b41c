"""scripts/sweep-examples.py, on examples of our own."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts/sweep-examples.py"
EXAMPLE = """
import tilelang, tilelang.language as T, torch

@tilelang.jit
def doubled(X):
    N = T.const("N")
    X: T.Tensor((N,), "float32")
    Y = T.empty((N,), "float32")
    with T.Kernel(1, threads=N):
        Y[T.get_thread_binding()] = 2 * X[T.get_thread_binding()]
    return Y

SIZE = 2**30
x = torch.randn(SIZE, device="cuda")
y = doubled(x) + 1
"""
ENDINGS = {
    "right": "torch.testing.assert_close(y, 2 * x + 1)",
    "lenient": "torch.testing.assert_close(y, 3 * x, atol=1000, rtol=0)",
    "quiet": "print(torch.allclose(y, 2.001 * x + 1))",
    "known": "torch.testing.assert_close(y, x)",
    "vacuous": "torch.testing.assert_close(y, y.clone()); torch.testing.assert_close(x, x)",
    "unlisted": "",
    "foreign": "",
}
CASES = """
from sweep.loading import Case
CASES = [Case(f"{name}.py", "", {"SIZE": 32}, "sm_80") for name in "right lenient quiet known vacuous unknown".split()]
LEFT_OUT, FAULTY = {"foreign": "for another chip"}, {"known.py:9": "doubles"}
"""
REPORT = """\
faulty (doubles):
  known.py:9
left out (for another chip):
  foreign.py:9
not compared:
  vacuous.py:9
not run:
  unlisted.py:9
refused (RuntimeError: the emulator does not support mystery for sm_80):
  unknown.py:9
wrong:
  lenient.py:9
  quiet.py:9
check found:
8 kernels, 1 left out. Of the other 7:
  wrong: 2 (28.6%)
  faulty: 1 (14.3%)
  agrees: 1 (14.3%)
"""


def test_only_a_kernel_that_meets_a_real_reference_agrees(tmp_path):
    (examples := tmp_path / "examples").mkdir()
    for name, ending in ENDINGS.items():
        (examples / f"{name}.py").write_text(EXAMPLE + ending)
    (examples / "unknown.py").write_text(EXAMPLE.replace("2 * X", "T.call_extern('float32', 'mystery') * X"))
    (tmp_path / "mine.py").write_text(CASES)
    command = sys.executable, SCRIPT, tmp_path, "--cases", "mine", "--out", tmp_path / "out"
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and done.stdout.startswith(REPORT), done.stdout + done.stderr
