"""Plants a fault in a kernel's generated source."""

import os
import re
from dataclasses import replace
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import tl_ext
from tl_ext.diagnostics.check import Checker
from tl_ext.runtime.emulated import Emulation


def edited(program, pattern, replacement, count=1, target=None):
    kernel = tl_ext.compile(program, target)
    source, found = re.subn(pattern, replacement, kernel.get_kernel_source(), count=count)
    assert found, f"the source has no {pattern}"
    build = kernel._build  # noqa: SLF001
    build.lowered = replace(build.lowered, source=source)
    return kernel


SKIPPER = """#include <stdio.h>
#include <stdlib.h>
inline bool keeps(int line) {
  static char states[1 << 16];
  if (!states[line]) {
    char name[32];
    snprintf(name, sizeof(name), "SKIP_%d", line), states[line] = getenv(name) ? 's' : 'k';
    FILE* file = fopen(getenv("REACHED_LINES"), "a");
    fprintf(file, "%d ", line), fclose(file);
  }
  return states[line] == 'k';
}
"""


class Skipping(Emulation):
    """One checked build that can leave out any of the statements which match a pattern."""

    def __init__(self, lowered, target, pattern):
        super().__init__(lowered, target, checks=True)
        statement = re.compile(rf"(emu::at\((\d+), emu_turn\); +)(?=[^{{\n]*(?:{pattern}).*;$)", re.MULTILINE)
        text = SKIPPER + statement.sub(r"\1if (keeps(\2)) ", self._translation.text)
        self._translation = replace(self._translation, text=text)


def without(lines, run):
    """What `run` gives if a `Skipping` leaves these out, and the lines that it could have left out."""
    skipped = {f"SKIP_{line}": "1" for line in lines}
    with NamedTemporaryFile("r") as reached, patch.dict(os.environ, skipped, REACHED_LINES=reached.name):
        return run(), sorted(set(map(int, reached.read().split())))


def skipping_checker(program, pattern, target=None):
    checker = Checker(program, target)
    built = checker._built()  # noqa: SLF001
    checker._emulation = Skipping(built._lowered, built._target, pattern)  # noqa: SLF001
    return checker


def checked_without(program, pattern, target=None):
    """The kernel's report, and its report without each such statement, by line."""
    checker = skipping_checker(program, pattern, target)
    intact, lines = without([], checker)
    return intact, {line: without([line], checker)[0] for line in lines}
