"""Runs one case on a pretend GPU, and records what became of each kernel."""

import random
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy
import tilelang
import torch
from torch.utils._python_dispatch import _disable_current_modes

import tl_ext
from tl_ext.emulator.job import span
from tl_ext.files import replacing
from tl_ext.intrinsics.isa import Target, target_named
from tl_ext.runtime.pretend import pretending

from . import loading
from .comparisons import Comparisons, Following, add_origins, origins, tensors
from .sites import marking_sites, sites_in
from .stand_ins import stand_ins


def run(case: loading.Case, examples: Path, folder: Path) -> dict[str, Any]:
    """It leaves the process changed."""
    compare, launch, failure = Comparisons(case.tolerance), _Launcher(folder), None
    target = target_named(case.target)
    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
    with ExitStack() as stack:
        for context in (
            pretending(replace(target, processors=case.processors or target.processors), launch),
            marking_sites(examples),
            stand_ins(),
            patch.object(
                tilelang.profiler, "torch_assert_close", compare.watching(tilelang.profiler.torch_assert_close)
            ),
            Following(),
        ):
            stack.enter_context(context)
        try:
            loading.run(case, examples, compare)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            failure = _cause(error)
    return {"programs": list(launch.records.values()), "comparisons": compare.made, "failure": failure}


class _Launcher:
    """Emulates every launch. At a program's first, it also checks it, and saves its source."""

    def __init__(self, folder: Path) -> None:
        self.records: dict[Any, dict[str, Any]] = {}
        self._folder, self._kernels = folder, {}

    def __call__(self, program: Any, target: Target, values: Sequence[Any]) -> Any:
        record = self.records.setdefault(program, {"sites": sites_in(program), "target": target.name, "cause": None})
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():  # noqa: SLF001
            before, sources = [span(x).clone() for x in tensors(values)], origins(values) | set(record["sites"])
            try:
                results = self._launch(program, target, values, record)
            except Exception as error:
                record["cause"] = _cause(error)
                raise
            changed = [x for x, old in zip(tensors(values), before, strict=True) if not torch.equal(span(x), old)]
            add_origins((results, changed), sources)
        return results

    def _launch(self, program: Any, target: Target, values: Sequence[Any], record: dict[str, Any]) -> Any:
        if program not in self._kernels:
            self._kernels[program] = tl_ext.compile(program, target.name)
            with replacing(self._folder / f"{record['sites'][0].replace('/', '-')}.cu") as draft:
                draft.write_text(self._kernels[program].get_kernel_source())
            report = tl_ext.check(program, target.name, inputs=list(values))
            record["findings"] = [str(each) for each in report.findings if each.kind != "bank_conflict"]
        return self._kernels[program].emulate(*values)


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:1500]
