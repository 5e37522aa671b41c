"""Builds translated source with the host's C++ compiler, and caches the results."""

import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from ..portable import HEADERS

_RUNTIME = Path(__file__).with_name("runtime")
# Fibers jump between stacks, which the fortified longjmp forbids. Contracted sums would differ from host to host.
_FLAGS = (
    "-std=c++20",
    "-w",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-fsigned-char",
    "-ffp-contract=off",
    "-U_FORTIFY_SOURCE",
)
_INCLUDES = f"-I{HEADERS}", f"-I{_RUNTIME}"
# The sanitizer's calls go to our runtime. -Og keeps each vector access whole.
_KERNEL_FLAGS = "-Og", "-fsanitize=thread", "-fno-exceptions"
_UNKNOWN_NAME = re.compile(
    r"error: (?:(?:use of undeclared identifier|no (?:member|template|type) named|unknown type name) '([\w:]+)'"
    r"|'([\w:]+)' (?:was not declared|is not a member|has not been declared|(?:in namespace \S+ )?does not name))"
)


def executable(text: str, target: str, compiler: str) -> Path:
    """A program that runs the kernels in `text`, which also defines `emu::enter`."""
    if target.startswith("gfx"):
        flags = "-include", "amd.h", f"-D__{target}__"
    else:
        flags = "-include", "nvidia.h", f"-D__CUDA_ARCH__={target[3:].removesuffix('a')}0"

    def make(folder: Path) -> None:
        (folder / "kernel.cpp").write_text(text)
        _run(compiler, [*_KERNEL_FLAGS, *flags, "-c", "kernel.cpp"], folder, target)
        _run(compiler, ["kernel.o", str(runtime(compiler)), "-lstdc++", "-lm", "-o", "out"], folder, target)

    return _cached(compiler, [text, *flags], make)


def runtime(compiler: str) -> Path:
    """One object file, for every kernel and target."""

    def make(folder: Path) -> None:
        sources = sorted(_RUNTIME.glob("*.cpp"))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda source: _run(compiler, ["-O3", "-c", str(source)], folder), sources))
        _run(compiler, ["-r", "-nostdlib", *(f"{source.stem}.o" for source in sources), "-o", "out"], folder)

    return _cached(compiler, [], make)


def _cached(compiler: str, key: Sequence[str], make: Callable[[Path], None]) -> Path:
    """`make` leaves a file named `out` in the folder that it gets."""
    home = os.environ.get("TL_EXT_CACHE_DIR") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tl-ext"
    )
    path = Path(home, "emulator", hashlib.sha256(repr((_toolchain(compiler), key)).encode()).hexdigest()).absolute()
    if not path.is_file():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(dir=path.parent)
        except OSError as error:
            raise RuntimeError(f"cannot write to the cache ({error}); set TL_EXT_CACHE_DIR to another folder") from None
        with scratch as folder:
            make(Path(folder))
            Path(folder, "out").replace(path)
    return path


@cache
def _toolchain(compiler: str) -> str:
    """A digest of all that a build depends on, beside its own source."""
    digest = hashlib.sha256(subprocess.run([compiler, "-v"], capture_output=True, check=False).stderr)
    for path in [Path(__file__), *sorted(HEADERS.glob("*.h")), *sorted(_RUNTIME.iterdir())]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _run(compiler: str, arguments: Sequence[str], folder: Path, target: str = "") -> None:
    command, environment = [compiler, *_FLAGS, *_INCLUDES, *arguments], {**os.environ, "LC_ALL": "C"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if not done.returncode:
        return
    if target and (names := dict.fromkeys(first or second for first, second in _UNKNOWN_NAME.findall(done.stderr))):
        raise RuntimeError(f"the emulator does not support {', '.join(names)} for {target}")
    cause = "the emulator does not support some of this source" if target else "the emulator needs a compiler of C++20"
    raise RuntimeError(f"{cause}; {compiler} says:\n{done.stderr[:4000]}")
