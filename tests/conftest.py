import gc
import os
from contextlib import contextmanager, nullcontext

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import tl_ext
from tl_ext.cli import main
from tl_ext.gemm import Shape
from tl_ext.ops.layer import Layer
from tl_ext.ops.linear import forget_choices
from tl_ext.runtime import Kernel, toolchain
from tl_ext.runtime._tilelang import lowering

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")

# Two workers with a thread for each core would only get in each other's way.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the cases marked exhaustive")


def pytest_collection_modifyitems(config, items):
    # The profiler's are slow and run one at a time. The commands' are slow too, and would wait behind them.
    items.sort(key=lambda item: {"test_profiler_cuda": -1, "test_cli": 1}.get(item.path.stem, 0))
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all of torch's and transformers' objects.


def pytest_runtest_setup(item):
    present = torch.cuda.is_available()
    if item.get_closest_marker("cuda") and not (present and torch.version.hip is None):
        pytest.skip("needs an NVIDIA GPU, and torch sees none")
    if item.get_closest_marker("rocm") and not (present and torch.version.hip):
        pytest.skip("needs an AMD GPU and a ROCm build of torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def untuned(tmp_path, monkeypatch):
    """The user's own tuning file is neither read nor written."""
    monkeypatch.setenv("TL_EXT_TUNING", str(tmp_path / "tuning.json"))


@pytest.fixture(
    params=[
        pytest.param("sm_80", marks=pytest.mark.exhaustive),  # gfx942 takes the same schedules.
        "sm_90a",
        "gfx942",
        *(pytest.param(gpu, marks=getattr(pytest.mark, gpu)) for gpu in ("cuda", "rocm")),
    ]
)
def place(request):
    """An emulated target or the GPU, whose device new tensors then default to."""
    is_gpu = request.param in ("cuda", "rocm")
    with torch.device("cuda") if is_gpu else tl_ext.emulation(request.param):
        yield request.param


@pytest.fixture
def default_place(request):
    """An emulated gfx942, for a test that takes no `place`."""
    with nullcontext() if "place" in request.fixturenames else tl_ext.emulation("gfx942"):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """For what needs no kernel. New tensors default to it."""
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def compiled(place):
    """Inductor on a GPU. On the CPU it would only add a C++ build of its own."""
    torch.compiler.reset()
    backend = "inductor" if place in ("cuda", "rocm") else "aot_eager"
    return lambda function: torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@pytest.fixture
def force_linear(monkeypatch):
    """Makes `linear` take one configuration at every shape."""

    def use(config):
        forget_choices()
        monkeypatch.setattr(Layer, "choose", lambda layer, m: config.fitted(Shape(m, layer.n, layer.k)))

    yield use
    forget_choices()


@pytest.fixture
def command(capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def warm(command, tmp_path, monkeypatch):
    """Runs `tl-ext warmup` with builds that are not real. After it, a build fails."""
    monkeypatch.setenv("TL_EXT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Kernel, "trace", lambda _: None)
    monkeypatch.setattr(toolchain, "require_for_launch", lambda _: None)
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def warm(line):
        monkeypatch.setattr(lowering, "export", lambda *given: given[-1].write_bytes(b"library"))
        status, out, errors = command(f"warmup {line}")
        assert status == 0, errors
        monkeypatch.setattr(lowering, "export", lambda *_: pytest.fail("a kernel is not in the cache"))
        return out

    return warm


@pytest.fixture
def whole_gpu(tmp_path_factory):
    """A lock for tests whose tensors take gigabytes, so that the workers run them one at a time."""

    @contextmanager
    def hold():
        with FileLock(tmp_path_factory.getbasetemp().parent / "whole-gpu.lock"):
            if torch.cuda.mem_get_info()[0] < 24 * 2**30:
                pytest.skip("needs 24 GiB of free GPU memory")
            yield
            torch.cuda.empty_cache()

    return hold
