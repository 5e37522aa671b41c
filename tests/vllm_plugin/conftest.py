"""These need vLLM, which `make test-integrations` installs. Only other processes import it."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, wait
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

collect_ignore_glob = [] if find_spec("vllm") else ["*.py"]

_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
_ON_THE_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
}


def _environment(device):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return _OFFLINE | (_ON_THE_CPU if device == "cpu" else {}) | {"PYTHONPATH": path}


@pytest.fixture
def environment():
    """For a command that runs vLLM on this device."""
    return lambda device="cpu": os.environ | _environment(device)


def _call(module, function, *arguments, **options):
    try:
        return getattr(import_module(module), function)(*arguments, **options)
    except ValueError as error:  # pydantic's cannot be pickled.
        raise ValueError(str(error)) from error


class Ranks:
    """A process for each. They stay up between calls, since vLLM takes long to import."""

    def __init__(self, count, device, folder, **variables):
        self.pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(count)]
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (_environment(device) | variables).items():
                patch.setenv(name, value)
            for rank, pool in enumerate(self.pools):
                pool.submit(_call, "rank", "join", rank, count, str(folder / "meeting"), device)

    def __call__(self, function, *arguments, **options):
        """Every rank's result of "module.function"."""
        calls = [pool.submit(_call, *function.split("."), *arguments, **options) for pool in self.pools]
        done, waiting = wait(calls, 900, "FIRST_EXCEPTION")
        if waiting and wait(waiting, 10).not_done:  # They are in a collective with the one that failed.
            self.close()
        return [each.result(0) for each in sorted(calls, key=lambda each: each not in done)]

    def close(self):
        for pool in self.pools:
            for process in list((pool._processes or {}).values()):  # noqa: SLF001
                process.kill()
            pool.shutdown()
        self.pools = []


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    started = {}

    def of(count=1, device="cpu", **variables):
        key = count, device, *variables.items()
        if key not in started or not started[key].pools:
            started[key] = Ranks(count, device, tmp_path_factory.mktemp("ranks"), **variables)
        return started[key]

    yield of
    for each in started.values():
        each.close()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    from folders import written

    @cache
    def folder_of(*kind):
        with torch.device("cpu"):
            return written(tmp_path_factory.mktemp("model"), *kind)

    return folder_of
