"""Bank conflicts, as Nsight Compute counts them."""

import csv
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from bank_patterns import PATTERNS, overhead
from cases import sampled, skip_unless_runs

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not shutil.which("ncu"), reason="needs ncu")]

WAVEFRONTS = "memory_l1_wavefronts_shared"
OPTIONS = "--clock-control none --kernel-name regex:_kernel$ --section SourceCounters --page raw --csv --log-file"
TESTS = Path(__file__).parents[1]


@pytest.fixture
def wavefronts(tmp_path, whole_gpu):
    """Runs Python, and gives each launch's wavefronts and the fewest that it could have had."""

    def profile(*arguments):
        log, run = tmp_path / "ncu.csv", [sys.executable, *arguments]
        subprocess.run(run, check=True, timeout=300)  # Builds outside the lock.
        with whole_gpu():  # Only one process at a time can read the counters.
            done = subprocess.run(["ncu", *OPTIONS.split(), log, *run], timeout=300, check=False)
        if "ERR_NVGPUCTRPERM" in log.read_text():
            pytest.skip("needs permission to read the GPU's counters")
        assert done.returncode == 0, log.read_text()
        _, *rows = csv.DictReader(line for line in log.read_text().splitlines() if line.startswith('"'))
        ours = (row for row in rows if row["Kernel Name"].startswith(("tl_ext_", "main", "pattern")))
        return [tuple(int(row[WAVEFRONTS + end].replace(",", "")) for end in ("", "_ideal")) for row in ours]

    return profile


@pytest.mark.parametrize(
    ("target", "dtype"),
    sampled(product(["sm_80", "sm_90a"], ["bf16", "int8"]), [("sm_80", "int8"), ("sm_90a", "bf16")]),
)
def test_default_kernels_have_no_excess_shared_wavefronts(target, dtype, wavefronts):
    skip_unless_runs(target)
    command = f"-m tl_ext.cli run --target {target} --dtype {dtype} -m 2048 -n 2048 -k 2048"
    ((counted, ideal),) = wavefronts(*command.split())
    assert counted == ideal > 0


def test_each_pattern_takes_the_wavefronts_that_check_predicts(wavefronts):
    launches = zip(PATTERNS.items(), wavefronts(TESTS / "bank_patterns.py"), strict=True)
    counted = {name: total - overhead(access) for (name, (access, *_)), (total, _) in launches}
    assert counted == {name: pattern[-1] for name, pattern in PATTERNS.items()}


def test_auto_swizzle_leaves_no_excess_wavefronts(wavefronts):
    launches = wavefronts(TESTS / "swizzled_kernels.py")
    assert [counted > ideal for counted, ideal in launches] == [True, False] * 4
