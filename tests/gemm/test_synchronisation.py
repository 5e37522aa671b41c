"""Some kernel needs each fence, wait and barrier in our source: `check` finds the lack of any one."""

import re
import traceback
from dataclasses import replace
from pathlib import Path

import pytest
import tilelang.language as T
import torch
from calls import random
from experts import experts, routing, tokens_for
from faults import Skipping, without
from schemes import activations, weight
from tvm.tirx.script.builder import _ffi_api as builder

import tl_ext
from tl_ext.bench.case import Case
from tl_ext.gemm import GemmConfig
from tl_ext.intrinsics.isa import TARGETS
from tl_ext.ops import grouped
from tl_ext.ops.linear import forget_choices
from tl_ext.runtime import build, context
from tl_ext.runtime._tilelang.lowering import lower

SYNCHRONISES = r"(?<!shfl_)(?<!xor_)(?<!up_)(?<![aA])(?<!mma_)[sS]ync|fence(?!_operand)|wait\b|wait_|arrive|commit"
"""In a call's name. A fence of wgmma's operands is no instruction."""
FOR_SPEED = "T.evaluate(T.sync_warp())  # Or ptxas may put the other operand's loads after the wait."


class Survey:
    """Checks each launch without each statement of the package that it reaches, until that statement is missed."""

    def __init__(self):
        self.sites, self.reached, self.missed = [], set(), set()

    def mark(self, evaluate):
        """A site is a line of the package, and the line that called it. A call ahead of the statement names it."""

        def marked(value):
            name = str(value.args[0] if "extern" in value.op.name else value.op.name) if hasattr(value, "op") else ""
            if re.search(SYNCHRONISES, name):
                frames = [f for f in traceback.extract_stack() if re.search(r"/tl_ext/(?!.*_tilelang)", f.filename)]
                self.sites.append(tuple(f"{Path(f.filename).name}:{f.lineno}: {f.line}" for f in frames[:-3:-1]))
                evaluate(T.call_extern("handle", "site", len(self.sites) - 1))
            return evaluate(value)

        return marked

    def emulation(self, built):
        lowered, lines, sites, site = lower(built.program, built.target), [], {}, None
        for line in lowered.source.split("\n"):
            if found := re.fullmatch(r" *site\((\d+)\);", line):
                site = self.sites[int(found[1])]
                continue
            lines.append(line)
            if line.endswith(";") and re.search(SYNCHRONISES, line):
                sites[len(lines)], site = site or (f"TileLang's {line.strip()}",), None
        lowered = replace(lowered, source="\n".join(lines))
        skipping = Skipping(lowered, built.target, SYNCHRONISES)
        run = skipping.run

        def check_and_run(tensors, values, least_work=0):
            self.check(sites, lambda: findings(skipping.check(tensors, values, ())))
            return without([], lambda: run(tensors, values, least_work))[0]

        skipping.run = check_and_run
        return skipping

    def check(self, sites, run):
        intact, reached = without([], run)
        assert not {kind for kind, *_ in intact} & {"race", "missing_fence", "missing_wait", "absent_lane"}
        for site in {sites[line] for line in reached} - self.missed:
            self.reached.add(site)
            if without([line for line in sites if sites[line] == site], run)[0] - intact:
                self.missed.add(site)

    def assert_all_missed(self, at_least):
        spare = [site for site in sorted(self.reached - self.missed) if FOR_SPEED not in site[0]]
        assert not spare, "\n".join(map(", from ".join, spare))
        assert len(self.missed) >= at_least


def findings(trace):
    """An acquire fence changes only the words of a warning."""
    return {(e.kind, e.buffer, line, "letting" in e.words) for e in trace.events for line in (0, *e.lines)}


