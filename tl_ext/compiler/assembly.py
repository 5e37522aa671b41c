"""What a device compiler makes of the source."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Resources:
    """For a program of several kernels, the most that any takes."""

    registers: int
    """Of one thread, at launch. On AMD, its vector and accumulator registers."""
    shared_bytes: int
    """Of one block, static and dynamic."""
    spill_bytes: int
    """Of one thread: its stack frame, which holds spilled registers and arrays that could not stay in registers."""


@dataclass(frozen=True)
class Assembly:
    text: str
    resources: Resources


def build(command: Sequence[object], file: str, source: str, kept: str) -> tuple[str, str]:
    """Compiles `source`, saved as `file`. Gives the intermediate file that matches `kept`, and the command's log."""
    with tempfile.TemporaryDirectory(prefix="tl-ext-") as folder:
        Path(folder, file).write_text(source)
        done = subprocess.run([*map(str, command), file], cwd=folder, capture_output=True, text=True, check=False)
        log = done.stdout + done.stderr
        if done.returncode:
            raise RuntimeError(f"{command[0]} could not build the kernel:\n{log}")
        return next(Path(folder).glob(kept)).read_text(), log


def most(pattern: str, text: str) -> int:
    """The largest of the numbers that the pattern finds."""
    return max(map(int, re.findall(pattern, text)), default=0)
