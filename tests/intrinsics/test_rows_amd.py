"""AMD's rows, and apart from them the emulator, against the tables of AMD's Matrix Instruction Calculator."""

import csv
import os
import subprocess
from itertools import product
from pathlib import Path

import pytest

from tl_ext.emulator import build
from tl_ext.intrinsics.isa import mmas_on
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.runtime.toolchain import host_compiler

FOLDERS = {"gfx90a": "cdna2", "gfx942": "cdna3", "gfx1100": "rdna3", "gfx1201": "rdna4"}
ROOT = os.environ.get("TL_EXT_LANE_MAPS")

pytestmark = [
    pytest.mark.skipif(not ROOT, reason="needs TL_EXT_LANE_MAPS, the folder of AMD's lane maps"),
    pytest.mark.parametrize("target", FOLDERS),
]


def tables(target):
    """For each instruction, its (operand, row, col, lane, element of the lane)."""

    def line(operand, *numbers):
        row, col, lane, register, offset, bits = map(int, numbers)
        return operand.replace("D", "C"), row, col, lane, (32 * register + offset) // bits

    paths = Path(ROOT, FOLDERS[target]).glob("*.csv")
    return {
        path.stem: {line(*cells) for cells in list(csv.reader(path.read_text().splitlines()))[1:]} for path in paths
    }


def test_rows(target):
    def lines(row):
        for operand, layout, stride in [("A", row.a, 1), ("B", row.b.transpose(), 1), ("C", row.c, row.c_stride)]:
            for lane, reg in product(range(layout.size("lane")), range(layout.size("reg"))):
                yield operand, *layout(lane=lane, reg=reg), lane, reg * stride

    assert {row.name: set(lines(row)) for row in mmas_on(TARGETS[target], "warp")} == tables(target)


PRINTER = """
#include <stdio.h>
void show(const char* name, emu::Product p) {
  const struct { char name; int rows, cols; } operands[] = {{'A', p.m, p.k}, {'B', p.k, p.n}, {'C', p.m, p.n}};
  for (auto operand : operands)
    for (int row = 0; row < operand.rows; ++row)
      for (int col = 0; col < operand.cols; ++col) {
        const emu::Place at = emu::place(p, operand.name, row, col);
        printf("%s %c %d %d %d %d\\n", name, operand.name, row, col, at.lane, at.index);
      }
}
void emu::enter(int, void* const*) { CALLS }
"""
ONE_THREAD = "0 32 10 0 0 0 1 0 1 1 1 1 1 1 1 1 1 0 0 0"


def test_the_emulators_formulas(target, tmp_path):
    builtins = {row.name: row.builtin for row in mmas_on(TARGETS[target], "warp")}
    calls = "".join(f'show("{name}", emu::products::{builtin});' for name, builtin in builtins.items())
    program = build.executable(PRINTER.replace("CALLS", calls), target, host_compiler)
    found = {name: set() for name in builtins}
    for line in subprocess.check_output([program], input=ONE_THREAD, text=True, cwd=tmp_path).splitlines():
        name, operand, *numbers = line.split()
        row, col, lane, index = map(int, numbers)
        twice = target == "gfx1100" and operand != "C"  # The emulator demands that the wave's halves are equal.
        found[name] |= {(operand, row, col, each, index) for each in [lane, lane + 16][: 1 + twice]}
    assert found == tables(target)