@pytest.fixture
def survey(monkeypatch):
    """On a GPU of two SMs, so that blocks take several tiles."""

    def forget():
        for each in context.launcher, context.context_of, tl_ext.ops.moe.plan_for, grouped.gemm_for:
            each.cache_clear()
        forget_choices()

    survey = Survey()
    monkeypatch.setattr(builder, "Evaluate", survey.mark(builder.Evaluate))
    monkeypatch.setattr(vars(build.Build)["emulation"], "func", survey.emulation)
    monkeypatch.setattr(context, "target_named", lambda name: replace(TARGETS[name], processors=2))
    forget()
    with tl_ext.emulation("sm_90a"):
        yield survey
    forget()


def persistent(force_linear, kind, tile, warps, out=None, launches=({},)):
    (m, n, k), w = tile, weight(kind, 3 * tile[1], 4 * tile[2])
    for launch in launches:
        force_linear(GemmConfig("persistent", (m, n, k), warps, 3, **launch))
        tl_ext.linear(activations(w, 2 * m), w, random(3 * n), out_dtype=out)


def matmul(target, staging, **options):
    n = 128 if TARGETS[target].is_amd else 256
    config = tl_ext.Config(tile=(64, n, 64), stages=2, **options)
    case = Case(192, n, 192, "bf16", target=target, staging=staging, config=config)
    tl_ext.compile(case.program()).emulate(random(192, 192), random(n, 192), random(192, n))


def test_the_usual_kernel(survey, force_linear):
    persistent(force_linear, "bf16", (32, 64, 64), (1, 4), launches=({}, {"multicast": True}, {"splits": 2}))
    survey.assert_all_missed(at_least=25)


@pytest.mark.exhaustive
def test_all_kernels(survey, force_linear, monkeypatch):
    for kind in ("bf16", "int4", "int8", "block"):
        w = weight(kind, 64, 8192)
        tl_ext.linear(activations(w, 3), w)
    tl_ext.monarch(random(17, 136**2), *random(2, 136, 136, 136))
    for kind, tokens, size in (("bf16", 100, 512), ("block", 2, 256), ("static int8", 40, 256)):
        (gate_up, down), (ids, weights) = experts(kind, 3, size, size), routing(tokens, 2, 3)
        for each in (ids, torch.full_like(ids, -1)):
            tl_ext.moe(tokens_for(gate_up, tokens), gate_up, down, each, weights)
    monkeypatch.setattr(grouped, "_refuse_disorder", lambda offs, m: None)
    for offs in ([3, 20, 35], [3, 20, 99]):
        tl_ext.grouped_linear(tokens_for(down, 40), down, torch.tensor(offs, dtype=torch.int32))
    matmul("sm_90a", ("streamed", "resident"), blocks=1)
    matmul("sm_90a", None, blocks=1, tma=False)
    matmul("sm_90a", None, schedule="tiled")
    for target in ("sm_90a", "gfx942"):  # Only AMD's needs the barrier between two work tiles.
        matmul(target, ("streamed", "resident"), blocks=1, schedule="tiled")
    persistent(force_linear, "bf16", (32, 64, 64), (1, 4), launches=({}, {"multicast": True}, {"splits": 2}))
    persistent(force_linear, "bf16", (64, 64, 64), (1, 4), out=torch.float32)
    persistent(force_linear, "int4", (64, 128, 256), (1, 8))
    persistent(force_linear, "w8 fp8", (32, 128, 128), (1, 8))
    persistent(force_linear, "block", (32, 128, 128), (1, 8))
    persistent(force_linear, "block", (32, 256, 128), (1, 8))
    survey.assert_all_missed(at_least=70)


@pytest.mark.exhaustive
def test_the_tiled_kernel_without_tma(survey, force_linear):
    with tl_ext.emulation("sm_80"):
        for kind, tile in (("bf16", (64, 64, 32)), ("int4", (32, 64, 128))):
            w = weight(kind, 2 * tile[1], 4 * tile[2])  # The copies past K then end in the slots' stage.
            force_linear(GemmConfig("tiled", tile, (1, 2), 3))
            tl_ext.linear(activations(w, 2 * tile[0]), w)
    survey.assert_all_missed(at_least=8)
