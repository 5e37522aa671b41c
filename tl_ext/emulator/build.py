"""Builds translated source with the host's C++ compiler, and caches the results."""

import hashlib
import os
import platform
import re
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from ..files import cached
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
_HOT = "matrix", "memory", "numbers", "threads"
"""The runtime's files in which a kernel spends its time. To optimise the rest would only delay the first run."""
_INCLUDES = f"-I{HEADERS}", f"-I{_RUNTIME}"
# The sanitizer's calls go to our runtime. -Og keeps each vector access whole.
_KERNEL_FLAGS = "-Og", "-fsanitize=thread", "-fno-exceptions"
_INCLUDE = re.compile(r"^\s*#\s*include", re.MULTILINE)
_UNKNOWN_NAME = re.compile(
    r"error: (?:(?:use of undeclared identifier|no (?:member|template|type) named|unknown type name) '([\w:]+)'"
    r"|'([\w:]+)' (?:was not declared|is not a member|has not been declared|(?:in namespace \S+ )?does not name))"
)


def executable(text: str, target: str, compiler: Callable[[], str], options: Sequence[str] = ()) -> Path:
    """A program that runs the kernels in `text`, which also defines `emu::enter`. `options` are the preprocessor's."""
    if target.startswith("gfx"):
        header, flags = "amd.h", (f"-D__{target}__", *options)
    else:
        header, flags = "nvidia.h", (f"-D__CUDA_ARCH__={target[3:].removesuffix('a')}0", *options)
    whole = _including(header, options) + text

    def make(out: Path) -> None:
        folder = out.parent
        (folder / "kernel.cpp").write_text(whole)
        _run(compiler(), [*_KERNEL_FLAGS, *flags, "-c", "kernel.cpp"], folder, target)
        _run(compiler(), ["kernel.o", str(runtime(compiler())), "-lstdc++", "-lm", "-o", out.name], folder, target)

    # A header of the user's may have changed.
    expanded = _INCLUDE.search(text) and _run(compiler(), [*flags, "-E", "-x", "c++", "-"], _RUNTIME, target, whole)
    return cached("emulator", (_sources(), os.environ.get("CXX"), expanded or whole, flags), make)


def _including(header: str, options: Sequence[str]) -> str:
    """The user's macros are hidden from our header, which may use their names."""
    names = [found[1] for option in options if (found := re.match(r"-D(\w+)", option))]
    hide = "".join(f'#pragma push_macro("{name}")\n#undef {name}\n' for name in names)
    restore = "".join(f'#pragma pop_macro("{name}")\n' for name in names)
    return f"{hide}#include <{header}>\n{restore}#line 1\n"


def runtime(compiler: str) -> Path:
    """One object file, for every kernel and target."""

    def make(out: Path) -> None:
        # Most of a file's time goes to the standard headers, so the files are compiled as two, and share their names.
        folder, levels = out.parent, {"hot": "-O3", "cold": "-Og"}
        for source in sorted(_RUNTIME.glob("*.cpp")):
            with (folder / ("hot.cpp" if source.stem in _HOT else "cold.cpp")).open("a") as half:
                half.write(f'#include "{source.name}"\n')
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda half: _run(compiler, [levels[half], "-c", f"{half}.cpp"], folder), levels))
        _run(compiler, ["-r", "-nostdlib", *(f"{half}.o" for half in levels), "-o", out.name], folder)

    return cached("emulator", (_sources(), _version(compiler)), make)


@cache
def _sources() -> str:
    """A digest of all that a build depends on, beside its own source and the compiler."""
    paths = Path(__file__), *sorted(HEADERS.glob("*.h")), *sorted(_RUNTIME.iterdir())
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest() + platform.machine()


@cache
def _version(compiler: str) -> bytes:
    return subprocess.run([compiler, "-v"], capture_output=True, check=False).stderr


def _run(compiler: str, arguments: Sequence[str], folder: Path, target: str = "", text: str = "") -> str:
    command, environment = [compiler, *_FLAGS, *_INCLUDES, *arguments], {**os.environ, "LC_ALL": "C"}
    done = subprocess.run(command, input=text, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if not done.returncode:
        return done.stdout
    if target and (names := dict.fromkeys(first or second for first, second in _UNKNOWN_NAME.findall(done.stderr))):
        raise RuntimeError(f"the emulator does not support {', '.join(names)} for {target}")
    cause = "the emulator does not support some of this source" if target else "the emulator needs a compiler of C++20"
    raise RuntimeError(f"{cause}; {compiler} says:\n{done.stderr[:4000]}")
