"""Bank conflicts, as Nsight Compute counts them."""

import csv
import shutil
import subprocess
import sys

import pytest
from cases import skip_unless_runs

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not shutil.which("ncu"), reason="needs ncu")]

WAVEFRONTS = "memory_l1_wavefronts_shared"


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_default_kernels_have_no_excess_shared_wavefronts(target, dtype, tmp_path, whole_gpu):
    skip_unless_runs(target)
    log = tmp_path / "ncu.csv"
    run = [sys.executable, *f"-m tl_ext.cli run --target {target} --dtype {dtype} -m 2048 -n 2048 -k 2048".split()]
    options = "--clock-control none --kernel-name regex:tl_matmul --section SourceCounters --page raw --csv --log-file"
    subprocess.run(run, check=True, timeout=300)  # Builds outside the lock.
    with whole_gpu():  # Only one process at a time can read the counters.
        done = subprocess.run(["ncu", *options.split(), log, *run], timeout=300, check=False)
    if "ERR_NVGPUCTRPERM" in log.read_text():
        pytest.skip("needs permission to read the GPU's counters")
    assert done.returncode == 0, log.read_text()
    *_, counts = csv.DictReader(line for line in log.read_text().splitlines() if line.startswith('"'))
    print(counts[WAVEFRONTS], "wavefronts")
    assert counts[WAVEFRONTS] != "0"
    assert counts[WAVEFRONTS] == counts[WAVEFRONTS + "_ideal"]
