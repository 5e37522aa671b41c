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
  static bool reached[1 << 16];
  static int skipped = -1;
  if (skipped < 0) skipped = atoi(getenv("SKIPPED_LINE"));
  if (!reached[line]) {
    FILE* file = fopen(getenv("REACHED_LINES"), "a");
    fprintf(file, "%d ", line), fclose(file), reached[line] = true;
  }
  return line != skipped;
}
"""


class Skipping(Emulation):
    """One build that can leave out any one of the statements which match a pattern."""

    def __init__(self, lowered, target, pattern):
        super().__init__(lowered, target, checks=True)
        statement = re.compile(rf"(emu::at\((\d+), emu_turn\); +)(?=[^{{\n]*(?:{pattern}))")
        text = SKIPPER + statement.sub(r"\1if (keeps(\2)) ", self._translation.text)
        self._translation = replace(self._translation, text=text)

    def each(self, run):
        """What `run` gives with all the statements, and then without each one that it reached."""
        with NamedTemporaryFile("r") as reached, patch.dict(os.environ, SKIPPED_LINE="0", REACHED_LINES=reached.name):
            intact, results = run(), {}
            for line in sorted(map(int, reached.read().split())):
                os.environ["SKIPPED_LINE"] = str(line)
                results[line] = run()
        return intact, results


def checked_without(program, pattern, target=None):
    """The kernel's report, and its report without each such statement, by line."""
    checker = Checker(program, target)
    built = checker._built()  # noqa: SLF001
    checker._emulation = skipping = Skipping(built._lowered, built._target, pattern)  # noqa: SLF001
    return skipping.each(checker)
